"""Settings that a recurrent mixer cannot work with, and its keys that are idle."""

import math
from collections.abc import Collection, Iterator

from megatron.config.architecture import channel_mix_width, delta_sizes, mamba_sizes, rwkv_sizes
from megatron.config.errors import Report
from megatron.config.layout import FP8_ALIGNMENT, divisors
from megatron.config.loading import WIDTH_KEYS
from megatron.config.schema import layers
from megatron.config.schema.layers import ATTENTION, CHANNEL_MIX, DELTA_NET, MAMBA, RECURRENT_MIXERS, RWKV
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import RunConfig
from megatron.config.validate import changed


def check_recurrent(config: RunConfig, report: Report) -> None:
    model, parallel, kinds = config.model, config.parallel, config.model.layer_kinds
    _check_sizes(model, kinds, report)
    if any((layer.mixer, layer.feed_forward) == (ATTENTION, CHANNEL_MIX) for layer in model.layers):
        report.refuse("mlp_config", f"`{CHANNEL_MIX}` works only in a block with a recurrent mixer. Use `auto`.")
    check_recurrent_split(model, parallel, report)
    if config.compute.fp8:
        _check_fp8(model, kinds, parallel.model_parallel_size, report)


def check_recurrent_split(model: ModelConfig, parallel: ParallelConfig, report: Report) -> None:
    kinds = model.layer_kinds
    if parallel.context_parallel_size > 1 and (mixers := sorted(kinds & RECURRENT_MIXERS.keys())):
        text = f"`context_parallel_size` cannot split {' and '.join(mixers)} layers."
        report.refuse("context_parallel_size", f"{text} Set it to 1, and use `model_parallel_size`.")
    _check_tensor_ranks(model, kinds, parallel.model_parallel_size, report)


def _check_sizes(model: ModelConfig, kinds: set[str], report: Report) -> None:
    delta, rwkv = delta_sizes(model), rwkv_sizes(model)
    if MAMBA in kinds and mamba_sizes(model).inner < 1:
        report.refuse("expansion_factor", "`expansion_factor` gives Mamba no width. Set `mamba_inner_size`.")
    if CHANNEL_MIX in kinds and channel_mix_width(model) < 1:
        report.refuse("ffn_dim", "the channel mix's width rounds down to 0. Set `ffn_dim`.")
    if DELTA_NET in kinds and delta.value_heads % delta.key_heads:
        text = f"`linear_num_value_heads` {delta.value_heads} is not a multiple of the {delta.key_heads} key heads."
        report.refuse("linear_num_value_heads", f"{text} Change it, or `linear_num_key_heads`.")
    width_is_open = DELTA_NET in kinds and not (model.linear_key_head_dim or model.head_dim)
    if width_is_open and model.hidden_size % model.num_attention_heads:
        text = "`hidden_size` / `num_attention_heads` gives the gated delta net no whole width."
        report.refuse("num_attention_heads", f"{text} Set `linear_key_head_dim`.")
    key = "head_size" if model.head_size else "num_attention_heads"
    if RWKV in kinds and rwkv.inner % getattr(model, key):
        text = f"`{key}` {getattr(model, key)} does not divide RWKV's width of {rwkv.inner}."
        report.refuse(key, f"{text} Change it, or `dim_att`.")


def _check_tensor_ranks(model: ModelConfig, kinds: set[str], tensor: int, report: Report) -> None:
    counts = {
        DELTA_NET: (delta_sizes(model).key_heads, "key heads"),
        RWKV: (rwkv_sizes(model).heads, "heads"),
        MAMBA: (mamba_sizes(model).inner, "inner channels"),
    }
    counts = {kind: count for kind, count in counts.items() if kind in kinds}
    common = math.gcd(*(count for count, _ in counts.values()), model.kv_heads * (ATTENTION in kinds))
    for kind, (count, what) in counts.items():
        if count % tensor:
            text = f"`model_parallel_size` {tensor} does not divide the {count} {what} of {kind}."
            report.refuse("model_parallel_size", f"{text} Sizes that work: {', '.join(map(str, divisors(common)))}.")


def _check_fp8(model: ModelConfig, kinds: set[str], tensor: int, report: Report) -> None:
    delta = delta_sizes(model)
    widths = {
        MAMBA: [mamba_sizes(model).inner],
        DELTA_NET: [delta.channels, delta.values],
        RWKV: [rwkv_sizes(model).inner],
        CHANNEL_MIX: [channel_mix_width(model), model.hidden_size],
    }
    for kind in sorted(kinds & widths.keys()):
        if odd := [width / tensor for width in widths[kind] if width % (FP8_ALIGNMENT * tensor)]:
            text = f"`fp8` needs sizes that are multiples of {FP8_ALIGNMENT}, but {kind} has a width of {odd[0]:g}"
            report.refuse("fp8", f"{text} per tensor rank. Change that, or set `fp8: false`.")


def explain_recurrent_keys(config: RunConfig, given: Collection[str], report: Report) -> None:
    """`given` holds the user's own keys. Those of a loaded model draw no notice."""
    model, kinds = config.model, config.model.layer_kinds
    for keys, reason in _idle_keys(config, kinds):
        for key in keys:
            if key in given:
                report.ignore(key, reason)
    if "attention_config" not in given:
        return
    if model.is_attention_free and model.pos_emb == "learned" and "pos_emb" not in given:
        report.remark("this model adds learned positions, as in GPT-NeoX. Recurrent mixers need none: `pos_emb: none`")
    if RWKV in kinds and (unusual := changed(model, "norm", "gpt_j_residual")):
        keys = [f"`{key}`" for key in unusual]
        report.remark(
            f"RWKV blocks follow {' and '.join(keys)}, which GPT-NeoX's ignore. The defaults give the paper's"
        )


def _idle_keys(config: RunConfig, kinds: set[str]) -> Iterator[tuple[list[str], str]]:
    model, compute = config.model, config.compute
    for kind, keys in layers.KEYS_OF.items():
        if kind not in kinds:
            yield changed(model, *keys), f"no block has {kind}"
    if MAMBA in kinds:
        yield ["mamba_selective_fp32_params"], "the scan always runs in fp32, on weights in the model's precision"
    if not kinds & RECURRENT_MIXERS.keys():
        yield changed(compute, "chunked_recurrence", "recurrence_span_tokens"), "no block has a recurrent mixer"
    if model.is_attention_free:
        keys = (*layers.ATTENTION_KEYS, "attention_dropout", *["head_dim"] * (DELTA_NET not in kinds))
        positions = ["pos_emb"] * (model.pos_emb in layers.POSITIONS_IN_ATTENTION)
        yield positions + changed(model, *keys) + changed(compute, "attention_backend"), "no block has attention"
    if model.is_mlp_free:
        yield changed(model, *layers.MLP_KEYS) + changed(compute, "mlp_tile_tokens"), "no block has an MLP"
        widths = {*WIDTH_KEYS} if CHANNEL_MIX in kinds and not model.ffn_dim else set()
        widths |= {"intermediate_size", "expansion_factor"} if MAMBA in kinds and not model.mamba_inner_size else set()
        yield [key for key in changed(model, *WIDTH_KEYS) if key not in widths], "no block has an MLP"
    if model.is_feed_forward_free:
        yield changed(model, "gpt_j_residual"), "no block has an MLP"
