"""GPT-NeoX's script names start the matching commands."""

import runpy
import subprocess
import sys

import pytest

from tests.support.runs import ROOT


@pytest.mark.parametrize(
    ("script", "flag"),
    [
        ("generate.py", "--prompt"),
        ("eval.py", "--eval_tasks"),
        ("tools/datasets/merge_datasets.py", "--output-prefix"),
        ("tools/datasets/dataset_token_count.py", "count"),
        ("tools/datasets/preprocess_data_with_chat_template.py", "--tokenizer-path"),
    ],
)
def test_a_script_shows_its_commands_help(script, flag, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    assert not ending.value.code
    assert flag in capsys.readouterr().out


def test_the_sbatch_example_is_valid_shell():
    assert subprocess.run(["bash", "-n", ROOT / "examples" / "slurm.sbatch"]).returncode == 0
