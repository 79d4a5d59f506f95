"""`deepy check` on the presets and on GPT-NeoX's own configs."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megatron.config.loading import read_settings
from megatron.config.reference import key_reference
from megatron.paths import preset_names
from megatron.run.arguments import add_config_arguments, settings_from
from megatron.run.cli import main
from megatron.run.doctor.config import doctor_config
from tests.support.runs import write_config

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = {
    "pythia/14M": 14_067_712,
    "pythia/31M": 30_494_720,
    "pythia/70M": 70_426_624,
    "pythia/160M": 162_322_944,
    "pythia/410M": 405_334_016,
    "pythia/1B": 1_011_781_632,
    "pythia/1-4B": 1_414_647_808,
    "pythia/2-8B": 2_775_208_960,
    "pythia/6-9B": 6_857_302_016,
    "pythia/12B": 11_846_072_320,
    "gpt-neox/20B": 20_554_567_680,
    "gpt-j/6B": 6_050_882_784,
    "llama3/8B": 8_030_261_248,
    "qwen2/0-5B": 494_032_768,
    "qwen2/1-5B": 1_543_714_304,
    "qwen2/7B": 7_615_616_512,
    "qwen2/72B": 72_706_203_648,
    "qwen2/57B-A14B": 57_408_658_944,
    "qwen3/8B": 8_190_735_360,
    "olmoe/1B-7B": 6_919_161_856,
}
REFUSED_NEOX_FILES = {
    "gmlp_small": "gMLP",
    "llemma/7B": "`decay_lr_to` is not a key",
    "llemma/34B": "`attention_type` is not a key",
}


@pytest.fixture
def check(capsys):
    def run(*arguments):
        assert main(["check", "--json", *map(str, arguments)]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def mine(tmp_path):
    path = tmp_path / "mine.yml"
    path.write_text("data_path: preset:sample/austen.txt\ntokenizer_type: CharLevelTokenizer\nsave: run\n")
    return path


@pytest.mark.parametrize("preset", [name for name in preset_names() if "/" in name and not name.startswith("sample/")])
def test_a_preset_joins_a_users_file_and_has_the_published_size(check, mine, preset):
    found = check(preset, mine)
    assert found["parameters"] == PUBLISHED[re.sub(r"long/qwen2-(.*)-\d+K", r"qwen2/\1", preset)]
    assert found["notes"] == []


def test_gpt_neox_configs_pass_or_are_refused_by_name(shared, capsys):
    folder = shared / "neox/configs"
    files = sorted(folder.rglob("*.yml"))
    assert len(files) == 59
    for path in files:
        name = path.relative_to(folder).as_posix()
        fragment = not re.search('num[-_]layers"', path.read_text().replace("checkpoint_num_layers", ""))
        model = ["llama/7B" if name.startswith("llama/") else "19M"] if fragment else []
        status, errors = main(["check", "-d", str(folder), *model, name]), capsys.readouterr().err
        feature = next((text for start, text in REFUSED_NEOX_FILES.items() if name.startswith(start)), None)
        assert (status == 1 and feature in errors) if feature else status == 0, (name, errors)


def test_the_summary_for_a_cluster(capsys):
    assert main(["check", "gpt-neox/20B", "--world-size", "96", "--set", "train_data_paths=[/no/where]"]) == 0
    out, err = capsys.readouterr()
    assert "96 = 12 data x 2 tensor x 4 pipeline" in out
    assert "1536 samples = 4 per micro-batch x 32 accumulation steps x 12 data ranks" in out
    assert "20,554,567,680" in out and "layernorm_epsilon=1e-05" in out
    assert "note: `train_data_paths`: no dataset or file at /no/where" in err
    assert main(["check", "gpt-neox/20B", "--world-size", "12"]) == 1
    assert "multiple of 8" in capsys.readouterr().err


@pytest.mark.parametrize(("gib", "verdict"), [(80, "It fits in 80 GiB"), (4, "It does not fit in 4 GiB")])
def test_the_answer_comes_before_the_settings(check, capsys, gib, verdict):
    assert main(["check", "pythia/160M", f"--gpu-memory={gib}"]) == 0
    summary, fit, settings = capsys.readouterr().out.split("\n\n")
    assert [line.split()[0] for line in summary.splitlines()] == ["parameters", "ranks", "batch", "tokens", "memory"]
    assert fit.startswith(verdict)
    assert settings.startswith("Settings, defaults included:\n")
    resolved = check("pythia/160M")["config"]
    assert [key for key, value in resolved.items() if value is not None and f" {key}=" not in settings] == []


def test_the_ranks_come_from_the_config_unless_given(check, tmp_path):
    (tmp_path / "hosts").write_text("a slots=8\nb slots=8\n")
    assert check("pythia/12B")["world_size"] == 4
    assert check("pythia/12B", "--set", "gradient_accumulation_steps=2")["world_size"] == 256
    assert check("pythia/12B", "--set", "global_num_gpus=32")["world_size"] == 32
    assert check("pythia/12B", "--set", "num_gpus=8", "--set", "num_nodes=8")["world_size"] == 64
    assert check("-H", tmp_path / "hosts", "pythia/12B")["world_size"] == 16


def test_the_vocabulary_comes_from_the_tokenizer_or_is_a_named_assumption(check, mine, capsys):
    assert check("pythia/14M", mine, "--set", "padded_vocab_size=null")["vocabulary_rows"] == 512
    found = check("pythia/14M", "--set", "padded_vocab_size=null", "--set", "vocab_file=gone.json")
    assert found["vocabulary_rows"] == 50304
    assert "assume 50,257 tokens" in found["notes"][-1]
    assert main(["check", "pythia/14M", str(mine), "--set", "padded_vocab_size=256"]) == 1
    assert "512 tokens" in capsys.readouterr().err


def test_the_doctor_assumes_the_same_vocabulary(check):
    keys = ["padded_vocab_size=null", "tokenizer_type=SPMTokenizer"]
    config, notices = doctor_config(read_settings(["pythia/14M"], None, keys))
    found = check("pythia/14M", *(f"--set={key}" for key in keys))
    assert config.model.vocab_rows == found["vocabulary_rows"] == 32000
    assert notices == found["notes"][-1:] and "32,000" in notices[0]


def test_a_vocabulary_file_implies_the_tokenizers_type(check):
    def kind(*keys):
        return check("pythia/14M", *(f"--set={key}" for key in keys))["config"]["tokenizer_type"]

    assert kind() == kind("vocab_file=v.json", "merge_file=m.txt") == "GPT2BPETokenizer"
    assert kind("vocab_file=v.model", "tokenizer_type=SPMTokenizer") == "SPMTokenizer"
    assert check("tiny", "--set", "tokenizer_type=null") == check("tiny")


@pytest.mark.parametrize(
    ("command", "ignored"),
    [
        ("train", "eval_tasks, temperature"),
        ("check", "eval_tasks, temperature"),
        ("generate", "eval_tasks, lr, train_iters"),
        ("eval", "temperature, lr, train_iters"),
        ("doctor", "eval_tasks, temperature, train_iters"),
    ],
)
def test_a_command_names_the_keys_that_it_does_not_read(command, ignored):
    parser = argparse.ArgumentParser(prog=f"deepy {command}")
    add_config_arguments(parser)
    keys = ["eval_tasks=[piqa]", "temperature=1", "lr=0.1", "train_iters=5", "seed=1", "top_k=0", "warmup=0.01"]
    [notice] = settings_from(parser.parse_args([f"--set={key}" for key in keys])).notices
    assert notice.startswith("ignored") and notice.endswith(f"): {ignored}")


def test_the_resolved_config_is_a_config(check, tmp_path):
    found = check("long/qwen2-7B-128K")
    (tmp_path / "resolved.json").write_text(json.dumps(found["config"]))
    assert check(tmp_path / "resolved.json") == found


def test_a_loaded_model_supplies_the_architecture(check, neox_reference):
    load = f"load={neox_reference / 'checkpoints/pythia_pp1'}"
    found = check("--set", load, "--set", "seq_length=4096", "--set", "rope_scaling={type: yarn, factor: 4}")
    assert found["config"]["max_position_embeddings"] == 4096
    assert found["config"]["rope_scaling"]["original_max_position_embeddings"] < 4096
    assert main(["check", "pythia/14M", "--set", load]) == 1


def test_a_model_that_is_elsewhere_is_a_note(check):
    found = check("pythia/14M", "--set", "load=/cluster/model", "--set", "iteration=5", "--set", "finetune=true")
    assert not any("is not set" in note or "for `finetune`" in note for note in found["notes"])
    assert (found["config"]["load"], found["config"]["iteration"]) == ("/cluster/model", 5)
    assert any("/cluster/model is not on this machine" in note for note in found["notes"])


def test_fine_tuning_never_starts_from_random_weights_unasked(check, refused, tmp_path):
    config = write_config(tmp_path / "run", finetune=True)
    assert "`load` for `finetune`" in refused("train", config)
    assert any("training also needs" in note for note in check(config)["notes"])
    assert not any("training also needs" in note for note in check(config, "--set", "load=null")["notes"])


def test_check_runs_without_torch():
    code = "import sys; from megatron.run.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["check", "qwen2/7B", "--gpu-memory", "40GB"]
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "does not fit in 40 GiB" in result.stdout


def test_the_key_reference_is_current():
    current = (ROOT / "docs/keys.md").read_text(encoding="utf-8") == key_reference()
    assert current, "run `python tools/write_references.py`"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--set=extra_save_iters=[5, 1000]"], 0, "`extra_save_iters` has step 1000, and the run ends at step 600"),
        (["--set=skip_steps=[[700, 800]]"], 0, "`skip_steps` has step 700"),
        (["--set=save=x,train_iters=5"], 1, "To set `train_iters`, give it a --set of its own"),
        (["--set=save=false"], 1, "`save` must be text"),
        (["--set=warmup=100"], 1, "share of the steps"),
        (["--set=iteration=global_step4"], 1, "the step's number alone"),
        (["--set=train_iters=5", "seq_length=64"], 1, "put --set before each"),
    ],
)
def test_a_likely_mistake_is_named(tmp_path, monkeypatch, capsys, words, status, message):
    monkeypatch.chdir(tmp_path)
    assert main(["check", "tiny", *words]) == status
    assert message in "".join(capsys.readouterr())
