"""Load balancing over whole steps, so that the division of a step among ranks and micro-batches changes nothing.

The load-balancing loss multiplies each expert's load (its fraction of the choices) by its mean probability. Only the
probability has a gradient. The loads are those of the step before, which makes the loss a plain sum over tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatron.config.architecture import expert_layers
from megatron.model.language_model import LanguageModel
from megatron.model.moe import Router, Routing


class RouterStats(NamedTuple):
    """Sums over all of a step's tokens but padding, for each layer with experts. They are the same on all ranks."""

    choices: Tensor
    """[layers, experts]."""
    probabilities: Tensor
    """[layers, experts]."""
    z_loss: Tensor
    """[layers]."""


class LoadBalancer:
    """Carries the routers' statistics from one step to the next. All ranks must make the same calls."""

    def __init__(self, model: LanguageModel, device: torch.device, sinkhorn: bool = True) -> None:
        """Without `sinkhorn`, routers of that type choose as they do outside training."""
        self._config = model.config
        self._mesh = model.mesh
        self._device = device
        self._sinkhorn = sinkhorn
        layers = expert_layers(model.config)
        # This stage's routers by layer, each with its row in the statistics, which cover all stages.
        self._routers = {
            layer: (row, cast(Router, model.get_submodule(f"blocks.{layer}.mlp.router")))
            for row, layer in enumerate(layers)
            if str(layer) in model.blocks
        }
        self._choices = torch.ones(len(layers), model.config.moe_num_experts, dtype=torch.float64, device=device)

    @property
    def last_choices(self) -> list[list[int]]:
        """How often each expert was chosen in the last step that was applied."""
        return self._choices.long().tolist()

    def continue_from(self, choices: Sequence[Sequence[int]]) -> None:
        self._choices.copy_(torch.tensor(choices))

    def start_step(self, loss_weights: Sequence[Tensor], factor: float) -> None:
        """Begin a step. `factor` is what its mean loss will have been multiplied by in its backward passes."""
        tokens = self._mesh.data.all_reduce_(
            torch.stack([_token_mask(part).sum(dtype=torch.float64) for part in loss_weights]).sum()
        )
        # Every tensor rank works out the same losses, and their gradients are summed.
        self._scale = (factor / self._mesh.tensor.size / tokens.clamp(min=1)).float()
        loads = (self._choices / self._choices.sum(1, keepdim=True)).float()
        self._loads = {layer: loads[row].clone() for layer, (row, _) in self._routers.items()}
        # Each expert's choices, each expert's probability, and the z-loss. See `Routing.stats`.
        zeros = self._choices.new_zeros(2 * self._config.moe_num_experts + 1)
        self._stats = {layer: zeros.clone().requires_grad_() for layer in self._routers}

    def routing(self, loss_weights: Tensor, choice_offsets: Tensor | None = None) -> dict[int, Routing]:
        """Return each router's inputs, by layer, for one micro-batch's pass through this stage."""
        token_mask = _token_mask(loss_weights)
        if choice_offsets is None:
            choice_offsets = token_mask.new_zeros(
                *self._mesh.context.shard(token_mask, 1).shape, self._config.moe_num_experts
            )
        routings = {}
        for layer, stats in self._stats.items():
            seed = None
            if self._config.moe_jitter_eps:
                seed = torch.randint(2**62, (1,))  # from the random stream that tensor ranks share
            routings[layer] = Routing(
                token_mask, self._scale, self._loads[layer], stats, choice_offsets, seed, self._sinkhorn
            )
        return routings

    @torch.no_grad()
    def finish_step(self) -> RouterStats:
        """After a step that was applied, all-reduce the routers' statistics and update their biases."""
        experts = self._config.moe_num_experts
        sums = self._choices.new_zeros(len(self._choices), 2 * experts + 1)
        if self._mesh.tensor.is_first:  # the other tensor ranks measured the same
            for layer, (row, _) in self._routers.items():
                sums[row] = cast(Tensor, self._stats[layer].grad)
        choices, probabilities, z_loss = self._mesh.world.all_reduce_(sums).split(experts, 1)
        self._choices = choices.where(choices.any(), self._choices)  # a step may be all padding
        if self._config.moe_choice_bias:
            # +1 for an expert with less than the mean load, and -1 for one with more.
            directions = (choices.sum(1, keepdim=True) - experts * choices).sign().float()
            for row, router in self._routers.values():
                if router.shard_specs["weight"].trainable:
                    cast(Tensor, router.bias).add_(directions[row], alpha=self._config.moe_bias_update_rate)
        return RouterStats(choices, probabilities, z_loss.squeeze(1))


def _token_mask(loss_weights: Tensor) -> Tensor:
    """Return 1 up to each sample's last label, prompts included, and 0 after it, where no token affects the loss."""
    return ((loss_weights != 0).flip(1).cumsum(1).flip(1) > 0).float()
