"""The `deepy` command: pick a subcommand, and turn a user's mistake into a short message."""

import importlib
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType

from megatron.messages import UserError, describe_os_error, exhausted_memory, say, tell

COMMANDS = {
    "preprocess": "tokenise text or prompts and responses into a .bin/.idx dataset",
    "train-tokenizer": "train a byte-level BPE tokenizer",
    "merge": "concatenate .bin/.idx datasets",
    "count": "count the documents and tokens of datasets",
    "check": "validate a config, and print the run's size, memory and settings",
    "doctor": "check that this machine or allocation trains correctly, and how fast",
    "train": "train a model, or resume training it",
    "sweep": "run a hyperparameter grid search, and compare the runs",
    "coord-check": "check that activations keep their scale across widths under muP",
    "average": "average several checkpoints into one model",
    "generate": "generate text from a model",
    "chat": "chat with a model",
    "eval": "run lm-evaluation-harness on a model",
    "export": "write a model in Hugging Face's format",
    "inspect": "describe a dataset, a checkpoint or the batch of a step",
    "plot": "plot the metrics of runs",
    "score": "write a loss and an embedding for every sample of a dataset",
    "map": "turn scores into an interactive map and a report",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments:
        return _run_reporting_errors(lambda: say(_usage())) or 2
    if arguments[0] in ("-h", "--help"):
        return _run_reporting_errors(lambda: say(_usage()))
    if arguments[0] == "--version":
        return _run_reporting_errors(lambda: say(installed_version("deepy-lm")))
    # GPT-NeoX's spelling names a script: `deepy.py train.py`.
    command = Path(arguments[0]).name.removesuffix(".py")
    if command not in COMMANDS:
        tell(f"error: there is no command {arguments[0]!r}.\n\n{_usage()}")
        return 2
    return run_command(command, arguments[1:])


def run_command(command: str, argv: Sequence[str] | None = None, entry_point: str = "main") -> int:
    """Call a command's `main`, or another `entry_point` of its module, and return the exit status.

    Only that command's module is imported, so that light commands start without torch.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    return _run_reporting_errors(lambda: getattr(command_module(command), entry_point)(arguments))


def command_module(command: str) -> ModuleType:
    """Import a command's module, which has `main(argv)` and `build_parser()`."""
    return importlib.import_module(f"megatron.run.commands.{command.replace('-', '_')}")


def _run_reporting_errors(action: Callable[[], int | None]) -> int:
    """Return the action's exit status. Print a mistake or an exhausted resource without a traceback."""
    try:
        with warnings.catch_warnings():  # a library's warning can quote the user's text too
            warnings.showwarning = lambda *parts, **_: tell(warnings.formatwarning(*parts[:4]), end="")
            return action() or 0
    except UserError as error:
        tell(f"error: {error}")
        return error.status
    except OSError as error:
        tell(f"error: {describe_os_error(error)}")
    except (MemoryError, RuntimeError) as error:
        memory = exhausted_memory(error)
        if not memory:
            raise
        tell(f"error: out of {memory} memory. Make the input or the batch smaller, or use a larger machine.")
    except SystemExit as ending:  # from --help, a bad flag, or a signal that unwinds the command
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        tell(str(ending.code))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1


def _usage() -> str:
    lines = [f"  {name:<16} {summary}" for name, summary in COMMANDS.items()]
    return "\n".join(["usage: deepy COMMAND [arguments]", "", *lines, "", "Each command has its own --help."])


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
