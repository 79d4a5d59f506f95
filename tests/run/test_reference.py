"""docs/commands.md is generated from the commands' parsers."""

import os
import re
import subprocess
import sys

import pytest

from megatron.run.cli import COMMANDS, main
from megatron.run.commands import count
from tests.support.runs import ROOT
from tools.write_references import command_reference

PAGE = ROOT / "docs" / "commands.md"


def test_the_command_reference_is_current():
    current = PAGE.read_text(encoding="utf-8") == command_reference()
    assert current, "run `python tools/write_references.py`"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_section_has_the_flags_that_help_prints(command, capsys):
    assert main([command, "--help"]) == 0
    invocations = re.findall(r"^  (-\S.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    printed = {spelling.split()[0] for line in invocations for spelling in line.split(", ")}
    section = PAGE.read_text(encoding="utf-8").split(f"\n## deepy {command}\n")[1].split("\n## ")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`(-[\w-]+)", " ".join(first_cells))) == printed - {"-h", "--help"}


def test_the_text_is_the_same_in_another_terminal_and_folder(tmp_path):
    code = "from tools.write_references import command_reference; print(command_reference(), end='')"
    variables = os.environ | {"COLUMNS": "30", "FORCE_COLOR": "1", "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    text = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables, text=True)
    assert text == command_reference()
    assert str(ROOT) not in text


def test_every_script_is_listed():
    scripts = [path for path in (*ROOT.glob("*.py"), *ROOT.glob("tools/*/*.py")) if path.name != "setup.py"]
    page = PAGE.read_text(encoding="utf-8")
    assert [path for path in scripts if f"`python {path.relative_to(ROOT)}" not in page] == []


def test_a_flag_needs_a_help_text(monkeypatch):
    parser = count.build_parser()
    parser.add_argument("--bare")
    monkeypatch.setattr(count, "build_parser", lambda: parser)
    with pytest.raises(ValueError, match="--bare BARE` needs a help text"):
        command_reference()
