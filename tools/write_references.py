"""Rewrite docs/keys.md and docs/commands.md. Run it after changing a config key or a command's flags.

The command reference does not use argparse's own formatter, whose text depends on the terminal's width and on the
version of Python.
"""

import argparse
import html
import re
import textwrap
from pathlib import Path

from megatron.config.reference import key_reference, markdown_table
from megatron.run.cli import COMMANDS, command_module
from megatron.run.commands.preprocess import build_chat_parser

_INTRODUCTION = """\
# Commands and flags

<!-- Written by `python tools/write_references.py`. Edit the help texts in megatron/run instead. -->

This page lists every `deepy` command with its arguments. `deepy COMMAND --help` prints the same for one command, and
`deepy --version` prints the version. [Config keys](keys.md) lists what a config file or `--set` can set.
"""
_SCRIPTS = {
    "deepy.py COMMAND": "`deepy COMMAND`. The command may end in `.py`, as in `python deepy.py train.py`.",
    "train.py": "`deepy train`",
    "generate.py": "`deepy generate`",
    "eval.py": "`deepy eval`",
    "tools/ckpts/convert_neox_to_hf.py": "`deepy export --transformers_only`",
    "tools/datasets/dataset_token_count.py": "`deepy count`",
    "tools/datasets/merge_datasets.py": "`deepy merge`",
    "tools/datasets/preprocess_data.py": "`deepy preprocess`, but `--append-eod` is off by default",
    "tools/datasets/preprocess_data_with_chat_template.py": "`deepy preprocess --messages-field`, with the flags below",
}
_LINE_LENGTH = 120
_CODE_OR_FLAG = re.compile(r"`([^`]+)`|(?<![\w-])(--\w[\w-]*)")


def command_reference() -> str:
    rows = [(f"[`deepy {name}`](#deepy-{name})", _markdown(summary)) for name, summary in COMMANDS.items()]
    blocks = [_INTRODUCTION.rstrip(), markdown_table(("command", "purpose"), rows)]
    for name in COMMANDS:
        blocks += [f"## deepy {name}", *_describe(command_module(name).build_parser())]
    scripts = [(f"`python {script}`", equivalent) for script, equivalent in _SCRIPTS.items()]
    blocks += [
        "## GPT-NeoX's scripts",
        "A checkout of Deepy also has these scripts, under the names that GPT-NeoX gives them.",
        markdown_table(("script", "equivalent"), scripts),
        "### preprocess_data_with_chat_template.py",
        *_describe(build_chat_parser()),
    ]
    return "\n\n".join(blocks) + "\n"


def _describe(parser: argparse.ArgumentParser) -> list[str]:
    """Return one command as Markdown blocks: its description, its usage, and a table for each group of arguments."""
    description = textwrap.fill(_markdown(parser.description or ""), _LINE_LENGTH, break_on_hyphens=False)
    blocks = [description, f"```text\n{_usage(parser)}\n```"]
    positionals, options, *named_groups = parser._action_groups
    blocks.append(_table(parser, [*positionals._group_actions, *options._group_actions]))
    for group in named_groups:
        title = _markdown(group.title or "")
        blocks += [f"**{title[0].upper()}{title[1:]}**", _table(parser, group._group_actions)]
    return blocks


def _usage(parser: argparse.ArgumentParser) -> str:
    if parser.usage:
        return "\n".join(line.strip() for line in parser.usage.splitlines())
    words = [parser.prog]
    for action in parser._actions:
        if not action.option_strings:
            words.append(_values(action))
        elif action.required:
            words += [action.option_strings[0], _values(action)]
    return " ".join([*words, "[options]"])


def _table(parser: argparse.ArgumentParser, actions: list[argparse.Action]) -> str:
    shown = [action for action in actions if action.help != argparse.SUPPRESS and action.dest != "help"]
    return markdown_table(
        ("argument", "meaning"), [(_spellings(action), _help_text(parser, action)) for action in shown]
    )


def _spellings(action: argparse.Action) -> str:
    """Return an argument's names, such as `-o`, `--output FILE`."""
    *others, last = action.option_strings or [""]
    names = [*others, f"{last} {_values(action)}".strip()]
    return ", ".join(f"`{name}`" for name in names)


def _values(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ""
    name = str(action.metavar or action.dest.upper())
    if action.nargs == "+":
        return f"{name} ..."
    if action.nargs == "*":
        return f"[{name} ...]"
    return name


def _help_text(parser: argparse.ArgumentParser, action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{parser.prog}: {_spellings(action)} needs a help text")
    text = _markdown(action.help % vars(action))
    sentences = [f"{text[0].upper()}{text[1:]}."]
    if action.choices:
        sentences.append("One of " + ", ".join(f"`{choice}`" for choice in action.choices) + ".")
    if action.required and action.option_strings:
        sentences.append("Required.")
    for group in parser._mutually_exclusive_groups:
        if action in group._group_actions:
            rivals = [f"`{other.option_strings[0]}`" for other in group._group_actions if other is not action]
            sentences.append(f"Not with {' or '.join(rivals)}.")
    return " ".join(sentences)


def _markdown(text: str) -> str:
    """Turn help text into Markdown: flags become code, and angle brackets outside code stay text."""
    pieces = []
    end = 0
    for match in _CODE_OR_FLAG.finditer(text):
        pieces += [html.escape(text[end : match.start()], quote=False), f"`{match[1] or match[2]}`"]
        end = match.end()
    return "".join([*pieces, html.escape(text[end:], quote=False)])


if __name__ == "__main__":
    docs = Path(__file__).resolve().parents[1] / "docs"
    (docs / "keys.md").write_text(key_reference(), encoding="utf-8")
    (docs / "commands.md").write_text(command_reference(), encoding="utf-8")
