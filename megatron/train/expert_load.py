"""MoE metrics, from the routers' statistics. An expert's load is 1 when it gets an even share of the tokens."""

import torch
from torch import Tensor

from megatron.config.experts import expert_layers
from megatron.config.model import ModelConfig
from megatron.model.load_balancing import RouterStats
from megatron.tracking.alerts import IDLE_LOAD


class ExpertLoad:
    def __init__(self, model: ModelConfig) -> None:
        self._layers = expert_layers(model)
        self._top_k = model.moe_top_k
        self._choices: Tensor | None = None  # [layers, experts]: the tokens routed to each expert
        self._losses: Tensor | float = 0.0  # [2]: the load-balancing loss and the router z-loss, summed over tokens
        self._loads: list[list[float]] = []

    def add(self, step: RouterStats) -> None:
        tokens = step.choices[0].sum() / self._top_k
        num_experts = step.choices.shape[1]
        load = step.choices * (num_experts / self._top_k) / tokens.clamp(min=1)  # [layers, experts]
        # Switch Transformer's auxiliary loss: load times router probability, summed over the experts.
        balance_loss = (load * step.probabilities).sum(1).mean()
        self._losses += torch.stack([balance_loss, step.z_loss.mean()])
        if self._choices is None:
            self._choices = step.choices
        else:
            self._choices = self._choices + step.choices

    def take(self) -> dict[str, float]:
        """The metrics since the last call."""
        choices = self._choices
        losses = self._losses
        self._choices = None
        self._losses = 0.0
        if choices is None or not choices.any():
            return {}
        tokens = choices[0].sum() / self._top_k
        balance_loss, z_loss = (losses / tokens).tolist()
        loads = (choices / choices.mean(1, keepdim=True)).cpu()  # [layers, experts]
        self._loads = loads.tolist()
        return {
            "experts/balance_loss": balance_loss,
            "experts/z_loss": z_loss,
            "experts/max_load": loads.max().item(),
            "experts/min_load": loads.min().item(),
            "experts/idle_share": (loads < IDLE_LOAD).double().mean(1).max().item(),
        }

    def of_each_expert(self) -> dict[str, float]:
        """Each expert's load at the last `take`. A large model has thousands, which is too many for every record."""
        values = {}
        for layer, loads in zip(self._layers, self._loads, strict=False):
            for expert, load in enumerate(loads):
                values[f"expert_load/{layer}/{expert}"] = load
        return values
