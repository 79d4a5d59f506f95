"""A model that is cut into pipeline stages, used as one: across the GPUs of one process, or across a run's ranks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from megatron.checkpoint.stored import StoredModel, load_model
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.model import KVCache, LanguageModel
from megatron.parallel.mesh import Axis, Mesh


def load_on_devices(
    stored: StoredModel,
    device: torch.device,
    count: int,
    dtype: torch.dtype,
    config: ModelConfig | None = None,
    compute: ComputeConfig | None = None,
) -> LanguageModel:
    """On `count` GPUs. The process that would take GPU n alone takes the n-th group of them."""
    if count == 1:
        return load_model(stored, device, dtype, config, compute)
    if not 0 < count <= stored.config.num_layers:
        raise UserError(f"--devices must be from 1 to the model's {stored.config.num_layers} blocks, not {count}.")
    devices = [device] * count
    if device.type == "cuda":
        first = (device.index or 0) * count
        if first + count > (present := torch.cuda.device_count()):
            raise UserError(f"this takes {first + count} GPUs, and there are {present}. Lower --devices.")
        devices = [torch.device("cuda", first + number) for number in range(count)]
    meshes = (Mesh(pipe=Axis(count, number)) for number in range(count))
    return _OnDevices(
        [load_model(stored, on, dtype, config, compute, mesh) for on, mesh in zip(devices, meshes, strict=True)]
    )


class _Staged(LanguageModel):
    def __init__(self, stages: list[LanguageModel]) -> None:
        nn.Module.__init__(self)
        self.config, self.compute, self.mesh = stages[0].config, stages[0].compute, Mesh.single()
        self._stages, self.held = stages, nn.ModuleList(stages)


class _OnDevices(_Staged):
    """Takes and gives tensors on the first stage's device. The devices work one after the other."""

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: KVCache | None = None,
        incoming: Tensor | None = None,
        routing: Mapping[int, Any] | None = None,
    ) -> Tensor:
        end = cache.end if cache else 0
        for stage in self._stages:
            ids, places, segments, incoming = _onto(stage, tokens, positions, segment_ids, incoming)
            if cache:
                cache.end = end  # each stage advances it
            with _current(stage):
                incoming = stage.hidden_states(ids, places, segments, cache, incoming)
        assert incoming is not None
        return incoming.to(tokens.device)

    def logits(self, hidden: Tensor) -> Tensor:
        with _current(last := self._stages[-1]):
            return last.logits(*_onto(last, hidden)).to(hidden.device)

    def log_probs(self, hidden: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        with _current(last := self._stages[-1]):
            return last.log_probs(*_onto(last, hidden, labels, weights)).to(hidden.device)

    def loss(
        self, hidden: Tensor, labels: Tensor, loss_weights: Tensor, z_loss: float = 0.0, final: bool = False
    ) -> tuple[Tensor, Tensor]:
        with _current(last := self._stages[-1]):
            there, labels, loss_weights = _onto(last, hidden, labels, loss_weights)
            total, losses = last.loss(there, labels, loss_weights, z_loss, final)
        return total.to(hidden.device), losses.to(hidden.device)


class OnRanks(_Staged):
    """All ranks make the same calls, and all get the results. `before_pass` is called on each."""

    def __init__(self, stage: LanguageModel, dtype: torch.dtype, before_pass: Callable[[], None]) -> None:
        super().__init__([stage])
        self._pipe, self._dtype, self._before_pass = stage.mesh.pipe, dtype, before_pass

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: KVCache | None = None,
        incoming: Tensor | None = None,
        routing: Mapping[int, Any] | None = None,
    ) -> Tensor:
        self._before_pass()
        for turn in range(self._pipe.size):
            if turn == self._pipe.rank:
                hidden = self._stages[0].hidden_states(tokens, positions, segment_ids, cache, incoming)
            else:
                hidden = tokens.new_zeros(*tokens.shape, self.config.hidden_size, dtype=self._dtype)
            incoming = self._pipe.all_reduce_(hidden.contiguous())
        assert incoming is not None
        return incoming

    def logits(self, hidden: Tensor) -> Tensor:
        if self._pipe.is_last:
            return self._pipe.all_reduce_(self._stages[0].logits(hidden).float().contiguous())
        return self._pipe.all_reduce_(hidden.new_zeros(*hidden.shape[:-1], self.config.vocab_rows, dtype=torch.float32))


def _onto(stage: LanguageModel, *tensors: Tensor | None) -> list[Any]:
    device = next(stage.parameters()).device
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def _current(stage: LanguageModel) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    device = next(stage.parameters()).device
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
