"""The terms in which an architecture of `transformers` is described. Like its tables, they need no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig

Content = Mapping[str, Any]
"""Of a config.json."""


class Unsupported(Exception):
    def __init__(self, key: str, value: Any, detail: str = "") -> None:
        super().__init__(f"Deepy cannot compute a model with `{key}`: {show(value)}. {detail}".strip())


class Key(NamedTuple):
    """A key of config.json, and what `transformers` takes when it is absent."""

    name: str
    default: Any


class Rule(NamedTuple):
    """Settings that do not go over one to one."""

    read: Callable[[Content, ModelConfig], dict[str, Any]]
    """Gives Deepy's keys. The model is what the plain keys and the earlier rules have made of it."""
    write: Callable[[ModelConfig], dict[str, Any]]
    """Gives those of config.json. It may leave out what they cannot say, since an export reads them back."""


class Join(NamedTuple):
    """Modules that hold the same rows on both sides, in another order or another number of tensors."""

    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    arrange: Callable[..., Sequence[np.ndarray]]
    """From the model, and a number for each row of each of ours, gives the numbers of each of theirs."""


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    keys: Mapping[str, Key]
    """By the Deepy key that takes the same value."""
    fixed: Mapping[str, Any]
    """Deepy keys that have one value in this family, unless a rule finds another."""
    activation: Key | None
    tied_head: Key
    base: str
    """What precedes every tensor's name but the head's."""
    block: str
    modules: Mapping[str, str]
    """By Deepy's module or single parameter. A block's slot goes by its kind, as in `mamba.out` and `moe.router`.
    `{}` stands for an expert's number."""
    joins: tuple[Join, ...] = ()
    rules: tuple[Rule, ...] = ()
    gated: bool = False
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json that Deepy can compute with at one value only."""
    stated: Mapping[str, Any] = field(default_factory=dict)
    """Entries of every export's config.json, whatever its source said. llama.cpp and vLLM go by them."""
    transposed: bool = False
    """The blocks' matrices are [in, out]."""
    uneven_heads: bool = False
    """The number of heads need not divide the hidden size."""
    once_remote: bool = False
    """Its first models name code of their own in `auto_map`, which has since become part of `transformers`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Second names of keys in config.json, which win."""
    joins_of: Callable[[Content], tuple[Join, ...]] = lambda content: ()
    """The joins that depend on config.json."""
    respellings: Mapping[str, str] = field(default_factory=dict)
    """Parts of tensors' names that some files have, and the usual ones."""
    unused: Callable[[Content], str] | None = None
    """A pattern for how the names begin of tensors that `transformers` leaves out as well."""
