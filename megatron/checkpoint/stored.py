"""What every kind of stored model offers, whoever wrote it.

The names, shapes and row order of Deepy's tensors, as the readers and writers of other formats need them.

A digest of the function that a stored model computes, whatever its name, format or floating-point type.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from megatron.config.architecture import architecture_of
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec
from megatron.parallel.mesh import HostGroup, Mesh
from megatron.tokenizer.base import Tokenizer

WEIGHTS = "weights"
REFERENCE = "reference"


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int
    samples_consumed: int
    global_batch: int
    optimizer_steps: int
    """Updates that were applied, which Adam's bias correction counts."""
    skipped_steps: int = 0
    data_position: Mapping[str, Any] | None = None
    loss_scaler: Mapping[str, float] | None = None
    train_iters: int | None = None
    """The steps that the run was planned for, also under `train_epochs`."""
    warmup: float | None = None
    """The `warmup` in force, which is less than the config's in a run that was made longer."""
    schedule_pace: tuple[int, int, float, float] | None = None
    """Where the run stands in its schedule, if a new batch size has changed its number of steps."""
    validation: str | None = None
    """Stands for the samples that validation read."""
    diverged: bool = False
    """Whether these weights' loss is not finite, is far worse than guessing, or has collapsed."""
    expert_choices: Sequence[Sequence[int]] | None = None
    """For each layer with experts, how often each was chosen in the last step. The next balance loss uses it."""
    risen: bool = False
    """Whether the loss is clearly above the lowest that the run has had."""
    losses: Mapping[str, Any] | None = None
    """What the run remembers of its training loss, in order to tell that."""
    temporary: bool = False
    """Whether `autosave` wrote this checkpoint, so that the next one takes its place."""
    stretches: Sequence[tuple[int, str]] = ()
    """The stretches of training that lead here: the step after which each began, and its id. Going back begins one."""
    began_from: Mapping[str, Any] | None = None
    """The `name` of the model that `load` gave the run, a `mark` of its files, a digest of its `weights` unless it
    is a Deepy checkpoint, and `finetune`."""

    @property
    def stretch(self) -> str | None:
        return self.stretches[-1][1] if self.stretches else None


class StoredModel(Protocol):
    """Tensors are whole, under the canonical names and layouts of LanguageModel, and are read one at a time."""

    source: str
    """The folder or hub id, for messages."""
    config: ModelConfig
    """With `padded_vocab_size` filled in."""
    settings: Mapping[str, Any]
    """The flat config keys of the run that wrote it. Empty for a Hugging Face model."""
    progress: Progress | None
    """None for a Hugging Face model."""

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        """`kind` is WEIGHTS, REFERENCE or an optimizer state: `exp_avg`, `exp_avg_sq` or `momentum_buffer`."""

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        """On the CPU, in the stored type. Weights are the fp32 masters where those exist."""

    def tokenizer(self) -> Tokenizer | None:
        """None where the model names none, or its files are gone."""


class View:
    """A StoredModel that reads another one as the model of `config`."""

    def __init__(self, stored: StoredModel, config: ModelConfig) -> None:
        self.stored, self.config, self.source = stored, config, stored.source
        self.settings, self.progress = stored.settings, stored.progress

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self.stored.read(name, kind)

    def tokenizer(self) -> Tokenizer | None:
        return self.stored.tokenizer()


def unwrap_views(stored: StoredModel) -> StoredModel:
    return unwrap_views(stored.stored) if isinstance(stored, View) else stored


def read_shard(
    stored: StoredModel, name: str, spec: ShardSpec, kind: str = WEIGHTS, elements: range | None = None
) -> Tensor:
    """With `elements`, only that flat range of the result is sure to be filled."""
    if not stored.has(name, kind):
        raise UserError(f"{stored.source} has no {kind} for {name}, which this model needs.")
    if read_for := getattr(stored, "read_for", None):
        full = read_for(name, kind, spec, range(spec.local_size) if elements is None else elements)
    else:
        full = stored.read(name, kind)
    if full.shape != spec.shape:
        raise UserError(f"{stored.source}: {name} has shape {tuple(full.shape)}, and this model needs {spec.shape}.")
    return spec.slice(full)


def load_model(
    stored: StoredModel,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    config: ModelConfig | None = None,
    compute: ComputeConfig | None = None,
    mesh: Mesh | None = None,
) -> LanguageModel:
    """A model ready for inference. `config` may change what leaves shapes alone, such as rotary scaling."""
    model = LanguageModel(config or stored.config, compute, mesh)
    return model.materialize(lambda name, spec: read_shard(stored, name, spec), device, dtype).eval()


_NAME = re.compile(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)")


def tensor_specs(config: ModelConfig) -> dict[str, ShardSpec]:
    return LanguageModel(config).shard_specs()


def parse_tensor_name(name: str) -> tuple[int | None, str, str]:
    """`blocks.3.mlp.up.bias` gives (3, `mlp.up`, `bias`). The layer is None outside the blocks."""
    match = _NAME.fullmatch(name)
    assert match is not None, name
    return None if match[1] is None else int(match[1]), match[2], match[3]


def group_qkv(query: Tensor, key: Tensor, value: Tensor, kv_heads: int) -> Tensor:
    """Three weights or biases as one, with each KV head's queries, key and value together."""
    return torch.cat([part.unflatten(0, (kv_heads, -1)) for part in (query, key, value)], 1).flatten(0, 1)


def split_qkv(grouped: Tensor, config: ModelConfig) -> list[Tensor]:
    width, group = config.qk_head_dim, config.num_attention_heads // config.kv_heads
    parts = grouped.unflatten(0, (config.kv_heads, -1)).split([group * width, width, width], 1)
    return [part.flatten(0, 1) for part in parts]


def model_digest(stored: StoredModel, ranks: HostGroup | None = None) -> str:
    """Reads every weight, one tensor at a time. With `ranks`, all must call this, and each reads its share."""
    names = sorted(LanguageModel(stored.config).shard_specs())
    if ranks is None:
        tensors = _tensor_digests(stored, names)
    else:
        shares = ranks.gather(_tensor_digests(stored, names[ranks.rank :: ranks.size]))
        tensors = {name: digest for share in shares for name, digest in share.items()}
    # Keys at their defaults are left out, so that a release with a new key gives the same digest.
    defaults = {key: field.default for key, field in ModelConfig.model_fields.items()}
    settings = {
        key: value for key, value in architecture_of(stored.config).items() if _text(value) != _text(defaults.get(key))
    }
    return xxhash.xxh3_64_hexdigest(_text([settings, tensors]).encode())


def _tensor_digests(stored: StoredModel, names: Iterable[str]) -> dict[str, str]:
    return {name: xxhash.xxh3_128_hexdigest(stored.read(name).float().flatten().numpy().data) for name in names}


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
