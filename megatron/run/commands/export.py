"""`deepy export`: write a model in Hugging Face's format. See checkpoint/exporting.py.

It also accepts the flags of GPT-NeoX's convert_neox_to_hf.py, whose counterpart in tools/ckpts/ calls this command.
"""

import argparse
import re
from typing import Any

from megatron.checkpoint.exporting import export
from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.huggingface.writer import ExportOptions
from megatron.kernels.device import DTYPES
from megatron.messages import say
from megatron.run.arguments import Parser

_ARCHITECTURES = {"neox": FAMILIES["gpt_neox"], **FAMILIES}
_BYTES_PER_UNIT = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}


def main(argv: list[str]) -> None:
    args = build_parser().parse_args(argv)
    options = ExportOptions(
        family=_ARCHITECTURES.get(args.architecture),  # None for "auto"
        dtype=DTYPES.get(args.precision),
        save_tokenizer=not args.no_save_tokenizer,
        pad_token_id=None if args.pad_token_id == -1 else args.pad_token_id,
        max_shard_bytes=args.max_shard_size,
        adapter=args.adapter,
        transformers_only=args.transformers_only,
    )
    summary = export(args.input_dir, args.output_dir, options, args.iteration, args.config_file, args.tokenizer)
    say(summary)


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy export", description="Write a model in Hugging Face's format.")

    def add(name: str, *aliases: str, **options: Any) -> None:
        """Add a flag under both its spellings, with underscores and with hyphens."""
        spellings = dict.fromkeys([name, name.replace("_", "-"), *aliases])
        parser.add_argument(*spellings, **options)

    add(
        "--input_dir",
        "--model",
        required=True,
        metavar="MODEL",
        help="the model to export: a run, a checkpoint or a Hugging Face model",
    )
    add("--output_dir", required=True, metavar="DIR", help="the folder to write")
    add("--iteration", type=int, metavar="STEP", help="the step of the run to export (default: the latest)")
    add(
        "--config_file",
        action="append",
        default=[],
        metavar="YAML",
        help="a config file for a GPT-NeoX checkpoint, which overrides those in its configs/ folder; repeatable",
    )
    add(
        "--architecture",
        type=str.lower,
        choices=["auto", *_ARCHITECTURES],
        help="the Hugging Face `model_type` to write (default: chosen to fit the model)",
    )
    add(
        "--precision",
        type=str.lower,
        choices=["auto", *DTYPES],
        help="the dtype of the exported weights (default: as trained or stored)",
    )
    add(
        "--max_shard_size",
        type=_parse_size,
        default="5GB",
        metavar="SIZE",
        help="the maximum size of one weights file (default: 5GB)",
    )
    add(
        "--adapter",
        action="store_true",
        help="write a LoRA run's adapters in PEFT's format instead of merging them into the model",
    )
    add(
        "--transformers_only",
        action="store_true",
        help="export the model even if llama.cpp would compute it differently",
    )
    add("--tokenizer", metavar="NAME", help="a tokenizer file, folder or hub id to export in place of the model's own")
    add("--no_save_tokenizer", action="store_true", help="write no tokenizer files")
    add(
        "--pad_token_id",
        type=int,
        metavar="ID",
        help="the id of the padding token, for the exported tokenizer and config",
    )
    add("--vocab_is_hf_tokenizer", action="store_true", help="accepted for GPT-NeoX's command lines; it has no effect")
    return parser


def _parse_size(text: str) -> int:
    """Parse a size such as 500MB into bytes."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMG]B)?", text.upper())
    if match is None or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 5GB")
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2] or ""])
