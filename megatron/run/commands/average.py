"""`deepy average`: write the weighted mean of several checkpoints as a model. See checkpoint/averaging.py."""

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
    models = []
    for name in args.models:
        models += _open_checkpoints(name, args.last)
    if len(models) < 2:
        raise UserError("a mean takes two models or more. For the checkpoints of one run, add --last N.")
    weights = _normalize_weights(args.weights or [1.0] * len(models), len(models))
    if args.trust_code:
        allow(models[-1].config.custom_code)
    average(models, weights, args.output, args.allow_unrelated)

    lines = [f"wrote {args.output}, the mean of"]
    for weight, model in zip(weights, models, strict=True):
        lines.append(f"  {weight:.3f} x {model.source}")
    say("\n".join(lines))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="deepy average", description="Average the weights of several checkpoints into one model.")
    parser.add_argument(
        "models",
        nargs="+",
        metavar="CHECKPOINT",
        help="the models to average: runs, their global_step folders, or Hugging Face models",
    )
    parser.add_argument(
        "--output", required=True, type=local_path, metavar="DIR", help="a new folder for the averaged model"
    )
    parser.add_argument("--last", type=int, metavar="N", help="average the last N checkpoints of each run")
    parser.add_argument(
        "--weights",
        nargs="+",
        type=float,
        metavar="W",
        help="the weight of each checkpoint in the average (default: equal)",
    )
    parser.add_argument(
        "--allow-unrelated", action="store_true", help="average models even if they did not start from the same weights"
    )
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="import the custom classes that the checkpoints name, which runs their code",
    )
    return parser


def _open_checkpoints(name: str, last: int | None) -> list[StoredModel]:
    """Open the model `name`, or the `last` checkpoints of the run `name`."""
    if last is None:
        return [open_model(name)]
    steps = steps_of_run(storage_path(name))
    if not 0 < last <= len(steps):
        raise UserError(f"--last is {last}, and {name} holds {len(steps)} checkpoints. Name a run that has enough.")
    return [open_model(name, step) for step in steps[-last:]]


def _normalize_weights(weights: list[float], num_models: int) -> list[float]:
    total = sum(weights)
    if len(weights) != num_models or min(weights) < 0 or not 0 < total < math.inf:
        raise UserError(f"--weights needs {num_models} numbers that are not negative, and not all 0.")
    return [weight / total for weight in weights]
