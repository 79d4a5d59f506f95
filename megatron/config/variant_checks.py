"""Variants of attention and norms that cannot go together, or with a layout or kernel, and their keys that are idle."""

from megatron.config.errors import Report
from megatron.config.layout import FP8_ALIGNMENT
from megatron.config.schema.layers import ATTENTION
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import RunConfig
from megatron.config.validate import changed

_LARGEST_DISTANCE = 2**20


def check_variants(model: ModelConfig, report: Report) -> None:
    _check_norms(model, report)
    _check_positions(model, report)
    if model.latent_kv_rank:
        _check_latent_attention(model, report)
    for key in ("sliding_window_layers", "rotary_layers"):
        if getattr(model, key) == ():
            report.refuse(key, f"`{key}` is empty. List true or false for each block, or for a few that repeat.")
    slides = model.sliding_window_width or model.sliding_rotary_emb_base
    for idle, keys, reason in (
        (not slides, "sliding_window_layers", "`sliding_window_width` is not set"),
        (model.pos_emb != "rotary", "sliding_rotary_emb_base rotary_layers", f"`pos_emb` is {model.pos_emb}"),
        (model.pos_emb != "rpe", "rpe_num_buckets rpe_max_distance", f"`pos_emb` is {model.pos_emb}"),
        ("local" not in model.attention_config, "sparsity_config", "`attention_config` has no `local` block"),
        (not model.use_qk_layernorm, "qk_norm_across_heads", "`use_qk_layernorm` is off"),
        (not model.latent_kv_rank, "latent_query_rank latent_value_head_dim", "`latent_kv_rank` is not set"),
    ):
        for key in changed(model, *keys.split()) if idle else ():
            report.ignore(key, reason)


def _check_norms(model: ModelConfig, report: Report) -> None:
    if model.norm_placement != "before" and model.gpt_j_residual:
        text = f"`norm_placement: {model.norm_placement}` needs the branches one after the other."
        report.refuse("norm_placement", f"{text} Set `gpt_j_residual: false`.")
    needing = ["zero_centered_gains", *["qk_norm_across_heads"] * model.use_qk_layernorm]
    for key in changed(model, *needing) if model.norm != "rmsnorm" else ():
        report.refuse(key, f"`{key}` needs `norm: rmsnorm`, not {model.norm}.")


def _check_positions(model: ModelConfig, report: Report) -> None:
    if model.pos_emb == "sinusoidal" and model.hidden_size % 2:
        report.refuse("pos_emb", f"`pos_emb: sinusoidal` needs an even `hidden_size`, not {model.hidden_size}.")
    if model.pos_emb == "rpe" and not 1 <= model.rpe_num_buckets // 2 < model.rpe_max_distance <= _LARGEST_DISTANCE:
        text = "`rpe_num_buckets` must be at least 2, and `rpe_max_distance` above half of it"
        report.refuse("rpe_num_buckets", f"{text} and at most {_LARGEST_DISTANCE:,}.")


def _check_latent_attention(model: ModelConfig, report: Report) -> None:
    for key in changed(model, "use_qk_layernorm", "clip_qkv", "attention_output_gate"):
        report.refuse(key, f"`{key}` does not work with latent attention. Remove it or `latent_kv_rank`.")
    if model.kv_heads != model.num_attention_heads:
        text = "latent attention gives each query head a key and a value."
        report.refuse("num_kv_heads", f"{text} Remove `num_kv_heads`, or `latent_kv_rank`.")
    if model.pos_emb != "rotary" or model.rotary_dim == model.qk_head_dim:
        text = "`latent_kv_rank` needs `pos_emb: rotary`, and a `rotary_pct` below 1:"
        report.refuse("latent_kv_rank", f"{text} only the channels that do not turn come from the latent vector.")
    if model.v_head_dim > model.qk_head_dim:
        text = f"`latent_value_head_dim` {model.v_head_dim} must not exceed `head_dim` {model.qk_head_dim}."
        report.refuse("latent_value_head_dim", text)


def check_variants_in_run(config: RunConfig, report: Report) -> None:
    model, backend = config.model, config.compute.attention_backend
    if not any(layer.mixer == ATTENTION for layer in model.layers):
        return
    if model.pos_emb == "rpe" and config.parallel.stages > 1:
        text = "`pos_emb: rpe` has one table for all blocks, which `pipe_parallel_size` cannot split."
        report.refuse("pipe_parallel_size", f"{text} Set it to 1, and use ZeRO or `model_parallel_size`.")
    for wanted, name, able in (
        (model.pos_emb == "rpe", "`pos_emb: rpe`", ("tiled",)),
        (model.attention_softcap, "`attention_softcap`", ("flex", "tiled")),
        ("local" in model.attention_config, "`local` attention", ("flex", "tiled")),
    ):
        if wanted and backend not in ("auto", "plain", *able):
            text = f"`attention_backend: {backend}` cannot honour {name}."
            report.refuse("attention_backend", f"{text} Use auto or {' or '.join(able)}.")
    if config.compute.fp8 and model.latent_kv_rank:
        keys = ("latent_kv_rank", "latent_query_rank", "latent_value_head_dim")
        sizes = {f"`{key}`": getattr(model, key) or 0 for key in keys} | {"the rotary width": model.rotary_dim}
        if odd := [f"{name} is {size}" for name, size in sizes.items() if size % FP8_ALIGNMENT]:
            text = f"`fp8` needs sizes that are multiples of {FP8_ALIGNMENT}, but {' and '.join(odd)}."
            report.refuse("fp8", f"{text} Change that, or set `fp8: false`.")
