"""Saves and loads ZeRO's shards of the master weights and optimizer state, under canonical parameter names."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, read_shard
from megatron.checkpoint.writer import Fragment
from megatron.engine import deepspeed_internals
from megatron.engine.optimizers import state_kinds
from megatron.engine.partition import Partition
from megatron.model import LanguageModel


class ShardedState:
    def __init__(
        self, zero: Any, partitions: list[Partition], model: LanguageModel, reference: LanguageModel | None
    ) -> None:
        self._zero = zero
        self.partitions = partitions
        self.originals = [part for part in partitions if model.holds_original(part.name, part.spec)]
        self._frozen = _frozen_fragments(model)

        # The reference model's weights, flat, apart from those that it shares with the model.
        self._reference: dict[str, Tensor] = {}
        if reference:
            parameters = model.canonical_parameters()
            for name, value in reference.canonical_parameters().items():
                if value is not parameters[name]:
                    self._reference[name] = value.detach().view(-1)

        # Made now and not at the first step, so that there is something to load into and to save at step 0.
        self._kinds: dict[Tensor, tuple[str, ...]] = {}
        for flat, group in deepspeed_internals.flat_buffers(zero):
            self._kinds[flat] = state_kinds(group)
            state = deepspeed_internals.optimizer_state(zero, flat)
            state.clear()
            state.update({kind: torch.zeros_like(flat) for kind in self._kinds[flat]})
        self.set_optimizer_steps(0)

    def fragments(self, with_optimizer: bool = True) -> list[Fragment]:
        """Views of the live state. Over all ranks they hold each element once."""
        trained = [
            Fragment(part.name, part.spec, part.offset, self._views(part, with_optimizer)) for part in self.originals
        ]
        return list(map(self._with_reference, trained + self._frozen))

    def _with_reference(self, fragment: Fragment) -> Fragment:
        if fragment.name not in self._reference:
            return fragment
        values = self._reference[fragment.name].narrow(0, fragment.offset, fragment.count)
        return replace(fragment, tensors={**fragment.tensors, REFERENCE: values})

    def can_load_optimizer(self, stored: StoredModel) -> bool:
        return all(stored.has(part.name, kind) for part in self.partitions for kind in self._kinds[part.flat])

    def load(self, stored: StoredModel, with_optimizer: bool) -> None:
        """The model has the weights already, but ZeRO made its masters from them after they were rounded."""
        for part in self.partitions:
            elements = range(part.offset, part.offset + part.count)
            for kind, view in self._views(part, with_optimizer).items():
                view.copy_(part.of(read_shard(stored, part.name, part.spec, kind, elements)))

    def set_optimizer_steps(self, steps: int) -> None:
        for flat, group in deepspeed_internals.flat_buffers(self._zero):
            if "exp_avg" in self._kinds[flat]:
                state = deepspeed_internals.optimizer_state(self._zero, flat)
                state["step"] = torch.tensor(float(steps), device=flat.device)
                group["step"] = steps  # apex counts here

    def _views(self, part: Partition, with_optimizer: bool) -> dict[str, Tensor]:
        state = deepspeed_internals.optimizer_state(self._zero, part.flat)
        views = {WEIGHTS: part.within(part.flat)}
        if with_optimizer:
            for kind in self._kinds[part.flat]:
                views[kind] = part.within(state[kind])
        return views


def _frozen_fragments(model: LanguageModel) -> list[Fragment]:
    """ZeRO knows nothing of parameters that are not trainable. Each replica saves a shard of the model's own."""
    fragments = []
    parameters = model.canonical_parameters()
    for name, spec in model.shard_specs().items():
        start, stop = spec.replicas(model.mesh).bounds(spec.local_size)
        if not spec.trainable and start < stop and model.holds_original(name, spec):
            fragments.append(Fragment(name, spec, start, {WEIGHTS: parameters[name].detach().view(-1)[start:stop]}))
    return fragments
