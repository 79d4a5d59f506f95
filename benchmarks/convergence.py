"""Validation loss on real text: fast paths against the plain one, Muon against AdamW, and changes to a recipe.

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
import yaml

from benchmarks.harness import train

FinalLoss = Callable[..., float]
PLAIN = {"compile": False, "fused_loss": False, "attention_backend": "plain"}
BUDGET_SHARES = (1.0, 0.85, 0.7, 0.55, 0.4)
TUNING_SEED, SEEDS = 1234, (1, 2)
RECIPES: dict[str, dict[str, Any]] = {
    "decay over the last 20%": {"wsd_decay_fraction": 0.2},
    "decay over the last 70%": {"wsd_decay_fraction": 0.7},
    "70% and QK norm": {"wsd_decay_fraction": 0.7, "use_qk_layernorm": True},
}


def compare_paths(final_loss: FinalLoss) -> None:
    plain = final_loss(precision="bfloat16", **PLAIN)
    print(f"plain bfloat16: {plain:.4f}")
    paths: dict[str, dict[str, Any]] = {"fast bfloat16": {}}
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9):
        paths["FP8"] = {"fp8": True}
    for name, keys in paths.items():
        loss = final_loss(precision="bfloat16", **keys)
        print(f"{name}: {loss:.4f} ({loss / plain - 1:+.2%})")


def optimizer_keys(kind: str, rate: float, momentum: float) -> dict[str, Any]:
    """Under Muon, the weights that AdamW updates get the same momentum."""
    params = {"lr": rate, "betas": [momentum, 0.95]} | ({"momentum": momentum} if kind == "Muon" else {})
    return {"optimizer": {"type": kind, "params": params}, "min_lr": rate / 10}


def on_fresh_seeds(final_loss: FinalLoss, label: str, **keys: Any) -> list[float]:
    losses = [final_loss(**keys, seed=seed) for seed in SEEDS]
    print(f"{label}: {' and '.join(f'{loss:.4f}' for loss in losses)}", flush=True)
    return losses


def tune(final_loss: FinalLoss, kind: str, rates: list[float], momenta: list[float]) -> dict[str, Any]:
    """Both optimizers get the same grid, on a seed that no result is reported for."""
    losses = {}
    for rate, momentum in product(rates, momenta):
        losses[rate, momentum] = final_loss(**optimizer_keys(kind, rate, momentum), seed=TUNING_SEED)
        print(f"{kind} lr {rate:g} momentum {momentum:g}: {losses[rate, momentum]:.4f}", flush=True)
    rate, momentum = min(losses, key=losses.__getitem__)
    if rate in (min(rates), max(rates)) or momentum in (min(momenta), max(momenta)):
        print(f"{kind}'s best is at an edge of the grid; widen --rates or --momenta")
    return optimizer_keys(kind, rate, momentum)


def compare_optimizers(final_loss: FinalLoss, rates: list[float], momenta: list[float], steps: int) -> None:
    """Tune both, then shorten Muon's whole schedule until it no longer reaches AdamW's loss."""
    adam, muon = (tune(final_loss, kind, rates, momenta) for kind in ("Adam", "Muon"))
    targets = on_fresh_seeds(final_loss, "tuned AdamW", **adam)
    losses: dict[int, list[float]] = {}
    for budget in (round(steps * share) for share in BUDGET_SHARES):
        losses[budget] = on_fresh_seeds(final_loss, f"tuned Muon, {budget} steps", **muon, train_iters=budget)
        if all(loss > target for loss, target in zip(losses[budget], targets, strict=True)):
            break
    for number, (seed, target) in enumerate(zip(SEEDS, targets, strict=True)):
        print(f"seed {seed}: Muon {describe_saving({budget: own[number] for budget, own in losses.items()}, target)}")


def describe_saving(losses: dict[int, float], target: float) -> str:
    """`losses` has the longest budget first."""
    steps = max(losses)
    if losses[steps] > target:
        return "does not reach AdamW's loss in the same tokens"
    for (enough, below), (short, above) in pairwise(losses.items()):
        if above > target:
            needed = enough + (short - enough) * (target - below) / (above - below)
            return f"reaches {target:.4f} in about {needed:.0f} steps: {steps / needed:.2f}x fewer tokens"
    return f"reaches {target:.4f} in {min(losses)} steps or fewer: at least {steps / min(losses):.2f}x fewer tokens"


def compare_recipes(final_loss: FinalLoss, rates: list[float], momenta: list[float]) -> None:
    for (label, keys), rate, momentum in product(RECIPES.items(), rates, momenta):
        muon = optimizer_keys("Muon", rate, momentum)
        on_fresh_seeds(final_loss, f"{label}, lr {rate:g} momentum {momentum:g}", **muon, **keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=["paths", "optimizers", "recipe"])
    parser.add_argument("--preset", default="tiny")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 6e-3, 1.2e-2, 2.4e-2])
    parser.add_argument("--momenta", type=float, nargs="+", default=[0.6, 0.8, 0.9, 0.95])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    # One validation, at the end: every run then reads the same held-out samples.
    common = {"train_iters": arguments.steps, "save": None, "checkpoint_factor": None, "eval_at_start": False}
    common |= {"eval_interval": 10**9, "eval_iters": 12}
    common |= {key: yaml.safe_load(value) for key, _, value in (item.partition("=") for item in arguments.set)}

    def final_loss(**keys: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return train(Path(folder), {**common, **keys}, arguments.preset).last("valid/loss")

    if arguments.comparison == "paths":
        compare_paths(final_loss)
    elif arguments.comparison == "optimizers":
        compare_optimizers(final_loss, arguments.rates, arguments.momenta, arguments.steps)
    else:
        compare_recipes(final_loss, arguments.rates, arguments.momenta)


if __name__ == "__main__":
    main()
