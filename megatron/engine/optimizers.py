"""Builds the optimizer that ZeRO wraps. It only ever sees flat fp32 partitions."""

import math
from typing import Any

import torch

from megatron.config.optimizer import OptimizerConfig
from megatron.engine.lion import Lion
from megatron.engine.muon import MuonAdamW
from megatron.model import LanguageModel
from megatron.model.mup import scaling_of


def build_optimizer(
    model: LanguageModel, config: OptimizerConfig, apex_fits: bool, group_limit: int | None = None
) -> torch.optim.Optimizer:
    """With `group_limit`, parameter groups are cut to at most that many weights, or to one tensor."""
    kind, numbers = config.optimizer.type, config.optimizer.params
    groups = _parameter_groups(model, config, group_limit)
    adam: dict[str, Any] = {"lr": numbers.lr, "betas": numbers.betas, "eps": numbers.eps}
    if kind == "sgd":
        return torch.optim.SGD(groups, lr=numbers.lr, momentum=numbers.momentum or 0.0)
    if kind == "lion":
        return Lion(groups, numbers.lr, numbers.betas)
    if kind == "muon":
        half = model.compute.precision == "bfloat16" and next(model.parameters()).is_cuda
        dtype = torch.bfloat16 if half else torch.float32
        return MuonAdamW(groups, 0.95 if numbers.momentum is None else numbers.momentum, dtype, **adam)
    if kind == "fusedadam" and apex_fits:
        try:
            from apex.optimizers import FusedAdam

            return FusedAdam(groups, adam_w_mode=True, **adam)
        except (ImportError, RuntimeError):  # RuntimeError: apex was installed without its CUDA extension
            pass
    return torch.optim.AdamW(groups, fused=True, **adam)


def state_kinds(group: dict[str, Any]) -> tuple[str, ...]:
    """The per-weight state that the optimizer keeps for a parameter group."""
    if group.get("muon") or group.get("lion") or ("betas" not in group and group["momentum"]):
        return ("momentum_buffer",)
    return ("exp_avg", "exp_avg_sq") if "betas" in group else ()


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    names = {"AdamW": "torch's fused AdamW", "FusedAdam": "apex's FusedAdam", "MuonAdamW": "Muon with fused AdamW"}
    return names.get(type(optimizer).__name__, type(optimizer).__name__)


def _parameter_groups(model: LanguageModel, config: OptimizerConfig, limit: int | None) -> list[dict[str, Any]]:
    def treatment(name: str) -> tuple[bool, bool, float, float]:
        spec = specs[name]
        muon = config.optimizer.type == "muon" and spec.role.endswith("projection")
        scaling = scaling_of(model.config, name, spec)
        # Muon's matrices stay one group, and it scales their updates itself.
        return spec.role not in ("bias", "gain"), muon, *((1.0, 1.0) if muon else (scaling.rate, scaling.epsilon))

    specs, parameters = model.trainable_specs(), model.canonical_parameters()
    treatments = {name: treatment(name) for name in specs}
    groups = []
    for shared in sorted(set(treatments.values()), reverse=True):
        decays, muon, rate, epsilon = shared
        runs: list[list[torch.nn.Parameter]] = [[]]
        size = 0.0
        for name in (name for name in specs if treatments[name] == shared):
            # From the full shape, so that tensor ranks with uneven slices cut alike.
            count = math.prod(specs[name].shape) / model.mesh.tensor.size
            # Cut before the limit, because pinning rounds a buffer up to a power of two.
            if limit and not muon and size and size + count > limit:
                runs, size = [*runs, []], 0
            runs[-1].append(parameters[name])
            size += count
        # A step takes the same share off every weight, whatever its rate.
        numbers = {"weight_decay": decays * config.weight_decay / rate, "eps": config.optimizer.params.eps * epsilon}
        groups += [{"params": members, "muon": muon, "rate_factor": rate, **numbers} for members in runs]
    return groups
