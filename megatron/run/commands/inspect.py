"""`deepy inspect`: describe a dataset, a checkpoint or the batch of a step."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron.config.schema.data import TOKENIZER_FILE_KEYS, tokenizer_config
from megatron.data.indexed import IndexedDataset
from megatron.data.opening import dataset_prefix
from megatron.messages import UserError, say
from megatron.paths import expand_path, is_url
from megatron.run.arguments import Parser, add_config_arguments, settings_from
from megatron.run.inspection.dataset import describe_dataset, format_dataset
from megatron.run.inspection.report import Report
from megatron.run.text_arguments import add_tokenizer_arguments
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_tokenizer

_USAGE = """deepy inspect DATASET [--labels DATASET] [--document N] [tokenizer options]
       deepy inspect MODEL
       deepy inspect (RUN | CONFIG...) --step N [--world-size N]"""
_DATASET_OPTIONS = ("labels", "document", "tokenizer_type", "vocab_file", "merge_file", "model")
_CONFIG_OPTIONS = ("conf_dir", "overrides", "hostfile")
_DEFAULT_PREVIEWS = 3
_YAML_SUFFIXES = (".yml", ".yaml")

Formatter = Callable[[Report], Iterator[str]]


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse_intermixed_args(argv)
    if not args.configs:
        parser.error("name a dataset, a model, a run's folder or config files")
    report, format_report = _inspect(args)
    if args.json:
        say(json.dumps(report))
    else:
        say("\n".join(format_report(report)))
    return 1 if report.get("problems") else 0


def _inspect(args: argparse.Namespace) -> tuple[Report, Formatter]:
    """Work out what the first argument names, and describe it."""
    name = expand_path(args.configs[0])
    if args.step and _is_dataset(name):
        raise UserError("--step does not go with a dataset. Name a run's folder or config files.")
    if args.step or name.endswith(_YAML_SUFFIXES):
        return _inspect_step(args, name)
    if len(args.configs) > 1:
        raise UserError("Inspect one dataset or model at a time. For config files, add --step N.")
    if _is_model(name):
        return _inspect_model(args, name)
    return _inspect_dataset(args, name)


def _inspect_dataset(args: argparse.Namespace, name: str) -> tuple[Report, Formatter]:
    _refuse_options(args, (*_CONFIG_OPTIONS, "world_size"), "a dataset")
    dataset = _open_dataset(name)
    labels = None
    if args.labels:
        labels = _open_dataset(expand_path(args.labels))
    num_previews = _DEFAULT_PREVIEWS if args.samples is None else args.samples
    return describe_dataset(dataset, labels, _load_tokenizer(args), num_previews, args.document or ()), format_dataset


def _inspect_model(args: argparse.Namespace, name: str) -> tuple[Report, Formatter]:
    _refuse_options(args, (*_DATASET_OPTIONS, *_CONFIG_OPTIONS, "world_size", "samples"), "a model")
    # Imported late, here and below, so that a dataset is inspected without torch.
    from megatron.checkpoint.opening import open_model
    from megatron.run.inspection.checkpoint import describe_checkpoint, format_checkpoint

    return describe_checkpoint(open_model(name, allow_diverged=True)), format_checkpoint


def _inspect_step(args: argparse.Namespace, name: str) -> tuple[Report, Formatter]:
    _refuse_options(args, _DATASET_OPTIONS, "the batch of a step")
    from megatron.checkpoint.opening import open_model
    from megatron.run.inspection.step import describe_step_of_config, describe_step_of_run, format_step

    is_run = not name.endswith(_YAML_SUFFIXES) and (Path(name).is_dir() or is_url(name))
    if not is_run:  # a YAML file or a preset
        return describe_step_of_config(settings_from(args), args.step or 1, args.world_size, args.samples), format_step
    if len(args.configs) > 1:
        raise UserError("With --step, name either one run's folder or config files.")
    _refuse_options(args, _CONFIG_OPTIONS, "a run's folder")
    latest = open_model(name, allow_diverged=True)
    return describe_step_of_run(latest, args.step, args.world_size, args.samples), format_step


def _is_dataset(name: str) -> bool:
    return name.endswith((".bin", ".idx")) or any(os.path.exists(f"{name}.{ending}") for ending in ("bin", "idx"))


def _is_model(name: str) -> bool:
    """Return whether `name` is a folder without datasets, a path in a bucket, or something that must be a hub id."""
    if is_url(name):
        return True
    path = Path(name)
    if _is_dataset(name):
        return False
    if path.exists():
        return path.is_dir() and (any(path.glob("global_step*")) or not any(path.glob("*.idx")))
    return len(path.parts) == 2 and not path.parent.exists() and not name.endswith("_document")


def _open_dataset(name: str) -> IndexedDataset:
    prefix = dataset_prefix(name)
    if prefix is None:
        raise UserError(f"{name} is not a .bin/.idx dataset. To make one of raw text, use `deepy preprocess`.")
    return IndexedDataset(prefix)


def _load_tokenizer(args: argparse.Namespace) -> Tokenizer | None:
    given_keys = tuple(key for key in TOKENIZER_FILE_KEYS if getattr(args, key))
    if not args.model:
        config = tokenizer_config(args.tokenizer_type, args.vocab_file, args.merge_file)
        return build_tokenizer(config) if given_keys else None
    _refuse_options(args, given_keys, "--model, which brings its own tokenizer")
    from megatron.checkpoint.opening import open_model

    tokenizer = open_model(args.model, allow_diverged=True).tokenizer()
    if tokenizer is None:
        raise UserError(f"{args.model} has no tokenizer. Use --tokenizer-type and --vocab-file in its place.")
    return tokenizer


def _refuse_options(args: argparse.Namespace, options: tuple[str, ...], subject: str) -> None:
    for option in options:
        if getattr(args, option) not in (None, []):
            flag = "set" if option == "overrides" else option.replace("_", "-")
            raise UserError(f"--{flag} does not go with {subject}. Leave it out.")


def _at_least(smallest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < smallest:
            raise argparse.ArgumentTypeError(f"must be at least {smallest}")
        return int(text)

    return whole_number


def build_parser() -> argparse.ArgumentParser:
    description = "Describe a dataset or a model, or print the exact batch of a training step."
    parser = Parser(prog="deepy inspect", usage=_USAGE, description=description)
    add_config_arguments(parser, "what to inspect: a dataset, a model, a run, or YAML files and preset names")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument(
        "--samples",
        type=_at_least(0),
        metavar="N",
        help="the number of samples to show (default: 3 documents of a dataset, or all samples of a step)",
    )
    step = parser.add_argument_group("the batch of a step")
    step.add_argument("--step", type=_at_least(1), metavar="N", help="the training step, counted from 1 as in the log")
    step.add_argument(
        "--world-size", type=_at_least(1), metavar="N", help="the run's number of ranks, if the config does not give it"
    )
    dataset = parser.add_argument_group("a dataset")
    dataset.add_argument(
        "--labels", metavar="DATASET", help="the label dataset, to show which tokens count in the loss"
    )
    dataset.add_argument(
        "--document", type=int, action="append", metavar="N", help="show document N in full, counted from 0; repeatable"
    )
    dataset.add_argument("--model", help="decode with this model's tokenizer")
    add_tokenizer_arguments(parser, "the tokenizer of a dataset")
    return parser
