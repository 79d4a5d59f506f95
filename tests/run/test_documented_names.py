"""Every command, flag, config key, Python name and source file that the manual names exists."""

import pkgutil
import re

import pytest

from megatron.config.parsing import KNOWN_KEYS
from megatron.run.cli import COMMANDS
from tests.support.flags import flags_of
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def find_all(pattern):
    """Each match in the manual, with its page's name. A command that is continued by a backslash is one line."""
    found = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        found += [(page.name, match) for match in re.findall(pattern, text, re.MULTILINE)]
    assert found
    return found


def test_commands_take_the_flags_that_are_shown_with_them():
    flags = {command: {*flags_of(command)} for command in COMMANDS}
    unknown = []
    for page, (command, arguments) in find_all(r"(?:^|`)deepy ([a-z][\w-]*)([^`\n|#]*)"):
        assert command in COMMANDS, page
        shown = re.findall(r" (--[\w-]+)", arguments)
        unknown += [(page, command, flag) for flag in shown if flag not in flags[command]]
    assert unknown == []


def test_keys_that_are_set_are_known():
    settings = find_all(r"--set[ =]['\"]?([a-z_]+)[\w.]*=")
    assert [(page, key) for page, key in settings if key not in KNOWN_KEYS and key != "key"] == []


def test_python_names_can_be_imported():
    for _, name in find_all(r"(?<![\w/\"])megatron(?:\.\w+)+"):  # a quoted name is the reader's to write
        pkgutil.resolve_name(name)
    for _, (module, names) in find_all(r"^from (megatron[\w.]*) import ([\w, ]+)"):
        for name in names.split(","):
            pkgutil.resolve_name(f"{module}.{name.strip()}")


@pytest.mark.parametrize("page", ["architecture.md", "CONTRIBUTING.md"])
def test_source_files_that_contributors_are_sent_to_exist(page):
    paths = [path for name, path in find_all(r"`([\w/]+(?:\.py|\.cpp|/))`") if name == page]
    folders = (ROOT, ROOT / "megatron", ROOT / "tests")
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
