"""What `deepy generate`, `chat` and `eval` share: the flags that name a model."""

import argparse
import io
import sys

from megatron.infer.one_device import DEFAULT_BATCH_SIZE, InferenceJob, open_job
from megatron.launch import current_rank
from megatron.run.arguments import add_config_arguments, settings_from


def add_model_arguments(parser: argparse.ArgumentParser, batched: bool = True) -> None:
    add_config_arguments(parser)
    parser.add_argument("--model", help="a run, a checkpoint or a Hugging Face model, in place of `save` and `load`")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="spread the model's blocks over N GPUs")
    parser.set_defaults(batch_size=None)
    if batched:
        usual = f"train_micro_batch_size_per_gpu, or else {DEFAULT_BATCH_SIZE}"
        text = f"sequences at a time (default: {usual})"
        parser.add_argument("--batch_size", "--batch-size", type=int, metavar="N", help=text)


def is_spare_rank() -> bool:
    """True in all but the first of the processes that torchrun or srun started."""
    rank = current_rank()
    return rank is not None and rank.rank > 0


def job_from(args: argparse.Namespace) -> InferenceJob:
    if isinstance(sys.stdout, io.TextIOWrapper):  # samples and tables hold characters that a locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")
    job = open_job(settings_from(args), args.model, args.batch_size, args.devices)
    job.require_head()
    return job
