"""Gives a model its LoRA adapters and freezes its weights, as the config's patterns say."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from torch import nn

from megatron.config.model import ModelConfig
from megatron.config.tuning import matches
from megatron.messages import UserError
from megatron.model.adapters import WHOLE, Adapter
from megatron.model.attention import Attention
from megatron.parallel.layers import SplitLinear
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardedModule

_QKV_PARTS = ("query", "key", "value")


def add_adapters(model: nn.Module, config: ModelConfig, tensor: Axis) -> None:
    for name, layer in _matrices(model).items():
        parts = {WHOLE: 1}
        adapted = []
        if matches(name, config.lora_targets):
            adapted = [WHOLE]
        owner_name = name.rpartition(".")[0]
        owner = model.get_submodule(owner_name)
        if name.endswith(".qkv") and isinstance(owner, Attention):
            named_parts = [part for part in _QKV_PARTS if matches(f"{owner_name}.{part}", config.lora_targets)]
            # One adapter for all of `qkv` where the family stores it as one matrix, or where a pattern asks for that.
            asked = any(pattern.endswith("qkv") and matches(name, [pattern]) for pattern in config.lora_targets)
            as_whole = bool(adapted) and (asked or not config.gated)
            if named_parts and not as_whole:
                sizes = (owner.queries_per_kv_head * owner.qk_head_dim, owner.qk_head_dim, owner.qk_head_dim)
                parts = dict(zip(_QKV_PARTS, sizes, strict=True))
                adapted = named_parts
        if adapted:
            layer.adapter = Adapter(name, layer.shard_specs["weight"], parts, adapted, config, tensor)


def freeze(declarations: Iterable[tuple[str, ShardedModule, str]], config: ModelConfig) -> None:
    for name, module, attribute in declarations:
        if config.freezes(name):
            module.declare(attribute, replace(module.shard_specs[attribute], trainable=False))


def check_patterns(whole: nn.Module, weights: Collection[str], config: ModelConfig) -> None:
    """Refuses a pattern that matches nothing. `whole` is a model that is not divided among pipeline stages."""
    matrices = list(_matrices(whole))
    matrices += [name.removesuffix("qkv") + part for name in matrices if name.endswith(".qkv") for part in _QKV_PARTS]
    candidates = {}
    if config.lora_rank:
        candidates["lora_targets"] = matrices
    candidates["freeze"] = list(weights)
    candidates["unfreeze"] = list(weights)
    for key, names in candidates.items():
        for pattern in getattr(config, key):
            if not any(matches(name, [pattern]) for name in names):
                what = "weight"
                if key == "lora_targets":
                    what = "matrix that can have an adapter"
                raise UserError(f"`{key}`: the pattern {pattern!r} matches no {what}.\n{_examples(names, config)}")


def _examples(names: Iterable[str], config: ModelConfig) -> str:
    modules = (name.removesuffix(".weight").removesuffix(".bias") for name in names if ".adapter." not in name)
    shown = dict.fromkeys(name for name in modules if name.startswith("blocks.0.") or not name.startswith("blocks."))
    tied = ""
    if "embed" in shown and config.ties_head:
        tied = " The head is tied, so it is called embed."
    return f"The names are {', '.join(shown)}, and so on for each block.{tied}"


def _matrices(model: nn.Module) -> dict[str, SplitLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, SplitLinear)}
