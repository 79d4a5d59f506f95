"""Whatever the terminal, the locale, the disk or a name is like, a command ends with its result or a short error."""

import ast
import json
import os
import re
import resource
import subprocess
import sys
from importlib.metadata import packages_distributions

import pytest

from megatron.checkpoint.format import saved_steps
from megatron.run.cli import main
from tests.support.runs import AUSTEN, ROOT, train, train_status, write_config

ESCAPE = "\x1b]0;title\x07\x9b2J\r"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SMALL = {"train_batch_size": 2, "train_iters": 2}


def command(*arguments, variables=None, **options):
    words = [sys.executable, ROOT / "deepy.py", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(words, env={**os.environ, **(variables or {})}, text=True, timeout=600, **options)


def test_no_command_prints_what_a_terminal_would_obey(tmp_path, capsys):
    run, text = train(tmp_path / "run", **SMALL), tmp_path / f"a{ESCAPE}.txt"
    text.write_text("It is a truth")
    (tmp_path / "keys.yml").write_text(json.dumps({f"key{ESCAPE}": 1}))
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, f"loss{ESCAPE}": 1}))
    tokenizer = ["--tokenizer-type", "CharLevelTokenizer"]
    for arguments in [
        ["generate", "--model", run, "--prompt", ESCAPE, "--set", f"sample_output_file={tmp_path / 'samples.jsonl'}"],
        ["preprocess", "--input", text, "--output-prefix", tmp_path / f"data{ESCAPE}", *tokenizer],
        ["count", tmp_path],
        ["inspect", f"{text}.absent"],
        ["check", "tiny", tmp_path / "keys.yml"],
        ["plot", tmp_path, "--output", tmp_path / "curves.svg"],
    ]:
        capsys.readouterr()
        main(list(map(str, arguments)))
        shown = "".join(capsys.readouterr())
        assert re.search(r"\\(x1b|u001b)", shown), arguments
        assert not set("\x1b\x07\x9b\r") & set(shown), arguments
    assert json.loads((tmp_path / "samples.jsonl").read_text())["context"] == ESCAPE
    assert main(["merge", "--output-prefix", "a", f"--{ESCAPE}"]) == 2
    assert "\x1b" not in capsys.readouterr().err


def test_an_ascii_locale_gets_escapes(tmp_path):
    (tmp_path / "more.yml").write_text("wandb_run_name: 北京\n", "utf-8")
    result = command("check", "tiny", tmp_path / "more.yml", variables=ASCII)
    assert (result.returncode, "\\u5317\\u4eac" in result.stdout) == (0, True), result.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["check", "--presets"], ["--version"], ["count", "--help"]])
def test_output_that_cannot_be_written_is_one_line(arguments):
    with open("/dev/full", "w") as full:
        result = command(*arguments, stdout=full)
    assert result.returncode == 1
    assert result.stderr == "error: standard output cannot be written: No space left on device.\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_training_outlives_its_output(tmp_path):
    with open("/dev/full", "w") as full:
        assert command("train", write_config(tmp_path / "run", **SMALL), stdout=full, stderr=full).returncode == 0
    assert saved_steps(tmp_path / "run") == [2]


def test_starting_a_run_when_writes_fail(tmp_path):
    config = write_config(tmp_path / "run", **SMALL)
    result = command("train", config, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*(File too large|No usable temporary directory).*\n", result.stderr)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("https://example.org/run", "is a URL"),
        ("s3:/bucket/run", "s3://bucket/run"),
        ("~runs/x", "no such user"),
        ("x" * 300, "File name too long"),
    ],
    ids=["url", "slash", "tilde", "long"],
)
def test_a_name_that_is_no_local_path_is_refused_and_makes_no_folder(tmp_path, monkeypatch, capsys, name, cause):
    model = train(tmp_path / "model", **SMALL)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for key in ("save", "load"):
        capsys.readouterr()
        assert train_status(tmp_path / "run", **SMALL, **{key: name}) == 1
        assert cause in capsys.readouterr().err
    for arguments in [
        ["export", "--input_dir", model, "--output_dir", name],
        ["preprocess", "--input", AUSTEN, "--tokenizer-type", "CharLevelTokenizer", "--output-prefix", name],
        ["score", "--model", model, "--input", AUSTEN, "--output", name],
        ["plot", model, "--output", f"{name}.png"],
        ["generate", "--model", name, "--prompt", "a"],
    ]:
        assert main(list(map(str, arguments))) == 1, arguments
        assert cause in capsys.readouterr().err, arguments
    assert not list((tmp_path / "here").iterdir())


def test_every_import_is_declared():
    def normal(name):
        return re.sub(r"[-_.]", "-", name).lower()

    files = [
        path for path in (ROOT / "requirements").glob("*.txt") if path.stem not in ("dev", "benchmarks", "constraints")
    ]
    declared = {normal(name) for path in files for name in re.findall(r"^[\w.-]+", path.read_text(), re.MULTILINE)}
    nodes = [node for path in (ROOT / "megatron").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    # The first is used only where the user has installed it, and the second comes with torch's CUDA builds.
    outside = {name.partition(".")[0] for name in imported} - {*sys.stdlib_module_names, "megatron", "apex", "triton"}
    providers = packages_distributions()
    assert {name for name in outside if not declared & set(map(normal, providers.get(name, [name])))} == set()
