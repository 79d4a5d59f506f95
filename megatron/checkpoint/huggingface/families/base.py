"""`Family`, the table that maps an architecture of `transformers` to Deepy's model, and the types of its entries.

One table serves both import and export:

- A config key with the same meaning on both sides is a `Key`. Any other setting needs a `Rule`.
- A tensor that is only renamed is in `modules`. Tensors that are fused, split or permuted need a `Join`.

A Join's `arrange` function works on row indices, not on weights. It describes a permutation, which weights.py applies
for export and inverts for import. The `arrange` functions of all families follow the types.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron.config.architecture import delta_sizes
from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig

ConfigJson = Mapping[str, Any]
"""The content of a config.json."""
Rows = np.ndarray
"""A 1-D array of row indices."""


class UnsupportedError(Exception):
    """A config.json has a value that Deepy's model cannot express."""

    def __init__(self, key: str, value: Any, detail: str = "") -> None:
        super().__init__(f"Deepy cannot compute a model with `{key}`: {show(value)}. {detail}".strip())


class Key(NamedTuple):
    """A key of config.json, with the default that `transformers` uses if it is absent."""

    name: str
    default: Any

    def value_in(self, content: ConfigJson) -> Any:
        return content.get(self.name, self.default)


class Rule(NamedTuple):
    """The translation of settings that do not map one to one."""

    read: Callable[[ConfigJson, ModelConfig], dict[str, Any]]
    """Returns Deepy's keys. It also gets the model as the family's `keys` and earlier rules have set it."""
    write: Callable[[ModelConfig], dict[str, Any]]
    """Returns keys of config.json. It may omit what they cannot express, since an export reads them back to check."""


class Join(NamedTuple):
    """Modules that hold the same rows on both sides, but in a different order or a different number of tensors."""

    deepy_modules: tuple[str, ...]
    hf_modules: tuple[str, ...]
    arrange: Callable[..., Sequence[Rows]]
    """Takes the config and the row indices of each of `deepy_modules`. Returns those of each of `hf_modules`."""


@dataclass(frozen=True)
class Family:
    """How one architecture of `transformers` names its settings and its tensors."""

    model_type: str
    architecture: str
    """The name of the causal LM class."""
    keys: Mapping[str, Key]
    """The keys of config.json, by the Deepy key that takes the same value."""
    fixed: Mapping[str, Any]
    """Deepy keys that have one value in this family, unless a rule sets another."""
    activation: Key | None
    tied_head: Key
    base_prefix: str
    """The prefix of every tensor's name but the head's."""
    blocks_name: str
    """The name of the list of transformer blocks."""
    modules: Mapping[str, str]
    """The name in `transformers` of each Deepy module or single parameter.

    A block's mixer and feed-forward go by their kind, as in `mamba.out` and `moe.router`. `{}` stands for an expert's
    index.
    """
    joins: tuple[Join, ...] = ()
    joins_for: Callable[[ConfigJson], tuple[Join, ...]] = lambda content: ()
    """Returns further joins, which depend on config.json."""
    rules: tuple[Rule, ...] = ()
    """Applied in order."""
    gated: bool = False
    """Whether the MLP is a gated linear unit, such as SwiGLU."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as [in, out]."""
    allows_uneven_heads: bool = False
    """Whether the number of heads need not divide the hidden size."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json that Deepy supports at one value only."""
    always_written: Mapping[str, Any] = field(default_factory=dict)
    """Entries of every export's config.json, whatever its origin had. llama.cpp and vLLM depend on them."""
    key_aliases: Mapping[str, str] = field(default_factory=dict)
    """Alternative names of keys in config.json, mapped to the usual ones. An alias takes precedence."""
    name_aliases: Mapping[str, str] = field(default_factory=dict)
    """Substrings of tensor names that some files use, mapped to the usual ones."""
    unused_pattern: Callable[[ConfigJson], str] | None = None
    """Returns a regex for the start of the names of tensors that `transformers` also ignores."""
    had_remote_code: bool = False
    """Whether its first models name remote code in `auto_map` that has since become part of `transformers`."""

    @property
    def head_weight(self) -> str:
        """The name of the LM head's matrix in `transformers`."""
        return f"{self.modules['head']}.weight"


def concatenate_rows(config: ModelConfig, *parts: Rows) -> list[Rows]:
    """Fuse several matrices into one, such as the gate and up projections."""
    return [np.concatenate(parts)]


def separate_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    """Split Deepy's fused matrix, whose rows are grouped by KV head, into query, key and value."""
    queries_per_kv_head = config.num_attention_heads // config.kv_heads
    return _ungroup_qkv(qkv, config.kv_heads, queries_per_kv_head * config.qk_head_dim, config.qk_head_dim)


def stacked_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    """Arrange one matrix with all queries, then all keys, then all values."""
    return concatenate_rows(config, *separate_qkv(config, qkv))


def interleaved_rope_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    """Split as `separate_qkv` does, for GPT-J's interleaved RoPE.

    Queries and keys are permuted alike, so the attention scores do not change.
    """
    query, key, value = separate_qkv(config, qkv)
    permuted = []
    for part in (query, key):
        rotary, rest = _split_rotary_channels(config, part)
        permuted.append(np.hstack([_interleave(rotary), rest]).ravel())
    return [*permuted, value]


def gated_query_qkv(config: ModelConfig, qkv: Rows, gate: Rows) -> list[Rows]:
    """Split as `separate_qkv` does, and put each head's output gate after its query, as Qwen3.5 does."""
    query, key, value = separate_qkv(config, qkv)
    head_dim = config.qk_head_dim
    query_and_gate = np.hstack([query.reshape(-1, head_dim), gate.reshape(-1, head_dim)])  # [heads, 2 * head_dim]
    return [query_and_gate.ravel(), key, value]


def mla_query(config: ModelConfig, query: Rows, *, interleaved: bool) -> list[Rows]:
    """Move the RoPE channels from the start of each head to its end, where DeepSeek's MLA has them."""
    rotary, rest = _split_rotary_channels(config, query)
    if interleaved:
        rotary = _interleave(rotary)
    return [np.hstack([rest, rotary]).ravel()]


def mla_kv_down(config: ModelConfig, rows: Rows, *, interleaved: bool) -> list[Rows]:
    """Arrange MLA's down projection: the KV latent, then the RoPE key that all heads share."""
    latent, rotary = np.split(rows, [-config.rotary_dim])
    if interleaved:
        rotary = _interleave(rotary[None])[0]
    return [np.concatenate([latent, rotary])]


def stacked_delta_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    """Arrange a Gated DeltaNet's rows, which Deepy groups by key head, as all queries, all keys and all values."""
    sizes = delta_sizes(config)
    return concatenate_rows(config, *_ungroup_qkv(qkv, sizes.key_heads, sizes.qk_head_dim, sizes.qk_head_dim))


def _ungroup_qkv(qkv: Rows, num_groups: int, query_rows: int, key_rows: int) -> list[Rows]:
    """Split rows in which each group has `query_rows` queries, then `key_rows` keys, then its values."""
    parts = np.split(qkv.reshape(num_groups, -1), [query_rows, query_rows + key_rows], 1)
    return [part.ravel() for part in parts]


def _split_rotary_channels(config: ModelConfig, rows: Rows) -> list[np.ndarray]:
    # [heads * head_dim] -> [heads, rotary_dim], [heads, head_dim - rotary_dim]
    return np.split(rows.reshape(-1, config.qk_head_dim), [config.rotary_dim], 1)


def _interleave(rotary: np.ndarray) -> np.ndarray:
    """Reorder [heads, r] from Deepy's RoPE pairs (i, i + r/2) to interleaved pairs (2i, 2i + 1)."""
    return np.stack(np.split(rotary, 2, 1), 2).reshape(rotary.shape)
