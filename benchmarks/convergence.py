"""Compares validation losses on real text: fast paths with the plain one, Muon with AdamW, and variants of a recipe.

    python -m benchmarks.convergence paths|optimizers|recipe [--preset NAME] [--steps N] [--set key=value ...]

The default is the tiny preset with its sample. For another model, name a preset and give the data with --set.
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import parse_overrides, train

FinalLoss = Callable[..., float]
"""Trains with the given config keys, and returns the last validation loss."""

PLAIN_PATH = {"compile": False, "fused_loss": False, "attention_backend": "plain"}
BUDGET_FRACTIONS = (1.0, 0.85, 0.7, 0.55, 0.4)
TUNING_SEED = 1234
REPORTED_SEEDS = (1, 2)
RECIPES: dict[str, dict[str, Any]] = {
    "decay over the last 20%": {"wsd_decay_fraction": 0.2},
    "decay over the last 70%": {"wsd_decay_fraction": 0.7},
    "70% and QK norm": {"wsd_decay_fraction": 0.7, "use_qk_layernorm": True},
}


def compare_paths(final_loss: FinalLoss) -> None:
    plain = final_loss(precision="bfloat16", **PLAIN_PATH)
    print(f"plain bfloat16: {plain:.4f}")
    paths: dict[str, dict[str, Any]] = {"fast bfloat16": {}}
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9):
        paths["FP8"] = {"fp8": True}
    for name, keys in paths.items():
        loss = final_loss(precision="bfloat16", **keys)
        print(f"{name}: {loss:.4f} ({loss / plain - 1:+.2%})")


def optimizer_keys(kind: str, rate: float, momentum: float) -> dict[str, Any]:
    """Return the config keys of an optimizer. Under Muon, the weights that AdamW updates get the same momentum."""
    params = {"lr": rate, "betas": [momentum, 0.95]}
    if kind == "Muon":
        params["momentum"] = momentum
    return {"optimizer": {"type": kind, "params": params}, "min_lr": rate / 10}


def report_losses(final_loss: FinalLoss, label: str, **keys: Any) -> list[float]:
    """Train once for each of `REPORTED_SEEDS`, and print and return the losses."""
    losses = [final_loss(**keys, seed=seed) for seed in REPORTED_SEEDS]
    print(f"{label}: {' and '.join(f'{loss:.4f}' for loss in losses)}", flush=True)
    return losses


def tune(final_loss: FinalLoss, kind: str, rates: list[float], momenta: list[float]) -> dict[str, Any]:
    """Search a grid on `TUNING_SEED`, which no reported result uses, and return the keys with the lowest loss."""
    losses = {}
    for rate, momentum in product(rates, momenta):
        losses[rate, momentum] = final_loss(**optimizer_keys(kind, rate, momentum), seed=TUNING_SEED)
        print(f"{kind} lr {rate:g} momentum {momentum:g}: {losses[rate, momentum]:.4f}", flush=True)
    rate, momentum = min(losses, key=losses.__getitem__)
    if rate in (min(rates), max(rates)) or momentum in (min(momenta), max(momenta)):
        print(f"{kind}'s best is at an edge of the grid; widen --rates or --momenta")
    return optimizer_keys(kind, rate, momentum)


def compare_optimizers(final_loss: FinalLoss, rates: list[float], momenta: list[float], steps: int) -> None:
    """Tune both on the same grid, then shorten Muon's whole schedule until it no longer reaches AdamW's loss."""
    adam = tune(final_loss, "Adam", rates, momenta)
    muon = tune(final_loss, "Muon", rates, momenta)
    targets = report_losses(final_loss, "tuned AdamW", **adam)
    losses: dict[int, list[float]] = {}
    for fraction in BUDGET_FRACTIONS:
        budget = round(steps * fraction)
        losses[budget] = report_losses(final_loss, f"tuned Muon, {budget} steps", **muon, train_iters=budget)
        if all(loss > target for loss, target in zip(losses[budget], targets, strict=True)):
            break
    for index, (seed, target) in enumerate(zip(REPORTED_SEEDS, targets, strict=True)):
        seed_losses = {budget: budget_losses[index] for budget, budget_losses in losses.items()}
        print(f"seed {seed}: Muon {describe_saving(seed_losses, target)}")


def describe_saving(losses: dict[int, float], target: float) -> str:
    """Say how many steps reach the `target` loss, interpolating linearly between two budgets.

    `losses` maps budgets in steps to final losses, with the longest budget first.
    """
    steps = max(losses)
    if losses[steps] > target:
        return "does not reach AdamW's loss in the same tokens"
    for (longer, longer_loss), (shorter, shorter_loss) in pairwise(losses.items()):
        if shorter_loss > target:
            needed = longer + (shorter - longer) * (target - longer_loss) / (shorter_loss - longer_loss)
            return f"reaches {target:.4f} in about {needed:.0f} steps: {steps / needed:.2f}x fewer tokens"
    return f"reaches {target:.4f} in {min(losses)} steps or fewer: at least {steps / min(losses):.2f}x fewer tokens"


def compare_recipes(final_loss: FinalLoss, rates: list[float], momenta: list[float]) -> None:
    for (label, keys), rate, momentum in product(RECIPES.items(), rates, momenta):
        muon = optimizer_keys("Muon", rate, momentum)
        report_losses(final_loss, f"{label}, lr {rate:g} momentum {momentum:g}", **muon, **keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=["paths", "optimizers", "recipe"])
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 6e-3, 1.2e-2, 2.4e-2])
    parser.add_argument("--momenta", type=float, nargs="+", default=[0.6, 0.8, 0.9, 0.95])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    common = {
        "train_iters": args.steps,
        "save": None,
        "checkpoint_factor": None,
        # Validate only at the end, so that every run reads the same held-out samples.
        "eval_at_start": False,
        "eval_interval": 10**9,
        "eval_iters": 12,
        **parse_overrides(args.set),
    }

    def final_loss(**keys: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return train(Path(folder), {**common, **keys}, args.preset).last("valid/loss")

    if args.comparison == "paths":
        compare_paths(final_loss)
    elif args.comparison == "optimizers":
        compare_optimizers(final_loss, args.rates, args.momenta, args.steps)
    else:
        compare_recipes(final_loss, args.rates, args.momenta)


if __name__ == "__main__":
    main()
