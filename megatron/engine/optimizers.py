"""Builds the optimizer that ZeRO wraps. It only ever sees flat fp32 partitions."""

from typing import Any

import torch

from megatron.config.optimizer import OptimizerConfig
from megatron.engine.muon import MuonAdamW
from megatron.model import LanguageModel


def build_optimizer(model: LanguageModel, config: OptimizerConfig, apex_fits: bool) -> torch.optim.Optimizer:
    kind, numbers = config.optimizer.type, config.optimizer.params
    groups = _parameter_groups(model, config)
    adam: dict[str, Any] = {"lr": numbers.lr, "betas": numbers.betas, "eps": numbers.eps}
    if kind == "sgd":
        return torch.optim.SGD(groups, lr=numbers.lr, momentum=numbers.momentum or 0.0)
    if kind == "muon":
        dtype = torch.bfloat16 if model.compute.precision == "bfloat16" else torch.float32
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
    if group.get("muon") or ("betas" not in group and group["momentum"]):
        return ("momentum_buffer",)
    return ("exp_avg", "exp_avg_sq") if "betas" in group else ()


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    names = {"AdamW": "torch's fused AdamW", "FusedAdam": "apex's FusedAdam", "MuonAdamW": "Muon with fused AdamW"}
    return names.get(type(optimizer).__name__, type(optimizer).__name__)


def _parameter_groups(model: LanguageModel, config: OptimizerConfig) -> list[dict[str, Any]]:
    specs = model.shard_specs()
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, parameter in model.canonical_parameters().items():
        decays = specs[name].role not in ("bias", "gain")
        muon = config.optimizer.type == "muon" and specs[name].role.endswith("projection")
        group = {"params": [], "weight_decay": config.weight_decay if decays else 0.0, "muon": muon}
        groups.setdefault((decays, muon), group)["params"].append(parameter)
    # ZeRO reduces each group's norm over all stages, so every stage needs the same groups in the same order.
    return [groups[key] for key in sorted(groups, reverse=True)]
