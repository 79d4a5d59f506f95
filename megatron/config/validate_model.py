"""Checks that a model's keys agree with each other.

They hold for any model, whether it comes from a config or from a Hugging Face `config.json`. The rules that depend on
the parallel layout or the precision are in `layout.py`.
"""

import math

from megatron.config.architecture import channel_mix_width, delta_sizes, mamba_sizes, rwkv_sizes
from megatron.config.errors import Report
from megatron.config.layout import divisors
from megatron.config.schema.base import Section
from megatron.config.schema.layers import (
    ATTENTION,
    CHANNEL_MIX,
    DELTA_NET,
    MAMBA,
    ROPE_KEYS_BY_METHOD,
    RWKV,
    RopeScaling,
)
from megatron.config.schema.model import WIDTH_KEYS, BaseSize, ModelConfig

_MAX_RPE_DISTANCE = 2**20


def check_model(model: ModelConfig, seq_length: int | None, report: Report) -> None:
    """Check the keys of the transformer itself: its heads, positions, MLP and norms."""
    heads = model.num_attention_heads
    if model.head_dim is None and model.hidden_size % heads and not model.is_attention_free:
        problem = f"`hidden_size` {model.hidden_size} is not a multiple of `num_attention_heads` {heads}."
        report.refuse("num_attention_heads", f"{problem} Change one, or set `head_dim`.")
    else:
        # These would only report consequences of a wrong head dimension.
        _check_context_length(model, seq_length, report)
        _check_rope(model, report)
    if heads % model.kv_heads:
        report.refuse("num_kv_heads", f"`num_kv_heads` {model.kv_heads} must divide `num_attention_heads` {heads}.")

    for key in ("hidden_dropout", "attention_dropout"):
        probability = getattr(model, key)
        if probability >= 1:
            report.refuse(key, f"`{key}` is a probability and must be below 1, not {probability:g}.")
    _check_mlp(model, report)
    for key in ("attention_config", "mlp_config"):
        period = len(getattr(model, key))
        if model.num_layers % period:
            problem = f"`{key}` repeats every {period} blocks, which does not divide `num_layers` {model.num_layers}."
            report.refuse(key, f"{problem} List a kind for each block.")

    _check_norms(model, report)
    _check_other_positions(model, report)
    if model.latent_kv_rank:
        _check_latent_attention(model, report)
    for key in ("sliding_window_layers", "rotary_layers"):
        if getattr(model, key) == ():
            report.refuse(key, f"`{key}` is empty. List true or false for each block, or for a few that repeat.")


def check_experts(model: ModelConfig, report: Report) -> None:
    """Check that the model has experts if and only if it has MoE layers, and that its router can select them."""
    if not model.has_moe_layers:
        if model.moe_num_experts > 1:
            problem = f"`moe_num_experts` is {model.moe_num_experts}, but no block has experts."
            advice = "Lower `moe_first_layer`, or put `moe` or `auto` in `mlp_config`."
            report.refuse("moe_num_experts", f"{problem} {advice}")
    elif model.moe_num_experts == 1:
        report.refuse("mlp_config", "`moe` in `mlp_config` needs experts. Set `moe_num_experts` above 1.")
    else:
        _check_router(model, report)


def check_recurrent_layers(model: ModelConfig, report: Report) -> None:
    """Check that each recurrent layer's sizes are whole and positive."""
    kinds = model.layer_kinds
    if MAMBA in kinds and mamba_sizes(model).inner < 1:
        report.refuse("expansion_factor", "`expansion_factor` gives Mamba no width. Set `mamba_inner_size`.")
    if CHANNEL_MIX in kinds and channel_mix_width(model) < 1:
        report.refuse("ffn_dim", "the channel mix's width rounds down to 0. Set `ffn_dim`.")

    if DELTA_NET in kinds:
        sizes = delta_sizes(model)
        if sizes.value_heads % sizes.key_heads:
            key = "linear_num_value_heads"
            problem = f"`{key}` {sizes.value_heads} is not a multiple of the {sizes.key_heads} key heads."
            report.refuse(key, f"{problem} Change it, or `linear_num_key_heads`.")
        has_head_dim = model.linear_key_head_dim or model.head_dim
        if not has_head_dim and model.hidden_size % model.num_attention_heads:
            problem = "`hidden_size` / `num_attention_heads` gives the gated delta net no whole width."
            report.refuse("num_attention_heads", f"{problem} Set `linear_key_head_dim`.")

    if RWKV in kinds:
        width = rwkv_sizes(model).inner
        key = "head_size" if model.head_size else "num_attention_heads"
        if width % getattr(model, key):
            problem = f"`{key}` {getattr(model, key)} does not divide RWKV's width of {width}."
            report.refuse(key, f"{problem} Change it, or `dim_att`.")

    if any(layer.mixer == ATTENTION and layer.feed_forward == CHANNEL_MIX for layer in model.layers):
        report.refuse("mlp_config", f"`{CHANNEL_MIX}` works only in a block with a recurrent mixer. Use `auto`.")


def check_mup(model: ModelConfig, optimizer_type: str, report: Report) -> None:
    """Check that muP has a base size, and that it has a scaling rule for every part of the model."""
    base = model.base_size
    if base == BaseSize():
        wants_mup = model.use_mup or (model.mup_base and model.use_mup is None)
        if wants_mup:
            problem = "muP needs the size that the settings were tuned at, as in `mup_base: {hidden_size: 256}`."
            report.refuse("mup_base" if model.mup_base else "use_mup", problem)
        return

    has_unsupported_init = any("xavier" in method or "orthogonal" in method for method in model.init_methods)
    # muP's multipliers are folded into weights. For a tied head or a normalised branch output, that is a norm's weight.
    scales_final_norm = base.hidden_size and model.ties_head
    scales_output_norms = base.num_layers and model.norm_placement != "before"
    has_plain_norm_weights = model.norm != "non_parametric_layernorm" and not model.zero_centered_gains
    has_unsupported_norms = (scales_final_norm or scales_output_norms) and not has_plain_norm_weights
    obstacles = {
        "SGD. Use Adam, Muon or Lion": optimizer_type == "sgd",
        "adapters. Remove `mup_base`": model.lora_rank,
        "layers of your own. Remove `mup_base`": model.custom_code,
        "`rwkv` layers. `mamba` and `gated_delta_net` work": any(layer.mixer == RWKV for layer in model.layers),
        "`norm: scalenorm`. Use rmsnorm": model.norm == "scalenorm",
        "`scale_embeddings`. Remove it": model.scale_embeddings,
        "Xavier's or orthogonal initial weights. Use `normal` or `small_init`": has_unsupported_init,
        "this model's norms, which must carry its multipliers. Give them plain gains": has_unsupported_norms,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            report.refuse("mup_base", f"muP does not work with {obstacle}.")


def moe_training_advice(model: ModelConfig) -> list[str]:
    """Return a warning for each setting under which a new router learns badly."""
    if not model.has_moe_layers:
        return []
    advice = []
    # A `topk` router has no load balancing by default, as in GPT-NeoX. An explicit coefficient of 0 is deliberate.
    is_balanced = model.moe_loss_coeff or (model.moe_choice_bias and model.moe_bias_update_rate)
    is_deliberate = "moe_loss_coeff" in model.model_fields_set
    if model.moe_router_type == "topk" and not (is_balanced or is_deliberate):
        advice.append("nothing balances the experts' load. `moe_loss_coeff: 0.01` would.")
    if model.moe_renormalize and model.moe_top_k == 1:
        advice.append(
            "with `moe_renormalize` and one choice, every score is 1, so the text teaches the router nothing. "
            "Raise `moe_top_k`, or set `moe_renormalize: false`."
        )
    return advice


def check_exclusive(section: Section, keys: tuple[str, ...], report: Report) -> None:
    """Refuse a section that sets more than one of `keys`."""
    changed = section.changed_keys(*keys)
    if len(changed) > 1:
        report.problems.append(f"{' and '.join(map(report.cite, changed))} exclude each other. Keep one.")


def _check_context_length(model: ModelConfig, seq_length: int | None, report: Report) -> None:
    max_length = model.max_position_embeddings
    if not seq_length or seq_length <= max_length:
        return
    message = (
        f"`seq_length` {seq_length} exceeds `max_position_embeddings` {max_length}. Lower the one or raise the other."
    )
    if model.pos_emb == "rotary" and not model.rope_scaling:
        factor = math.ceil(seq_length / max_length)
        message += f" To extend a loaded model, set `rope_scaling: {{rope_type: yarn, factor: {factor}}}`."
    report.refuse("seq_length", message)


def _check_rope(model: ModelConfig, report: Report) -> None:
    if model.pos_emb != "rotary":
        if model.rope_scaling:
            report.refuse("rope_scaling", f"`rope_scaling` needs `pos_emb: rotary`, not {model.pos_emb}.")
    elif model.rotary_dim == 0 or model.rotary_dim % 2:
        channels = f"{model.rotary_dim} of a head's {model.qk_head_dim} channels"
        problem = f"`rotary_pct` {model.rotary_pct:g} rotates {channels}."
        report.refuse("rotary_pct", f"{problem} RoPE rotates them in pairs, so make that an even number above 0.")
    elif model.rope_scaling:
        _check_rope_scaling(model.rope_scaling, model.rotary_dim // 2, report)


def _check_rope_scaling(scaling: RopeScaling, num_pairs: int, report: Report) -> None:
    if scaling.factor < 1:
        report.refuse("rope_scaling.factor", f"`rope_scaling.factor` must be at least 1, not {scaling.factor:g}.")
    if scaling.beta_slow > scaling.beta_fast:  # they are equal in Kimi-K2
        report.refuse("rope_scaling", "`rope_scaling.beta_slow` must not be above `rope_scaling.beta_fast`.")
    if scaling.low_freq_factor >= scaling.high_freq_factor:
        report.refuse("rope_scaling", "`rope_scaling.low_freq_factor` must be below `rope_scaling.high_freq_factor`.")

    for key in scaling.changed_keys(*RopeScaling.model_fields):
        if key in ("rope_type", "original_max_position_embeddings") or key in ROPE_KEYS_BY_METHOD[scaling.rope_type]:
            continue
        methods = [method for method, keys in ROPE_KEYS_BY_METHOD.items() if key in keys]
        report.ignore(f"rope_scaling.{key}", f"only for {' and '.join(methods)}")

    if scaling.rope_type != "longrope":
        return
    if scaling.original_max_position_embeddings == 1:
        report.refuse("rope_scaling", "`longrope` needs an `original_max_position_embeddings` above 1.")
    for key in ("short_factor", "long_factor"):
        num_factors = len(getattr(scaling, key) or ())
        if num_factors != num_pairs:
            problem = f"`rope_scaling.{key}` has {num_factors} numbers, and `longrope` needs {num_pairs}:"
            report.refuse("rope_scaling", f"{problem} one for each pair of rotated channels.")


def _check_other_positions(model: ModelConfig, report: Report) -> None:
    if model.pos_emb == "sinusoidal" and model.hidden_size % 2:
        report.refuse("pos_emb", f"`pos_emb: sinusoidal` needs an even `hidden_size`, not {model.hidden_size}.")
    if model.pos_emb == "rpe" and not 1 <= model.rpe_num_buckets // 2 < model.rpe_max_distance <= _MAX_RPE_DISTANCE:
        problem = "`rpe_num_buckets` must be at least 2, and `rpe_max_distance` above half of it"
        report.refuse("rpe_num_buckets", f"{problem} and at most {_MAX_RPE_DISTANCE:,}.")


def _check_mlp(model: ModelConfig, report: Report) -> None:
    check_exclusive(model, WIDTH_KEYS, report)
    if model.mlp_width < 1:
        key = model.changed_keys(*WIDTH_KEYS, "hidden_size")[0]
        report.refuse(key, f"`{key}` {getattr(model, key)} gives the MLP no usable width. Set `ffn_hidden_size`.")
    elif model.ffn_hidden_size and model.ffn_hidden_size % model.mlp_multiple_of:
        report.ignore("mlp_multiple_of", "`ffn_hidden_size` is taken literally")
    elif model.gated and model.intermediate_size and model.mlp_width < 2 * model.hidden_size:
        report.remark(
            f"`intermediate_size` {model.intermediate_size} gives a gated MLP of width {model.mlp_width}, by "
            "GPT-NeoX's rule. For Hugging Face's meaning use `ffn_hidden_size`"
        )


def _check_norms(model: ModelConfig, report: Report) -> None:
    if model.norm_placement != "before" and model.gpt_j_residual:
        problem = f"`norm_placement: {model.norm_placement}` needs the branches one after the other."
        report.refuse("norm_placement", f"{problem} Set `gpt_j_residual: false`.")
    needs_rmsnorm = {
        "zero_centered_gains": model.zero_centered_gains,
        "qk_norm_across_heads": model.qk_norm_across_heads and model.use_qk_layernorm,
    }
    for key, is_used in needs_rmsnorm.items():
        if is_used and model.norm != "rmsnorm":
            report.refuse(key, f"`{key}` needs `norm: rmsnorm`, not {model.norm}.")


def _check_latent_attention(model: ModelConfig, report: Report) -> None:
    for key in model.changed_keys("use_qk_layernorm", "clip_qkv", "attention_output_gate"):
        report.refuse(key, f"`{key}` does not work with latent attention. Remove it or `latent_kv_rank`.")
    if model.kv_heads != model.num_attention_heads:
        problem = "latent attention gives each query head a key and a value."
        report.refuse("num_kv_heads", f"{problem} Remove `num_kv_heads`, or `latent_kv_rank`.")
    if model.pos_emb != "rotary" or model.rotary_dim == model.qk_head_dim:
        problem = "`latent_kv_rank` needs `pos_emb: rotary`, and a `rotary_pct` below 1:"
        report.refuse("latent_kv_rank", f"{problem} only the channels without RoPE come from the latent vector.")
    if model.v_head_dim > model.qk_head_dim:
        problem = f"`latent_value_head_dim` {model.v_head_dim} must not exceed `head_dim` {model.qk_head_dim}."
        report.refuse("latent_value_head_dim", problem)


def _check_router(model: ModelConfig, report: Report) -> None:
    num_experts = model.moe_num_experts
    num_groups = model.moe_num_groups
    top_k = model.moe_top_k
    num_candidates = num_experts // num_groups * model.moe_top_groups
    if top_k > num_experts:
        report.refuse("moe_top_k", f"`moe_top_k` {top_k} is more than `moe_num_experts`. Use at most {num_experts}.")
    elif model.moe_top_groups > num_groups:
        problem = f"`moe_top_groups` {model.moe_top_groups} is more than `moe_num_groups`."
        report.refuse("moe_top_groups", f"{problem} Use at most {num_groups}.")
    elif num_experts % num_groups or (model.limits_groups and num_experts < 2 * num_groups):
        # A group is ranked by its two highest scores, so it needs two experts.
        problem = f"`moe_num_groups` {num_groups} does not divide {num_experts} experts into groups of two or more."
        choices = ", ".join(map(str, divisors(num_experts)[:-1]))
        report.refuse("moe_num_groups", f"{problem} Numbers that work: {choices}.")
    elif top_k > num_candidates:
        problem = f"`moe_top_k` {top_k} is more than the {num_candidates} experts in the best groups."
        report.refuse("moe_top_k", f"{problem} Lower it, or raise `moe_top_groups`.")

    needs_topk = {"moe_choice_bias": model.moe_choice_bias, "moe_num_groups": model.limits_groups}
    for key, is_used in needs_topk.items():
        if is_used and model.moe_router_type == "sinkhorn":
            report.refuse(key, f"`{key}` does not work with Sinkhorn routing. Set `moe_router_type: topk`.")
