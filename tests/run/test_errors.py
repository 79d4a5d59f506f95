"""What a command says and returns when it cannot go on."""

import ast
import re
import shlex

import pytest
import torch
from packaging.requirements import Requirement

from megatron import messages
from megatron.messages import UserError, exhausted_memory, import_extra
from megatron.run.cli import COMMANDS, main
from megatron.run.commands import count
from tests.support.runs import ROOT


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_flag_and_help_return_a_status(command, capsys):
    assert main([command, "--no-such-flag"]) == 2
    assert f"deepy {command}: error:" in capsys.readouterr().err
    assert main([command, "--help"]) == 0


def raised_by(action):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        action()
    return caught.value


def test_only_a_lack_of_memory_is_called_one(monkeypatch, capsys):
    for too_large in (lambda: torch.empty(2**60, dtype=torch.int8), lambda: torch.empty(2**40, 2**40)):
        assert exhausted_memory(raised_by(too_large)) == "host"
    assert exhausted_memory(torch.OutOfMemoryError("any text")) == "GPU"
    too_narrow = raised_by(lambda: torch.zeros(1, dtype=torch.half).masked_fill(torch.tensor([True]), 1e30))
    assert "overflow" in str(too_narrow) and exhausted_memory(too_narrow) is None

    monkeypatch.setattr(count, "main", lambda argv: torch.empty(2**60, dtype=torch.int8))
    assert main(["count"]) == 1
    assert "out of host memory" in capsys.readouterr().err


def advised_words(extra):
    with pytest.raises(UserError) as caught:
        import_extra("no_such_module", extra, "This")
    return shlex.split(str(caught.value).partition("Run: ")[2])


@pytest.mark.parametrize("extra", ["s3", "map", "data"])
def test_a_missing_extra_is_installed_by_a_command_that_needs_no_clone(extra, monkeypatch, tmp_path):
    listed = ROOT / "requirements" / f"{extra}.txt"
    assert advised_words(extra) == ["pip", "install", "-r", str(listed)]

    monkeypatch.setattr(messages, "__file__", str(tmp_path / "site-packages" / "megatron" / "messages.py"))
    advised = {Requirement(word).name for word in advised_words(extra)[2:]}
    lines = [line.partition("#")[0].strip() for line in listed.read_text().splitlines()]
    needed = [Requirement(line) for line in lines if line]
    assert advised == {each.name for each in needed if not each.marker or each.marker.evaluate()}


def test_an_unknown_key_leads_to_the_list_of_keys(refused, capsys):
    advice = refused("check", "tiny", "--set", "zzzz=1").split("`")[3].split()
    assert advice[0] == "deepy" and main(advice[1:]) == 0
    assert "| `keep_last_n_checkpoints` |" in capsys.readouterr().out


def test_no_message_points_to_what_only_a_clone_has():
    of_a_clone = re.compile(r"\bdocs/\w+\.md|\b(the|a) clone\b|pip install \W?\.|\bstart train\.py")
    for path in (ROOT / "megatron").rglob("*.py"):
        source = path.read_text()
        if of_a_clone.search(source):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            assert not list(filter(of_a_clone.search, texts)), path
