"""The flags that name a model, which `deepy generate`, `chat` and `eval` share."""

import argparse
import io
import sys

from megatron.jobs.loading import DEFAULT_BATCH_SIZE, InferenceJob, open_job
from megatron.launch.ranks import current_rank
from megatron.run.arguments import add_config_arguments, settings_from


def add_model_arguments(parser: argparse.ArgumentParser, batched: bool = True) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--model", help="a run, a checkpoint or a Hugging Face model, in place of the config's `save` and `load`"
    )
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="split the model's layers across N GPUs (default: 1)"
    )
    parser.set_defaults(batch_size=None)
    if batched:
        parser.add_argument(
            "--batch_size",
            "--batch-size",
            type=int,
            metavar="N",
            help="the number of sequences in a batch "
            f"(default: `train_micro_batch_size_per_gpu`, or else {DEFAULT_BATCH_SIZE})",
        )


def is_spare_rank() -> bool:
    """Return true in all but the first of the processes that torchrun or srun started. These commands need one."""
    rank = current_rank()
    return rank is not None and rank.rank > 0


def open_job_from_args(args: argparse.Namespace, model: str | None = None) -> InferenceJob:
    """Open the language model that the flags name. `model` stands in for `--model`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # samples and tables hold characters that a locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")
    job = open_job(settings_from(args), model or args.model, args.batch_size, args.devices)
    job.require_lm_head()
    return job
