"""A model that is split into pipeline stages, used as one `LanguageModel` for inference.

The stages may lie on several GPUs of this process (`load_on_devices`), or on the ranks of a training run (`OnRanks`).
Either way a batch goes through them one after the other. That spreads the memory, and gains no speed.
Training and validation overlap several micro-batches instead, in `engine/schedules.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.checkpoint.stored import StoredModel, load_model
from megatron.config.schema.base import FastPath
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import keys_with
from megatron.messages import UserError
from megatron.model import KVCache, LanguageModel
from megatron.parallel.mesh import Axis, Mesh

_SINGLE_RANK = Axis()

StageFunction = Callable[[Tensor | None], Tensor]
"""Maps the previous stage's hidden states, or None at the first stage, to this stage's."""


def inference_compute_config(compute: ComputeConfig) -> ComputeConfig:
    """Return a config with only those of a run's fast paths that also apply outside training."""
    return ComputeConfig(**{key: getattr(compute, key) for key in keys_with(FastPath.TRAINING_AND_INFERENCE)})


def load_on_devices(
    stored: StoredModel,
    device: torch.device,
    num_devices: int,
    dtype: torch.dtype,
    config: ModelConfig | None = None,
    compute: ComputeConfig | None = None,
) -> LanguageModel:
    """Load a model with one stage on each of `num_devices` GPUs. On a CPU, all stages share `device`.

    The process whose `device` is GPU n takes the n-th group of GPUs, so that several processes can share a node.
    """
    if num_devices == 1:
        return load_model(stored, device, dtype, config, compute)
    num_layers = stored.config.num_layers
    if not 0 < num_devices <= num_layers:
        raise UserError(f"--devices must be from 1 to the model's {num_layers} blocks, not {num_devices}.")
    devices = [device] * num_devices
    if device.type == "cuda":
        start = (device.index or 0) * num_devices
        stop = start + num_devices
        if stop > torch.cuda.device_count():
            raise UserError(f"this takes {stop} GPUs, and there are {torch.cuda.device_count()}. Lower --devices.")
        devices = [torch.device("cuda", index) for index in range(start, stop)]
    stages = []
    for index, stage_device in enumerate(devices):
        mesh = Mesh(pipe=Axis(num_devices, index))
        stages.append(load_model(stored, stage_device, dtype, config, compute, mesh))
    return _OnDevices(stages)


class _StagedModel(LanguageModel):
    """Has the interface of a whole model, and no layers but those of its stages."""

    def __init__(self, stages: list[LanguageModel]) -> None:
        nn.Module.__init__(self)
        self.config = stages[0].config
        self.compute = stages[0].compute
        self.mesh = Mesh.single()
        self._stages = stages
        self.stages = nn.ModuleList(stages)  # registers their parameters


class _OnDevices(_StagedModel):
    """All stages are in this process. Arguments and results are on the first stage's device."""

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        cache: KVCache | None = None,
        incoming: Tensor | None = None,
        routing: Mapping[int, Any] | None = None,
    ) -> Tensor:
        cached_columns = cache.end if cache else 0

        def run(stage: LanguageModel, hidden: Tensor | None) -> Tensor:
            if cache:
                cache.end = cached_columns  # the previous stage has advanced it
            stage_tokens, stage_positions, stage_segments, hidden = _to_stage(
                stage, tokens, positions, segment_ids, hidden
            )
            with _on_stage_device(stage):
                return stage.hidden_states(stage_tokens, stage_positions, stage_segments, cache, hidden)

        return forward_stages([partial(run, stage) for stage in self._stages]).to(tokens.device)

    def logits(self, hidden: Tensor) -> Tensor:
        last = self._stages[-1]
        with _on_stage_device(last):
            return last.logits(*_to_stage(last, hidden)).to(hidden.device)

    def log_probs(self, hidden: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        last = self._stages[-1]
        with _on_stage_device(last):
            return last.log_probs(*_to_stage(last, hidden, labels, weights)).to(hidden.device)

    def loss(
        self, hidden: Tensor, labels: Tensor, loss_weights: Tensor, z_loss: float = 0.0, final: bool = False
    ) -> tuple[Tensor, Tensor]:
        last = self._stages[-1]
        with _on_stage_device(last):
            stage_hidden, labels, loss_weights = _to_stage(last, hidden, labels, loss_weights)
            total, losses = last.loss(stage_hidden, labels, loss_weights, z_loss, final)
        return total.to(hidden.device), losses.to(hidden.device)


class OnRanks(_StagedModel):
    """Each pipeline rank has one stage. All ranks must make the same calls, and all get the results.

    Every rank calls `before_pass` at the start of each forward pass.
    """

    def __init__(self, stage: LanguageModel, dtype: torch.dtype, before_pass: Callable[[], None]) -> None:
        super().__init__([stage])
        self._pipe = stage.mesh.pipe
        self._dtype = dtype
        self._before_pass = before_pass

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
        run = partial(self._stages[0].hidden_states, tokens, positions, segment_ids, cache)
        zeros = partial(tokens.new_zeros, (*tokens.shape, self.config.hidden_size), dtype=self._dtype)
        return forward_stages([run], self._pipe, zeros)

    def logits(self, hidden: Tensor) -> Tensor:
        zeros = partial(hidden.new_zeros, (*hidden.shape[:-1], self.config.vocab_rows), dtype=torch.float32)
        last_rank = self._pipe.size - 1
        return broadcast_from_stage(last_rank, lambda: self._stages[0].logits(hidden).float(), self._pipe, zeros)


def forward_stages(
    local_stages: Sequence[StageFunction], pipe: Axis = _SINGLE_RANK, zeros: Callable[[], Tensor] | None = None
) -> Tensor:
    """Run the stages of every rank of `pipe` in order, and return the last one's hidden states on all ranks.

    `local_stages` are this process's consecutive stages. With several ranks, `zeros` must return a zero tensor with
    the shape and dtype of the hidden states.
    """
    if pipe.size == 1:
        return _run_in_order(local_stages, None)
    assert zeros is not None
    hidden = None
    for source in range(pipe.size):
        hidden = broadcast_from_stage(source, partial(_run_in_order, local_stages, hidden), pipe, zeros)
    assert hidden is not None
    return hidden


def broadcast_from_stage(source: int, compute: Callable[[], Tensor], pipe: Axis, zeros: Callable[[], Tensor]) -> Tensor:
    """Call `compute` on rank `source` of `pipe`, and return its result on all ranks.

    The other ranks contribute `zeros()` to an all-reduce.
    """
    value = compute() if pipe.rank == source else zeros()
    return pipe.all_reduce_(value.contiguous())


def _run_in_order(stages: Sequence[StageFunction], hidden: Tensor | None) -> Tensor:
    for stage in stages:
        hidden = stage(hidden)
    assert hidden is not None
    return hidden


def _to_stage(stage: LanguageModel, *tensors: Tensor | None) -> list[Any]:
    device = next(stage.parameters()).device
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def _on_stage_device(stage: LanguageModel) -> AbstractContextManager[Any]:
    """Make the stage's GPU the current one. Triton launches on the current device, wherever its arguments are."""
    device = next(stage.parameters()).device
    if device.type == "cuda":
        return torch.cuda.device(device)
    return nullcontext()
