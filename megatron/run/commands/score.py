"""`deepy score`: a loss and an embedding for every sample of a dataset.

With several ranks this process only launches them, so whatever needs torch is imported in the ranks alone.
"""

import argparse
import os
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, get_args

from megatron.config.schema.compute import Precision
from megatron.config.schema.data import tokenizer_config
from megatron.config.schema.objectives import CHOSEN_SUFFIX
from megatron.config.schema.parallel import LaunchConfig
from megatron.data.indexed import dataset_exists
from megatron.launch.failures import run_as_rank
from megatron.launch.hosts import planned_world_size
from megatron.launch.launcher import launch
from megatron.launch.ranks import RankInfo, current_rank
from megatron.messages import UserError, import_extra
from megatron.paths import expand_path, local_path
from megatron.run.arguments import Parser, positive_int
from megatron.run.text_arguments import (
    add_text_arguments,
    add_tokenizer_arguments,
    example_format,
    read_options,
    resolve_cleaner,
)

if TYPE_CHECKING:
    from megatron.jobs.scoring.job import RawTextOptions, ScoreOptions

_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
# A rank that has done its share waits for the slowest. One that dies is noticed at once.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
_OUT_OF_MEMORY_HINT = (
    "Lower --batch-size, which keeps what has been scored, "
    "or start afresh with --precision bfloat16 or a lower --max-length."
)
# Flags of `deepy preprocess` that change no token. They are accepted, so that its command line can be reused.
_IGNORED_FLAGS = ("--workers", "--dataset-impl", "--num-docs", "--log-interval")
_RAW_TEXT_FLAGS = (
    "prompt_field",
    "chosen_field",
    "instructions",
    "messages_field",
    "jsonl_keys",
    "text_split",
    "encoding",
    "format",
    "quoting",
    "ftfy",
    "reward_field",
)


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    import_extra("pyarrow", "score", "deepy score")
    args.input = [_resolve_input(name) for name in args.input]

    def run_here(rank: RankInfo) -> int:
        return run_as_rank(rank, partial(_score_on_rank, args))

    num_ranks = args.num_gpus
    if num_ranks is None and args.devices > 1:
        num_ranks = 1
    config = LaunchConfig(num_gpus=num_ranks)
    rank = current_rank(config)
    if rank is not None:
        return run_here(rank)
    return launch("score", argv, config, planned_world_size(config), run_here)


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
    for flag in _IGNORED_FLAGS:
        parser.add_argument(flag, help=argparse.SUPPRESS)
    add_text_arguments(parser).add_argument(
        "--reference",
        metavar="MODEL",
        help="the reference model for the margins, or `none` (default: the reference of the model's run)",
    )
    return parser


def _resolve_input(name: str) -> str:
    """Expand a path. The prefix that pairs were preprocessed to stands for their chosen side."""
    path = expand_path(name)
    if dataset_exists(path + CHOSEN_SUFFIX) and not (os.path.exists(path) or dataset_exists(path)):
        return path + CHOSEN_SUFFIX
    return path


def _score_on_rank(args: argparse.Namespace, rank: RankInfo) -> int:
    import torch.distributed as dist

    from megatron.jobs.loading import explain_out_of_memory
    from megatron.jobs.scoring.job import score
    from megatron.launch.rendezvous import claim_device, join_process_group, rendezvous
    from megatron.parallel.mesh import HostGroup

    if rank.world_size > 1:
        join_process_group(rank, rendezvous(rank, _RENDEZVOUS_TIMEOUT), "gloo", _RENDEZVOUS_TIMEOUT)
    group = HostGroup(_COLLECTIVE_TIMEOUT)
    with explain_out_of_memory(gpu_hint=_OUT_OF_MEMORY_HINT, host_hint=_OUT_OF_MEMORY_HINT):
        device = claim_device(rank)  # a GPU that is full already fails here
        score(_score_options(args), group, device)
    if rank.world_size > 1:
        dist.destroy_process_group()
    return 0


def _score_options(args: argparse.Namespace) -> "ScoreOptions":
    from megatron.jobs.scoring.job import ScoreOptions

    tokenizer = None
    if args.tokenizer_type or args.vocab_file or args.merge_file:
        tokenizer = tokenizer_config(args.tokenizer_type, args.vocab_file, args.merge_file)
    return ScoreOptions(
        model=args.model,
        inputs=args.input,
        output=args.output,
        raw_text=_raw_text_options(args),
        labels=args.labels,
        split=args.split,
        reference=args.reference,
        tokenizer=tokenizer,
        added_tokens=tuple(args.added_tokens),
        chat_template=args.chat_template,
        max_length=args.max_length,
        pooling=args.pooling,
        precision=args.precision,
        batch_size=args.batch_size,
        devices=args.devices,
        skip_bad_records=args.skip_bad_records,
        trust_code=args.trust_code,
    )


def _raw_text_options(args: argparse.Namespace) -> "RawTextOptions | None":
    """Return how to read raw files, or None for `.bin/.idx` datasets. Refuse the flags of the other kind of input."""
    from megatron.jobs.scoring.inputs import are_datasets
    from megatron.jobs.scoring.job import RawTextOptions

    if args.prompt_field or args.instructions or args.messages_field or args.chosen_field:
        examples = example_format(args)
    else:
        # Unlike in `deepy preprocess`, --max-length also applies to plain documents, and so is no mistake with them.
        examples = example_format(argparse.Namespace(**vars(args) | {"max_length": None}))

    if are_datasets(args.input):
        given = [name for name in _RAW_TEXT_FLAGS if getattr(args, name)]
        if args.append_eod is not None:
            given.append("append_eod")
        if given:
            flag = given[0].replace("_", "-")
            raise UserError(f"--{flag} is for raw files, and a .bin/.idx dataset is scored as it is. Leave it out.")
        return None

    append_eod = args.append_eod is not False
    if args.labels:
        raise UserError("--labels is for .bin/.idx inputs. With raw files, use --prompt-field and --response-field.")
    if examples is not None and (args.jsonl_keys or not append_eod):
        raise UserError("--jsonl-keys and --no-append-eod are for plain documents. Leave them out with responses.")
    text_field = args.jsonl_keys or "text"
    fields = [text_field] if examples is None else examples.fields
    return RawTextOptions(read_options(args, fields), examples, text_field, append_eod, resolve_cleaner(args))
