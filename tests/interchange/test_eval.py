"""`deepy eval` against the harness's own `hf` backend, on tasks in a local folder."""

import json
import random

import pytest
import yaml
from hf_models import export, native_checkpoint, word_tokenizer

from megatron.run.cli import main

lm_eval = pytest.importorskip("lm_eval", reason="needs the extra `eval`")

KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "passage"},
    "free": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["w7", "\n"], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch, tmp_path):
    # Describing the machine starts pip, which takes longer than these tasks.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)


def write_tasks(folder, rows):
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, keys in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({**task, "doc_to_text": "question", **keys}))
    return folder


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

    assert "--eval_tasks" in refused("eval", "--model", "run")
    assert "--num_fewshot" in refused("eval", "run.yml", "--num_fewshot", 50)
    assert "no chat template" in refused("eval", "run.yml", "--apply_chat_template")
    free = word_tasks / "free.yaml"
    free.write_text(free.read_text().replace("do_sample: false", "num_beams: 4"))
    assert "num_beams" in refused("eval", "run.yml", "--eval_tasks", free)
    (word_tasks / "rows.jsonl").unlink()
    assert "rows.jsonl" in refused("eval", "run.yml")
