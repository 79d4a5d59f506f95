"""Builds the optimizer that ZeRO wraps: AdamW, SGD, Lion or Muon.

The parameter groups start out with the model's parameters. ZeRO then replaces those by its flat fp32 partitions, so a
step only ever sees those.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from megatron.config.schema.training import OptimizerConfig
from megatron.engine.muon import MuonAdamW
from megatron.model import LanguageModel
from megatron.model.init import mup_scaling

_DEFAULT_MUON_MOMENTUM = 0.95
_DESCRIPTIONS = {"AdamW": "torch's fused AdamW", "FusedAdam": "apex's FusedAdam", "MuonAdamW": "Muon with fused AdamW"}


def build_optimizer(
    model: LanguageModel, config: OptimizerConfig, allow_apex: bool, max_group_size: int | None = None
) -> torch.optim.Optimizer:
    """Build the optimizer that `config` names, over the model's trainable parameters.

    FusedAdam is apex's if that is allowed and installed, and otherwise torch's fused AdamW. With `max_group_size`,
    parameter groups are cut to at most that many weights, or to one tensor.
    """
    kind = config.optimizer.type
    hyperparameters = config.optimizer.params
    groups = _build_parameter_groups(model, config, max_group_size)
    adam: dict[str, Any] = {"lr": hyperparameters.lr, "betas": hyperparameters.betas, "eps": hyperparameters.eps}
    if kind == "sgd":
        return torch.optim.SGD(groups, lr=hyperparameters.lr, momentum=hyperparameters.momentum or 0.0)
    if kind == "lion":
        return Lion(groups, hyperparameters.lr, hyperparameters.betas)
    if kind == "muon":
        newton_schulz_dtype = torch.float32
        if model.compute.precision == "bfloat16" and next(model.parameters()).is_cuda:
            newton_schulz_dtype = torch.bfloat16
        momentum = _DEFAULT_MUON_MOMENTUM if hyperparameters.momentum is None else hyperparameters.momentum
        return MuonAdamW(groups, momentum, newton_schulz_dtype, **adam)
    if kind == "fusedadam" and allow_apex:
        try:
            from apex.optimizers import FusedAdam

            return FusedAdam(groups, adam_w_mode=True, **adam)
        except (ImportError, RuntimeError):  # RuntimeError: apex was installed without its CUDA extension
            pass
    return torch.optim.AdamW(groups, fused=True, **adam)


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    """Return the optimizer's name for the start-up summary."""
    name = type(optimizer).__name__
    return _DESCRIPTIONS.get(name, name)


class Lion(torch.optim.Optimizer):
    """Lion (Chen et al., 2023): the update is the sign of an interpolation of the momentum and the gradient."""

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


class _GroupKey(NamedTuple):
    """What the parameters of one group have in common."""

    has_weight_decay: bool
    uses_muon: bool
    lr_factor: float = 1.0
    eps_factor: float = 1.0


def _build_parameter_groups(
    model: LanguageModel, config: OptimizerConfig, max_size: int | None
) -> list[dict[str, Any]]:
    """Group the parameters by weight decay, by optimizer, and by muP's factors on the learning rate and epsilon."""
    names_by_key: dict[_GroupKey, list[str]] = {}
    for name, spec in model.trainable_specs().items():
        has_weight_decay = spec.role not in ("bias", "gain")
        if config.optimizer.type == "muon" and spec.role.endswith("projection"):
            # Muon's matrices stay one group, and it applies muP's factors to their updates itself.
            key = _GroupKey(has_weight_decay, uses_muon=True)
        else:
            scaling = mup_scaling(model.config, name, spec)
            key = _GroupKey(has_weight_decay, uses_muon=False, lr_factor=scaling.lr, eps_factor=scaling.epsilon)
        names_by_key.setdefault(key, []).append(name)

    parameters = model.canonical_parameters()
    groups = []
    for key in sorted(names_by_key, reverse=True):
        weight_decay = 0.0
        if key.has_weight_decay:
            # The optimizer multiplies the decay by the group's rate. Dividing makes all weights shrink alike in a step.
            weight_decay = config.weight_decay / key.lr_factor
        subgroups = [names_by_key[key]]
        if max_size and not key.uses_muon:
            subgroups = _split_by_size(model, names_by_key[key], max_size)
        for names in subgroups:
            groups.append(
                {
                    "params": [parameters[name] for name in names],
                    "muon": key.uses_muon,
                    "rate_factor": key.lr_factor,
                    "weight_decay": weight_decay,
                    "eps": config.optimizer.params.eps * key.eps_factor,
                }
            )
    return groups


def _split_by_size(model: LanguageModel, names: list[str], max_size: int) -> list[list[str]]:
    """Split `names` into consecutive runs of at most `max_size` weights, or of one tensor."""
    specs = model.trainable_specs()
    subgroups: list[list[str]] = [[]]
    size = 0.0
    for name in names:
        # From the full shape, so that tensor ranks with uneven slices cut alike.
        count = math.prod(specs[name].shape) / model.mesh.tensor.size
        # Cut before the limit, because pinning rounds a buffer up to a power of two.
        if size and size + count > max_size:
            subgroups.append([])
            size = 0
        subgroups[-1].append(name)
        size += count
    return subgroups
