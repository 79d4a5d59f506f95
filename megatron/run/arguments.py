"""The parser that every command uses, and the arguments that several of them share."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import NoReturn

from megatron.config.loading import Settings
from megatron.messages import UserError, install_command, say, tell
from megatron.plan.settings import settings_for

_CONFIGS_HELP = "YAML files or preset names, which are merged into one config"


class Parser(argparse.ArgumentParser):
    """An argument parser that prints through `messages`, since an error can quote a file's name."""

    def print_help(self, file: object = None) -> None:
        say(self.format_help().rstrip())

    def error(self, message: str) -> NoReturn:
        tell(f"{self.format_usage()}{self.prog}: error: {message}")
        raise SystemExit(2)


def positive_int(text: str) -> int:
    """Parse the value of a flag that takes a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_config_arguments(parser: argparse.ArgumentParser, configs_help: str = _CONFIGS_HELP) -> None:
    """Add the config files and `--set`. Parse with `parse_intermixed_args`, so that files may follow an option."""
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help=configs_help)
    parser.add_argument(
        "-d", "--conf_dir", "--conf-dir", metavar="DIR", help="look for the config files in this folder first"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a config key with a YAML value; a dotted key sets one key of a block, and null unsets a "
        "key; repeatable",
    )
    parser.add_argument("-H", "--hostfile", metavar="FILE", help="the same as `--set hostfile=FILE`")
    parser.set_defaults(command=parser.prog.removeprefix("deepy "))


def overrides_from(args: argparse.Namespace) -> list[str]:
    """Return the `--set` values, with `--hostfile` as one more."""
    overrides = list(args.overrides)
    if args.hostfile:
        overrides.append(f"hostfile={json.dumps(args.hostfile, ensure_ascii=False)}")
    return overrides


def settings_from(args: argparse.Namespace) -> Settings:
    return settings_for(args.command, args.configs, overrides_from(args), args.conf_dir)


def validate_plot_path(path: Path, command: str) -> None:
    """Refuse a plot that could not be written. Call it before the work that the plot will show."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError(f"`{command}` needs matplotlib. Run: {install_command('plot')}")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output is {path}. Give a file name that ends in .png, .svg or .pdf.")
