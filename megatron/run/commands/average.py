"""`deepy average`: write the mean of several checkpoints as a model."""

import argparse
import math

from megatron.checkpoint.averaging import average
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import StoredModel
from megatron.config.custom import allow
from megatron.messages import UserError, say
from megatron.paths import local_path
from megatron.plan.save_folder import steps_of_run
from megatron.run.arguments import Parser
from megatron.storage.bucket import storage_path


def main(argv: list[str]) -> None:
    args = build_parser().parse_args(argv)
    models = [model for name in args.models for model in _open(name, args.last)]
    if len(models) < 2:
        raise UserError("a mean takes two models or more. For the checkpoints of one run, add --last N.")
    weights = args.weights or [1.0] * len(models)
    if len(weights) != len(models) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise UserError(f"--weights needs {len(models)} numbers that are not negative, and not all 0.")
    if args.trust_code:
        allow(models[-1].config.custom_code)
    shares = [weight / sum(weights) for weight in weights]
    average(models, shares, args.output, args.allow_unrelated)
    lines = (f"  {share:.3f} x {model.source}" for share, model in zip(shares, models, strict=True))
    say("\n".join([f"wrote {args.output}, the mean of", *lines]))


def _open(name: str, last: int | None) -> list[StoredModel]:
    if last is None:
        return [open_model(name)]
    steps = steps_of_run(storage_path(name))
    if not 0 < last <= len(steps):
        raise UserError(f"--last is {last}, and {name} holds {len(steps)} checkpoints. Name a run that has enough.")
    return [open_model(name, step) for step in steps[-last:]]


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy average", description="Average the weights of several checkpoints into one model.")
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="CHECKPOINT",
        help="the models to average: runs, their global_step folders, or Hugging Face models",
    )
    add("--output", required=True, type=local_path, metavar="DIR", help="a new folder for the averaged model")
    add("--last", type=int, metavar="N", help="average the last N checkpoints of each run")
    add(
        "--weights",
        nargs="+",
        type=float,
        metavar="W",
        help="the weight of each checkpoint in the average (default: equal)",
    )
    add(
        "--allow-unrelated", action="store_true", help="average models even if they did not start from the same weights"
    )
    add(
        "--trust-code",
        action="store_true",
        help="import the custom classes that the checkpoints name, which runs their code",
    )
    return parser
