"""`deepy score`: a loss and an embedding for every sample of a dataset."""

import argparse
import os
from functools import partial
from typing import get_args

from megatron.config.schema.compute import Precision
from megatron.config.schema.objectives import CHOSEN_END
from megatron.config.schema.parallel import LaunchConfig
from megatron.data.indexed import dataset_exists
from megatron.launch import RankInfo, current_rank, launch, planned_world_size, run_as_rank
from megatron.messages import import_extra
from megatron.paths import expand_path, local_path
from megatron.run.arguments import Parser, positive_int
from megatron.run.text_arguments import add_text_arguments, add_tokenizer_arguments

# Flags of `deepy preprocess` that change no token. They are taken, so that its command line can be reused.
_IDLE_FLAGS = ("--workers", "--dataset-impl", "--num-docs", "--log-interval")


def main(argv: list[str]) -> int:
    arguments = build_parser().parse_args(argv)
    import_extra("pyarrow", "score", "deepy score")
    names = map(expand_path, arguments.input)
    arguments.input = [name + CHOSEN_END if _names_pairs(name) else name for name in names]

    def run_here(info: RankInfo) -> int:
        from megatron.run.scoring import score_as_rank  # a launcher has no use for torch

        return run_as_rank(info, partial(score_as_rank, arguments))

    config = LaunchConfig(num_gpus=arguments.num_gpus or (1 if arguments.devices > 1 else None))
    if (info := current_rank(config)) is not None:
        return run_here(info)
    return launch("score", argv, config, planned_world_size(config), run_here)


def _names_pairs(name: str) -> bool:
    return dataset_exists(name + CHOSEN_END) and not (os.path.exists(name) or dataset_exists(name))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="deepy score", description="Write a loss and an embedding for every sample of a dataset to Parquet."
    )
    parser.add_argument(
        "--model", required=True, help="the model to score with: a run, a checkpoint or a Hugging Face model"
    )
    parser.add_argument(
        "--input",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH",
        help="the data to score: raw files, folders, globs or .bin/.idx prefixes",
    )
    parser.add_argument(
        "--output",
        required=True,
        type=local_path,
        metavar="DIR",
        help="the folder to write; an unfinished job in it is resumed",
    )
    parser.add_argument(
        "--pooling",
        choices=("last", "mean"),
        default="last",
        help="take the embedding from the last token, or as the mean over all tokens (default: last)",
    )
    parser.add_argument(
        "--split",
        nargs="+",
        help="proportions such as 969,30,1, or one of train, valid and test for each input (default: as in the "
        "model's run)",
    )
    parser.add_argument(
        "--labels",
        nargs="+",
        metavar="PREFIX",
        help="the label dataset of each .bin/.idx input, or `none` (default: the one that belongs to the input)",
    )
    group = parser.add_argument_group("running")
    group.add_argument(
        "--num-gpus",
        type=positive_int,
        metavar="N",
        help="the number of local ranks, also on a CPU (default: one per GPU)",
    )
    group.add_argument(
        "--devices",
        type=positive_int,
        default=1,
        metavar="N",
        help="split each rank's copy of the model across N GPUs (default: 1)",
    )
    group.add_argument(
        "--batch-size",
        type=positive_int,
        metavar="N",
        help="the number of samples in a batch (default: set by their length)",
    )
    group.add_argument(
        "--precision", choices=get_args(Precision), default="fp32", help="the dtype to compute in (default: fp32)"
    )
    group.add_argument(
        "--trust-code",
        action="store_true",
        help="import the custom classes that the checkpoint names, which runs their code",
    )
    group = parser.add_argument_group("plain documents")
    group.add_argument("--jsonl-keys", metavar="KEY", help="the field that holds the text (default: text)")
    add_tokenizer_arguments(parser, "tokenizer (default: the model's own)")
    for flag in _IDLE_FLAGS:
        parser.add_argument(flag, help=argparse.SUPPRESS)
    add_text_arguments(parser).add_argument(
        "--reference",
        metavar="MODEL",
        help="the reference model for the margins, or `none` (default: the reference of the model's run)",
    )
    return parser
