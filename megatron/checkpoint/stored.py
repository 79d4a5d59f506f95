"""`StoredModel`, the interface of every model on disk, and the functions that work on any such model.

A stored model returns whole tensors, one at a time, under the names and layouts of `LanguageModel`. Each format's
reader translates to these, so that loading, averaging and exporting are written once and need the memory of only a
few tensors. A `View` wraps a stored model to change it as it is read; views.py has most of them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from megatron.checkpoint.format import Progress, Stage
from megatron.checkpoint.origin import Origin
from megatron.config.architecture import architecture_of
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec
from megatron.parallel.mesh import HostGroup, Mesh
from megatron.tokenizer.base import Tokenizer

# Two kinds of tensor that can be stored for a parameter. The other kinds are optimizer states.
WEIGHTS = "weights"
REFERENCE = "reference"
"""The weights of the frozen reference model, as DPO and KTO use it."""

VOCAB_TENSORS = ("embed.weight", "head.weight", "head.bias")
"""The tensors that have one row for each token."""

_TENSOR_NAME = re.compile(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)")


class StoredModel(Protocol):
    """A model in any format, read one whole tensor at a time."""

    source: str
    """The folder or hub id, for messages."""
    config: ModelConfig
    """The architecture, with `padded_vocab_size` filled in."""
    settings: Mapping[str, Any]
    """The flat config keys of the run that wrote it. Empty for a Hugging Face model."""
    progress: Progress | None
    """None for a Hugging Face model or an average."""

    @property
    def origin(self) -> Origin | None:
        """The Hugging Face model that this one is, or was trained from."""

    @property
    def history(self) -> tuple[Stage, ...]:
        """The runs that the weights have been through before the one that `progress` describes, oldest first."""

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        """Return whether the parameter `name` has a tensor of `kind`.

        `kind` is WEIGHTS, REFERENCE or an optimizer state: `exp_avg`, `exp_avg_sq` or `momentum_buffer`.
        """

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        """Return a whole tensor on the CPU, in its stored dtype. Weights are the fp32 masters where those exist."""

    def tokenizer(self) -> Tokenizer | None:
        """Return the model's tokenizer, or None if it has none or its files are gone."""


class View:
    """A StoredModel that presents another one as the model of `config`. Subclasses override what differs."""

    def __init__(self, stored: StoredModel, config: ModelConfig) -> None:
        self.stored = stored
        self.config = config
        self.source = stored.source
        self.settings = stored.settings
        self.progress = stored.progress

    @property
    def origin(self) -> Origin | None:
        return self.stored.origin

    @property
    def history(self) -> tuple[Stage, ...]:
        return self.stored.history

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self.stored.read(name, kind)

    def tokenizer(self) -> Tokenizer | None:
        return self.stored.tokenizer()


def unwrap_views(stored: StoredModel) -> StoredModel:
    """Return the model on disk, below any views."""
    while isinstance(stored, View):
        stored = stored.stored
    return stored


def load_model(
    stored: StoredModel,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    config: ModelConfig | None = None,
    compute: ComputeConfig | None = None,
    mesh: Mesh | None = None,
) -> LanguageModel:
    """Load a model for inference. `config` may override settings that leave shapes alone, such as RoPE scaling."""
    model = LanguageModel(config or stored.config, compute, mesh)
    return model.materialize(lambda name, spec: read_shard(stored, name, spec), device, dtype).eval()


def read_shard(
    stored: StoredModel, name: str, spec: ShardSpec, kind: str = WEIGHTS, elements: range | None = None
) -> Tensor:
    """Read this rank's slice of a tensor, and check the tensor's shape.

    A ZeRO rank passes the flat range of the slice that it owns as `elements`. The rest of the result may then be NaN.
    """
    if not stored.has(name, kind):
        raise UserError(f"{stored.source} has no {kind} for {name}, which this model needs.")
    # Deepy's own checkpoints can skip the pieces that only other ranks need.
    read_partly = getattr(stored, "read_partly", None)
    if read_partly is None:
        full = stored.read(name, kind)
    else:
        if elements is None:
            elements = range(spec.local_size)
        full = read_partly(name, kind, spec, elements)
    if full.shape != spec.shape:
        raise UserError(f"{stored.source}: {name} has shape {tuple(full.shape)}, and this model needs {spec.shape}.")
    return spec.slice(full)


def model_digest(stored: StoredModel, ranks: HostGroup | None = None) -> str:
    """Return a hash of the model's architecture and weights, which does not depend on its name, format or dtype.

    This reads every weight. With `ranks`, all of them must call it, and they divide the reading. Checkpoints and
    datasets store the result, so it must stay the same across releases.
    """
    names = sorted(tensor_specs(stored.config))
    if ranks is None:
        tensor_digests = _hash_tensors(stored, names)
    else:
        tensor_digests = {}
        for digests in ranks.gather(_hash_tensors(stored, names[ranks.rank :: ranks.size])):
            tensor_digests.update(digests)

    # Keys at their defaults are left out, so that a release with a new key gives the same digest.
    defaults = {key: field.default for key, field in ModelConfig.model_fields.items()}
    settings = {}
    for key, value in architecture_of(stored.config).items():
        if _canonical_json(value) != _canonical_json(defaults.get(key)):
            settings[key] = value
    return xxhash.xxh3_64_hexdigest(_canonical_json([settings, tensor_digests]).encode())


def tensor_specs(config: ModelConfig) -> dict[str, ShardSpec]:
    """Return the spec of each tensor of the unsharded model, by name. No memory is allocated for them."""
    return LanguageModel(config).shard_specs()


def parse_tensor_name(name: str) -> tuple[int | None, str, str]:
    """Split `blocks.3.mlp.up.bias` into (3, `mlp.up`, `bias`). The layer is None outside the blocks."""
    match = _TENSOR_NAME.fullmatch(name)
    assert match is not None, name
    layer = None if match[1] is None else int(match[1])
    return layer, match[2], match[3]


def group_qkv(query: Tensor, key: Tensor, value: Tensor, kv_heads: int) -> Tensor:
    """Fuse three weights or biases into Deepy's `qkv` layout: for each KV head, its query heads, key and value."""
    # [heads * head_dim, ...] -> [kv_heads, rows of one group, ...]
    groups = [part.unflatten(0, (kv_heads, -1)) for part in (query, key, value)]
    return torch.cat(groups, 1).flatten(0, 1)


def split_qkv(grouped: Tensor, config: ModelConfig) -> list[Tensor]:
    """Split a fused `qkv` weight or bias into query, key and value. This is the inverse of `group_qkv`."""
    head_dim = config.qk_head_dim
    queries_per_kv_head = config.num_attention_heads // config.kv_heads
    groups = grouped.unflatten(0, (config.kv_heads, -1))
    parts = groups.split([queries_per_kv_head * head_dim, head_dim, head_dim], 1)
    return [part.flatten(0, 1) for part in parts]


def _hash_tensors(stored: StoredModel, names: Iterable[str]) -> dict[str, str]:
    return {name: xxhash.xxh3_128_hexdigest(stored.read(name).float().flatten().numpy().data) for name in names}


def _canonical_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
