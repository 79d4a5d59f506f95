"""A digest of the function that a stored model computes, whatever its name, format or floating-point type."""

import json
from collections.abc import Iterable

import xxhash

from megatron.checkpoint.stored import StoredModel
from megatron.config.architecture import architecture_of
from megatron.config.schema.model import ModelConfig
from megatron.model import LanguageModel
from megatron.parallel.host_group import HostGroup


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
