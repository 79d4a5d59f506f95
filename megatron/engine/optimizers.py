"""Lion (Chen et al., 2023): the update is the sign of an interpolation of the momentum and the gradient.

Builds the optimizer that ZeRO wraps. It only ever sees flat fp32 partitions.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from megatron.config.schema.training import OptimizerConfig
from megatron.engine.muon import MuonAdamW
from megatron.model import LanguageModel
from megatron.model.mup import mup_scaling


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "blend": betas[0], "momentum": betas[1], "lion": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                if flat.grad is None:
                    continue
                state = self.state[flat]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(flat)
                # `blend` is the paper's beta1, and `momentum` its beta2.
                update = state["momentum_buffer"].lerp(flat.grad, 1 - group["blend"]).sign_()
                flat.mul_(1 - group["lr"] * group["weight_decay"])
                flat.add_(update, alpha=-group["lr"])
                state["momentum_buffer"].lerp_(flat.grad, 1 - group["momentum"])


def build_optimizer(
    model: LanguageModel, config: OptimizerConfig, apex_fits: bool, group_limit: int | None = None
) -> torch.optim.Optimizer:
    """With `group_limit`, parameter groups are cut to at most that many weights, or to one tensor."""
    kind = config.optimizer.type
    hyperparameters = config.optimizer.params
    groups = _parameter_groups(model, config, group_limit)
    adam: dict[str, Any] = {"lr": hyperparameters.lr, "betas": hyperparameters.betas, "eps": hyperparameters.eps}
    if kind == "sgd":
        return torch.optim.SGD(groups, lr=hyperparameters.lr, momentum=hyperparameters.momentum or 0.0)
    if kind == "lion":
        return Lion(groups, hyperparameters.lr, hyperparameters.betas)
    if kind == "muon":
        newton_schulz_dtype = torch.float32
        if model.compute.precision == "bfloat16" and next(model.parameters()).is_cuda:
            newton_schulz_dtype = torch.bfloat16
        momentum = 0.95 if hyperparameters.momentum is None else hyperparameters.momentum
        return MuonAdamW(groups, momentum, newton_schulz_dtype, **adam)
    if kind == "fusedadam" and apex_fits:
        try:
            from apex.optimizers import FusedAdam

            return FusedAdam(groups, adam_w_mode=True, **adam)
        except (ImportError, RuntimeError):  # RuntimeError: apex was installed without its CUDA extension
            pass
    return torch.optim.AdamW(groups, fused=True, **adam)


def state_kinds(group: dict[str, Any]) -> tuple[str, ...]:
    """The per-weight state that the optimizer keeps for a parameter group."""
    if group.get("muon") or group.get("lion"):
        return ("momentum_buffer",)
    if "betas" in group:  # Adam
        return ("exp_avg", "exp_avg_sq")
    if group["momentum"]:  # SGD
        return ("momentum_buffer",)
    return ()


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    names = {"AdamW": "torch's fused AdamW", "FusedAdam": "apex's FusedAdam", "MuonAdamW": "Muon with fused AdamW"}
    return names.get(type(optimizer).__name__, type(optimizer).__name__)


def _parameter_groups(model: LanguageModel, config: OptimizerConfig, limit: int | None) -> list[dict[str, Any]]:
    """Group the parameters by weight decay, by optimizer, and by muP's factors on the learning rate and epsilon."""
    specs = model.trainable_specs()
    parameters = model.canonical_parameters()

    def group_key(name: str) -> tuple[bool, bool, float, float]:
        spec = specs[name]
        decays = spec.role not in ("bias", "gain")
        muon = config.optimizer.type == "muon" and spec.role.endswith("projection")
        scaling = mup_scaling(model.config, name, spec)
        if muon:  # its matrices stay one group, and it scales their updates itself
            return decays, muon, 1.0, 1.0
        return decays, muon, scaling.lr, scaling.epsilon

    keys = {name: group_key(name) for name in specs}
    groups = []
    for key in sorted(set(keys.values()), reverse=True):
        decays, muon, rate_factor, eps_factor = key
        subgroups: list[list[torch.nn.Parameter]] = [[]]
        size = 0.0
        for name, spec in specs.items():
            if keys[name] != key:
                continue
            # From the full shape, so that tensor ranks with uneven slices cut alike.
            count = math.prod(spec.shape) / model.mesh.tensor.size
            # Cut before the limit, because pinning rounds a buffer up to a power of two.
            if limit and not muon and size and size + count > limit:
                subgroups.append([])
                size = 0
            subgroups[-1].append(parameters[name])
            size += count
        weight_decay = 0.0
        if decays:
            # The optimizer multiplies the decay by the group's rate. Dividing makes all weights shrink alike in a step.
            weight_decay = config.weight_decay / rate_factor
        eps = config.optimizer.params.eps * eps_factor
        for members in subgroups:
            groups.append(
                {"params": members, "muon": muon, "rate_factor": rate_factor, "weight_decay": weight_decay, "eps": eps}
            )
    return groups
