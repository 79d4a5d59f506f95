"""Turns what the routers measured into metrics. A load of 1 is an expert's even share."""

import torch
from torch import Tensor

from megatron.config.experts import expert_layers
from megatron.config.model import ModelConfig
from megatron.model.experts.balancer import Routed
from megatron.tracking.alerts import IDLE_LOAD


class ExpertLoad:
    def __init__(self, model: ModelConfig) -> None:
        self._layers, self._chosen = expert_layers(model), model.moe_top_k
        self._choices: Tensor | None = None
        self._losses: Tensor | float = 0.0
        self._loads: list[list[float]] = []

    def add(self, step: Routed) -> None:
        tokens = step.choices[0].sum() / self._chosen
        load = step.choices * (step.choices.shape[1] / self._chosen) / tokens.clamp(min=1)
        self._losses += torch.stack([(load * step.probabilities).sum(1).mean(), step.z_loss.mean()])
        self._choices = step.choices if self._choices is None else self._choices + step.choices

    def take(self) -> dict[str, float]:
        """The figures since the last call."""
        choices, losses, self._choices, self._losses = self._choices, self._losses, None, 0.0
        if choices is None or not choices.any():
            return {}
        balance_loss, z_loss = (losses / (choices[0].sum() / self._chosen)).tolist()
        loads = (choices / choices.mean(1, keepdim=True)).cpu()
        self._loads = loads.tolist()
        return {
            "experts/balance_loss": balance_loss,
            "experts/z_loss": z_loss,
            "experts/max_load": loads.max().item(),
            "experts/min_load": loads.min().item(),
            "experts/idle_share": (loads < IDLE_LOAD).double().mean(1).max().item(),
        }

    def of_each_expert(self) -> dict[str, float]:
        """As `take` last found it. A large model has thousands, which is too many for every record."""
        rows = zip(self._layers, self._loads, strict=False)
        return {f"expert_load/{layer}/{expert}": load for layer, row in rows for expert, load in enumerate(row)}
