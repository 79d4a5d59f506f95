"""`deepy eval` against the harness's own `hf` backend, on tasks in a local folder."""

import json
import random
from pathlib import Path

import pytest
import yaml

from megatron.run.cli import main
from tests.support.hf_models import edit_json, export, native_checkpoint, random_model, word_tokenizer
from tests.support.tasks import KINDS, write_tasks
from tests.support.text_tools import SAMPLE_TOKENIZER

lm_eval = pytest.importorskip("lm_eval", reason="needs the extra `eval`")


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch, tmp_path):
    # Describing the machine starts pip, which takes longer than these tasks.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)


def ours(model, tasks, names, *flags):
    arguments = ["--model", model, "--include_path", tasks, "--log_samples", "--output", "results.json", *flags]
    assert main(["eval.py", *map(str, arguments), "--eval_tasks", *names]) == 0
    with open("results.json") as file:
        return json.load(file)


def theirs(model, tasks, names, **options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    backend = HFLM(str(model), dtype="float32", device="cpu", batch_size=1)
    return lm_eval.simple_evaluate(backend, tasks=list(names), task_manager=manager, **options)


def assert_same(found, expected, tolerance):
    def flat(value):
        return [item for part in value for item in flat(part)] if isinstance(value, list | tuple) else [value]

    assert found["results"].keys() == expected["results"].keys()
    for name, samples in expected["samples"].items():
        responses = flat([sample["resps"] for sample in found["samples"][name]])
        for response, wanted in zip(responses, flat([sample["resps"] for sample in samples]), strict=True):
            assert response == (pytest.approx(wanted, rel=tolerance) if isinstance(wanted, float) else wanted)
        scores = {key: value for key, value in expected["results"][name].items() if isinstance(value, float)}
        assert scores and {key: found["results"][name][key] for key in scores} == pytest.approx(
            scores, rel=10 * tolerance
        )


@pytest.fixture
def word_tasks(tmp_path):
    generator = random.Random(0)

    def words(fewest, most):
        return " ".join(f"w{generator.randrange(4, 90)}" for _ in range(generator.randint(fewest, most)))

    rows = [
        {"question": words(2, 30), "choices": [words(1, 2) for _ in range(4)], "label": i % 4, "passage": words(1, 150)}
        for i in range(10)
    ]
    return write_tasks(tmp_path / "tasks", rows)


@pytest.mark.parametrize(("shots", "with_bos"), [(0, False), (2, True)])
def test_native_and_exported_models_score_as_the_hf_backend_does(shots, with_bos, word_tasks, tmp_path):
    words = word_tokenizer(tmp_path / "words", 90, with_bos)
    (words / "chat_template.jinja").write_text("{% for m in messages %}w8 {{ m.content }} {% endfor %}")
    native_checkpoint(tmp_path / "run", words, pos_emb="rotary", no_weight_tying=True)
    out = export(tmp_path / "run", tmp_path / "out")
    names = ["choice", "free"] if shots else list(KINDS)
    expected = theirs(out, word_tasks, names, num_fewshot=shots)
    for model, batch_size in (("run", 1), ("run", 4), ("out", 4)):
        assert_same(ours(model, word_tasks, names, "--num_fewshot", shots, "--batch_size", batch_size), expected, 1e-5)
    expected = theirs(out, word_tasks, ["choice"], num_fewshot=shots, apply_chat_template=True)
    assert_same(ours("run", word_tasks, ["choice"], "--num_fewshot", shots, "--apply_chat_template"), expected, 1e-5)


def test_pythia_scores_as_the_hf_backend_does(hub_folder, tmp_path):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Burkina Faso": "Ouagadougou", "Italy": "Rome"}
    rows = [
        {
            "question": f"The capital of {country} is",
            "choices": list(capitals.values()),
            "label": label,
            "passage": f"She had never been to {country}, and {city} was larger than she had thought.",
        }
        for label, (country, city) in enumerate(capitals.items())
    ]
    model, tasks = hub_folder("EleutherAI/pythia-70m"), write_tasks(tmp_path / "tasks", rows)
    assert_same(ours(model, tasks, KINDS), theirs(model, tasks, KINDS), 1e-3)


def test_config_keys_and_mistakes(word_tasks, tmp_path, refused):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words"))
    (tmp_path / "run.yml").write_text("{load: run, eval_tasks: [tasks/choice.yaml], eval_results_prefix: scores/a}")
    assert main(["eval.py", "run.yml", "--limit", "3"]) == 0
    [results] = tmp_path.glob("scores/a_eval_results_*.json")
    assert json.loads(results.read_text())["n-samples"]["choice"]["effective"] == 3

    assert "--overwrite" in refused("eval", "run.yml", "--output", "run.yml")
    assert main(["eval", "run.yml", "--limit", "2", "--output", str(results)]) == 0
    both = [json.loads(path.read_text()) for path in (results, results.with_stem(f"{results.stem}-1"))]
    assert [content["n-samples"]["choice"]["effective"] for content in both] == [2, 3]

    assert "--eval_tasks" in refused("eval", "--model", "run")
    assert "--num_fewshot" in refused("eval", "run.yml", "--num_fewshot", 50)
    assert "no chat template" in refused("eval", "run.yml", "--apply_chat_template")
    free = word_tasks / "free.yaml"
    free.write_text(free.read_text().replace("do_sample: false", "num_beams: 4"))
    assert "num_beams" in refused("eval", "run.yml", "--eval_tasks", free)
    (word_tasks / "rows.jsonl").unlink()
    assert "rows.jsonl" in refused("eval", "run.yml")


def test_the_generation_config_counts_as_in_the_hf_backend(word_tasks, tmp_path):
    model = word_tokenizer(tmp_path / "model")
    random_model("llama").save_pretrained(model)
    plain = ours(model, word_tasks, ["free"])
    settings = {"repetition_penalty": 3.0, "suppress_tokens": list(range(40, 50)), "do_sample": True}
    edit_json(model / "generation_config.json", eos_token_id=list(range(20, 40)), **settings)
    found = ours(model, word_tasks, ["free"])
    assert_same(found, theirs(model, word_tasks, ["free"]), 1e-5)
    assert found["samples"] != plain["samples"]


def test_a_template_that_refuses_a_system_role(word_tasks, tmp_path, capsys, refused):
    model = word_tokenizer(tmp_path / "model")
    random_model("llama").save_pretrained(model)
    refusal = "{{ raise_exception('System role not supported') if m.role == 'system' }}"
    (model / "chat_template.jinja").write_text("{% for m in messages %}" + refusal + "w8 {{ m.content }} {% endfor %}")
    with open(word_tasks / "choice.yaml", "a") as file:
        file.write("description: w9 w9\n")
    found = ours(model, word_tasks, ["choice"], "--apply_chat_template")
    assert capsys.readouterr().err.count("refuses a system role") == 1
    assert_same(found, theirs(model, word_tasks, ["choice"], apply_chat_template=True), 1e-5)
    (model / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    flags = ["--model", model, "--apply_chat_template", "--eval_tasks", word_tasks / "choice.yaml"]
    assert "must alternate" in refused("eval", *flags)


def test_tasks_that_make_their_own_data_get_the_tokenizer_and_the_metadata(word_tasks, tmp_path):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words"))
    (word_tasks / "making.py").write_text(
        "import datasets\n"
        "from lm_eval.tasks.ruler.common_utils import get_tokenizer, resolve_tokenizer_name\n"
        "def rows(max_seq_lengths, **metadata):\n"
        "    decode = get_tokenizer(resolve_tokenizer_name(metadata)).decode\n"
        "    rows = [{'question': decode(list(range(4, 4 + length)))} for length in max_seq_lengths]\n"
        "    return {'test': datasets.Dataset.from_list(rows)}\n"
    )
    task = {**KINDS["free"], "task": "made", "test_split": "test", "doc_to_text": "question", "doc_to_target": "w5"}
    (word_tasks / "made.yaml").write_text(yaml.safe_dump(task) + "custom_dataset: !function making.rows\n")
    found = ours("run", word_tasks, ["made"], "--metadata", '{"max_seq_lengths": [2, 3]}')
    assert [sample["doc"]["question"] for sample in found["samples"]["made"]] == ["w4 w5", "w4 w5 w6"]


@pytest.mark.extended
def test_ruler_runs(tmp_path, monkeypatch):
    pytest.importorskip("wonderwords", reason="needs lm_eval[ruler]")
    monkeypatch.setattr("nltk.download", lambda *arguments: None)  # this task splits no sentences
    native_checkpoint(tmp_path / "run", SAMPLE_TOKENIZER, padded_vocab_size=2048, max_position_embeddings=4096)
    ruler = Path(lm_eval.__file__).parent / "tasks/ruler"
    found = ours("run", ruler, ["ruler_vt"], "--limit", 2, "--metadata", '{"max_seq_lengths": [2048]}')
    assert [sample["doc"]["max_length"] for sample in found["samples"]["ruler_vt"]] == [2048, 2048]


@pytest.mark.parametrize(
    "flags", [("--limit", "1e30"), ("--num_fewshot", 10**30), ("--metadata", '{"max_seq_lengths": [1000000000000]}')]
)
def test_absurd_sizes_are_refused(flags, word_tasks, tmp_path, refused):
    native_checkpoint(tmp_path / "run", word_tokenizer(tmp_path / "words"))
    assert flags[0] in refused("eval", "--model", "run", *flags, "--eval_tasks", word_tasks / "choice.yaml")
