"""This rank's shard of the master weights and optimizer state, under canonical parameter names.

ZeRO keeps both in flat fp32 buffers, which are cut without regard to parameter boundaries. A `Partition` maps a range
of one parameter to its place in such a buffer. `ShardedState` uses the partitions to save and load that state in a form
that does not depend on the parallel layout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, read_shard
from megatron.checkpoint.writer import Fragment
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec


@dataclass(frozen=True, eq=False)
class FlatBuffer:
    """A flat fp32 tensor of master weights, and the optimizer's parameter group that updates it."""

    flat: Tensor
    group: dict[str, Any]

    @classmethod
    def all_of(cls, optimizer: torch.optim.Optimizer) -> list["FlatBuffer"]:
        """Return the buffers of an optimizer whose parameters ZeRO has replaced by them."""
        return [cls(flat, group) for group in optimizer.param_groups for flat in group["params"]]


@dataclass(frozen=True, eq=False)
class Partition:
    """Elements [offset, offset + count) of this rank's slice of a parameter, at `start` in the buffer `flat`."""

    name: str
    spec: ShardSpec
    offset: int
    count: int
    flat: Tensor
    start: int

    def view_in(self, buffer: Tensor) -> Tensor:
        """Return these elements of a buffer that is laid out like `flat`, such as its gradient or a momentum."""
        return buffer.detach()[self.start : self.start + self.count]

    def select_from(self, local: Tensor) -> Tensor:
        """Return these elements of this rank's whole slice of the parameter."""
        return local.flatten()[self.offset : self.offset + self.count]

    def split_by_matrix(self) -> Iterator["Partition"]:
        """Yield a partition for each expert's matrix that this one overlaps, or itself for any other parameter."""
        start = self.start
        for name, spec, offset, count in matrix_ranges(self.name, self.spec, self.offset, self.count):
            yield replace(self, name=name, spec=spec, offset=offset, count=count, start=start)
            start += count


def matrix_ranges(name: str, spec: ShardSpec, offset: int, count: int) -> Iterator[tuple[str, ShardSpec, int, int]]:
    """Split a flat range of stacked expert weights into one range for each expert, named `name.expert`.

    Yields (name, spec, offset, count). Any other parameter's range is yielded as it is.
    """
    if not spec.is_stack:
        yield name, spec, offset, count
        return
    experts, matrix = spec.held_matrices()
    size = matrix.local_size
    end = offset + count
    for index in range(offset // size, -(-end // size)):  # the stop is rounded up
        low = max(offset - index * size, 0)
        high = min(end - index * size, size)
        yield f"{name}.{experts[index]}", matrix, low, high - low


class ShardedState:
    """Saves and loads this rank's master weights, optimizer state, frozen weights and reference weights."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        buffers: list[FlatBuffer],
        partitions: list[Partition],
        model: LanguageModel,
        reference: LanguageModel | None,
    ) -> None:
        self._optimizer = optimizer
        self._buffers = buffers
        self.partitions = partitions
        self.originals = [part for part in partitions if model.holds_original(part.name, part.spec)]
        """The partitions without the copies that other tensor ranks or pipeline stages hold too."""
        self._frozen = _frozen_fragments(model)

        # The reference model's weights, flat, apart from those that it shares with the model.
        self._reference: dict[str, Tensor] = {}
        if reference:
            parameters = model.canonical_parameters()
            for name, value in reference.canonical_parameters().items():
                if value is not parameters[name]:
                    self._reference[name] = value.detach().view(-1)

        # Made now and not at the first step, so that there is state to load into, and to save at step 0.
        self._state_keys: dict[Tensor, tuple[str, ...]] = {}
        for buffer in buffers:
            self._state_keys[buffer.flat] = _state_keys(buffer.group)
            state = optimizer.state[buffer.flat]
            state.clear()
            for key in self._state_keys[buffer.flat]:
                state[key] = torch.zeros_like(buffer.flat)
        self.set_optimizer_steps(0)

    def fragments(self, with_optimizer: bool = True) -> list[Fragment]:
        """Return views of the live state for a checkpoint. Over all ranks they hold each element once."""
        trained = [
            Fragment(part.name, part.spec, part.offset, self._views(part, with_optimizer)) for part in self.originals
        ]
        return [self._add_reference(fragment) for fragment in trained + self._frozen]

    def can_load_optimizer(self, stored: StoredModel) -> bool:
        """Return whether `stored` has all the state that this rank's optimizer keeps."""
        return all(stored.has(part.name, key) for part in self.partitions for key in self._state_keys[part.flat])

    def load(self, stored: StoredModel, with_optimizer: bool) -> None:
        """Load the master weights, and optionally the optimizer state.

        The model has the weights already, but ZeRO made its masters from them after they were rounded.
        """
        for part in self.partitions:
            elements = range(part.offset, part.offset + part.count)
            for kind, view in self._views(part, with_optimizer).items():
                view.copy_(part.select_from(read_shard(stored, part.name, part.spec, kind, elements)))

    def set_optimizer_steps(self, steps: int) -> None:
        """Set the step count of Adam's bias correction."""
        for buffer in self._buffers:
            if "exp_avg" in self._state_keys[buffer.flat]:
                self._optimizer.state[buffer.flat]["step"] = torch.tensor(float(steps), device=buffer.flat.device)
                buffer.group["step"] = steps  # apex counts here

    def _views(self, part: Partition, with_optimizer: bool) -> dict[str, Tensor]:
        state = self._optimizer.state[part.flat]
        views = {WEIGHTS: part.view_in(part.flat)}
        if with_optimizer:
            for key in self._state_keys[part.flat]:
                views[key] = part.view_in(state[key])
        return views

    def _add_reference(self, fragment: Fragment) -> Fragment:
        if fragment.name not in self._reference:
            return fragment
        values = self._reference[fragment.name].narrow(0, fragment.offset, fragment.count)
        return replace(fragment, tensors={**fragment.tensors, REFERENCE: values})


def _state_keys(group: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the per-weight state that the optimizer keeps for a parameter group."""
    if group.get("muon") or group.get("lion"):
        return ("momentum_buffer",)
    if "betas" in group:  # Adam
        return ("exp_avg", "exp_avg_sq")
    if group["momentum"]:  # SGD
        return ("momentum_buffer",)
    return ()


def _frozen_fragments(model: LanguageModel) -> list[Fragment]:
    """Return this replica's share of the frozen parameters. ZeRO does not hold them, so they view the model's own."""
    fragments = []
    parameters = model.canonical_parameters()
    for name, spec in model.shard_specs().items():
        start, stop = spec.replicas(model.mesh).bounds(spec.local_size)
        if not spec.trainable and start < stop and model.holds_original(name, spec):
            values = parameters[name].detach().view(-1)[start:stop]
            fragments.append(Fragment(name, spec, start, {WEIGHTS: values}))
    return fragments
