"""Check that a config's keys agree with each other. pydantic has already checked each key by itself.

No check raises. Each adds its findings to a `Report`, so that the user sees all problems at once. `validate_config`
runs them all, including those of the objective and of the parallel layout, which have their own modules.
"""

import math
import re
from collections.abc import Sequence

from megatron.config.architecture import channel_mix_width, delta_sizes, mamba_sizes, rwkv_sizes
from megatron.config.errors import Report, show
from megatron.config.layout import check_layout, divisors
from megatron.config.objective_checks import check_objective
from megatron.config.schema.base import Section
from megatron.config.schema.data import SPLITS, DataConfig
from megatron.config.schema.inference import GenerationConfig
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
from megatron.config.schema.parallel import LaunchConfig
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import LENGTH_KEYS, OptimizerParams, ScheduleConfig
from megatron.config.yaml_text import comma_advice, cuts_a_number
from megatron.paths import is_url

# With `checkpoint_scale: log`, each step multiplies up from 1 to find out whether it saves. A lower factor is too slow.
_MIN_LOG_FACTOR = 1.001
_PROPORTION_SEPARATOR = re.compile("[,/]")
_MAX_RPE_DISTANCE = 2**20


def validate_config(config: RunConfig, report: Report) -> None:
    """Add to `report` every conflict between the config's keys."""
    check_model(config.model, config.data.seq_length, report)
    _check_data(config.data, report)
    _check_training(config, report)
    _check_checkpoints(config, report)
    _check_logging(config, report)
    _check_optimizer(config.optimizer.optimizer.params, config.schedule, report)
    _check_generation(config.generation, report)
    _check_launch(config.launch, report)
    if config.data.curriculum_learning.enabled:
        _check_curriculum(config, report)
    _check_evaluation(config, report)
    _check_mup(config.model, config.optimizer.optimizer.type, report)
    check_objective(config, report)
    _check_experts(config.model, report)
    _check_recurrent_layers(config.model, report)
    check_layout(config, report)


def check_model(model: ModelConfig, seq_length: int | None, report: Report) -> None:
    """Check the keys of the transformer itself: its heads, positions, MLP and norms.

    These rules hold for any model, whether it comes from a config or from a Hugging Face `config.json`.
    """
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


def _check_exclusive(section: Section, keys: tuple[str, ...], report: Report) -> None:
    """Refuse a section that sets more than one of `keys`."""
    changed = section.changed_keys(*keys)
    if len(changed) > 1:
        report.problems.append(f"{' and '.join(map(report.cite, changed))} exclude each other. Keep one.")


# The model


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
    _check_exclusive(model, WIDTH_KEYS, report)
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


def _check_experts(model: ModelConfig, report: Report) -> None:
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


def _check_recurrent_layers(model: ModelConfig, report: Report) -> None:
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


def _check_mup(model: ModelConfig, optimizer_type: str, report: Report) -> None:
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


# The data


def _check_data(data: DataConfig, report: Report) -> None:
    for split in SPLITS:
        _check_dataset_lists(data, split, report)
    if data.label_data_path and not data.data_path:
        report.refuse("label_data_path", "`label_data_path` needs `data_path`. Lists take `train_label_data_paths`.")
    if not _is_valid_split(data.split):
        report.refuse("split", f'`split` must be up to three shares, such as "969,30,1", not {show(data.split)}.')
    elif cuts_a_number(data.split):
        # This is only a notice, because people also pad proportions with zeros, as in 90,05,05.
        report.remark(f"`split`: {comma_advice(data.split)}")
    if data.blend_split is not None:
        _check_blend_split(data, data.blend_split, report)


def _check_dataset_lists(data: DataConfig, split: str, report: Report) -> None:
    """Check one split's list of datasets against its lists of weights, labels and names."""
    paths_key = f"{split}_data_paths"
    weights_key = f"{split}_data_weights"
    names_key = f"{split}_data_names"
    paths = getattr(data, paths_key) or ()
    if paths and data.data_path:
        advice = "Keep one." if split == "train" else "Give the training data as `train_data_paths`, which is a list."
        report.refuse(paths_key, f"`{paths_key}` and {report.cite('data_path')} exclude each other. {advice}")

    for key in (weights_key, f"{split}_label_data_paths", names_key):
        entries = getattr(data, key)
        if entries and len(entries) != len(paths):
            report.refuse(key, f"`{key}` has {len(entries)} entries for {len(paths)} `{paths_key}`. Give one each.")
    names = getattr(data, names_key)
    if names and len(set(names)) < len(names):
        report.refuse(names_key, f"`{names_key}` has a name twice. Give each dataset its own.")
    weights = getattr(data, weights_key)
    if weights and not any(weights):
        report.refuse(weights_key, f"`{weights_key}` are all 0. Give one dataset a weight above 0.")


def _check_blend_split(data: DataConfig, proportions: str, report: Report) -> None:
    key = "blend_split"
    if data.data_path:
        report.refuse(key, f"`{key}` divides `train_data_paths`. For `data_path`, use `split`.")
        return
    if not _is_valid_split(proportions):
        report.refuse(key, f'`{key}` must be up to three shares, such as "98,1,1", not {show(proportions)}.')
        return
    held_out = _PROPORTION_SEPARATOR.split(proportions)[1:]
    for split, proportion in zip(("valid", "test"), held_out, strict=False):
        paths_key = f"{split}_data_paths"
        if float(proportion) and getattr(data, paths_key):
            report.refuse(key, f"`{key}` and {report.cite(paths_key)} both give {split} data. Make that share 0.")


def _is_valid_split(text: str) -> bool:
    try:
        proportions = [float(part) for part in _PROPORTION_SEPARATOR.split(text)]
    except ValueError:
        return False
    return len(proportions) <= 3 and min(proportions) >= 0 and 0 < sum(proportions) < math.inf


def _check_curriculum(config: RunConfig, report: Report) -> None:
    key = "curriculum_learning"
    curriculum = config.data.curriculum_learning
    schedule = curriculum.schedule_config
    length_limits = (curriculum.max_difficulty, config.data.seq_length)
    if curriculum.schedule_type == "fixed_discrete":
        is_sorted = list(schedule.max_step) == sorted(schedule.max_step)
        if len(schedule.difficulty) != len(schedule.max_step) + 1 or not is_sorted:
            report.refuse(key, f"`{key}` needs one more `difficulty` than `max_step`, and the steps in rising order.")
    elif schedule.total_curriculum_step is None:
        report.refuse(key, f"`{key}` needs `schedule_config.total_curriculum_step`.")
    elif any(limit and curriculum.min_difficulty > limit for limit in length_limits):
        report.refuse(key, f"`{key}.min_difficulty` must be at most `max_difficulty` and `seq_length`.")
    if config.optimizer.objective.reads_whole_examples:
        report.refuse(key, f"`{key}` would cut off the responses that `train_impl` compares. Remove it.")


# The run


def _check_training(config: RunConfig, report: Report) -> None:
    training = config.training
    _check_exclusive(training, LENGTH_KEYS, report)
    if training.seed >= 2**32:
        report.refuse("seed", f"`seed` must be below 2^32, not {training.seed}.")

    first_skipped_steps = []
    for steps in training.skip_steps:
        if isinstance(steps, int):
            first_skipped_steps.append(steps)
            continue
        first, last = steps
        first_skipped_steps.append(first)
        if first > last:
            report.refuse("skip_steps", f"`skip_steps` has the range {list(steps)}. Write it as [first, last].")
    _report_steps_after_end("skip_steps", first_skipped_steps, training.train_iters, report)


def _check_checkpoints(config: RunConfig, report: Report) -> None:
    checkpoint = config.checkpoint
    _report_steps_after_end("extra_save_iters", checkpoint.extra_save_iters or (), config.training.train_iters, report)

    key = "checkpoint_factor"
    factor = checkpoint.checkpoint_factor
    if factor and checkpoint.checkpoint_scale == "log" and factor < _MIN_LOG_FACTOR:
        problem = f"`{key}` must be above 1 with `checkpoint_scale: log`, not {factor}."
        report.refuse(key, f"{problem} The least is {_MIN_LOG_FACTOR}.")
    if factor and checkpoint.checkpoint_scale == "linear" and not float(factor).is_integer():
        report.refuse(key, f"`{key}` must be a whole number of steps, not {factor:g}.")

    if checkpoint.s3_path and not is_url(checkpoint.s3_path):
        report.refuse("s3_path", "`s3_path` must be a URL, such as s3://bucket/folder.")
    elif checkpoint.s3_path and is_url(checkpoint.save):
        report.refuse("s3_path", "`s3_path` copies a local `save`, and this one is in a bucket. Remove `s3_path`.")


def _report_steps_after_end(key: str, steps: Sequence[int], train_iters: int | None, report: Report) -> None:
    if not train_iters:
        return
    late_steps = [step for step in steps if step > train_iters]
    if late_steps:
        report.remark(f"`{key}` has step {min(late_steps)}, and the run ends at step {train_iters}")


def _check_logging(config: RunConfig, report: Report) -> None:
    logging = config.logging
    if logging.profile and logging.profile_step_start > logging.profile_step_stop:
        report.refuse("profile_step_start", "`profile_step_start` must not come after `profile_step_stop`.")


def _check_optimizer(params: OptimizerParams, schedule: ScheduleConfig, report: Report) -> None:
    _check_exclusive(schedule, ("lr_decay_iters", "lr_decay_fraction"), report)
    _check_exclusive(schedule, ("warmup", "warmup_iters"), report)
    _check_exclusive(schedule, ("cooldown_iters", "use_checkpoint_lr_scheduler"), report)
    _check_exclusive(schedule, ("override_lr_scheduler", "use_checkpoint_lr_scheduler"), report)
    if max(params.betas) >= 1:
        report.refuse("optimizer.params.betas", f"`optimizer.params.betas` must be below 1, not {list(params.betas)}.")
    if schedule.warmup == 1:
        report.remark("`warmup` is a share of the steps, so 1 makes the whole run a warm-up. 1% is 0.01")
    if schedule.min_lr > params.lr:
        report.remark(f"`min_lr` {schedule.min_lr:g} is above the peak rate {params.lr:g}, so the rate ends up there")


def _check_evaluation(config: RunConfig, report: Report) -> None:
    """Check evaluation during training, and that the metric of `keep_best_checkpoint` will be measured."""
    key = "eval_tasks_interval"
    interval = config.evaluation.eval_tasks_interval
    if interval and not config.evaluation.task_names:
        report.refuse(key, f"`{key}` needs `eval_tasks`.")
    if interval and config.model.reward_head:
        report.refuse(key, f"a reward model writes no text, so it has no scores. Remove `{key}`.")

    key = "keep_best_checkpoint"
    metric = config.checkpoint.keep_best_checkpoint
    if not metric:
        return
    never_measured = f"`{key}` names {metric}, which is never measured."
    if not metric.startswith(("valid/", "eval/")):
        report.refuse(key, f"`{key}` must name a metric that begins with valid/ or eval/, such as valid/loss.")
    elif metric.startswith("eval/") and not interval:
        report.refuse(key, f"{never_measured} Set `eval_tasks` and `eval_tasks_interval`.")
    elif metric.startswith("valid/") and not config.training.eval_iters:
        report.refuse(key, f"{never_measured} Set `eval_iters` above 0.")


def _check_generation(generation: GenerationConfig, report: Report) -> None:
    if "\\n" in generation.prompt_end:
        report.remark("`prompt_end` holds a backslash and an n. YAML reads them as a line break only in double quotes")


def _check_launch(launch: LaunchConfig, report: Report) -> None:
    _check_exclusive(launch, ("include", "exclude"), report)
    if launch.num_nodes < 1 and launch.num_nodes != -1:
        report.refuse("num_nodes", f"`num_nodes` must be at least 1, or -1 for all, not {launch.num_nodes}.")
    if launch.master_port and launch.master_port > 65535:
        report.refuse("master_port", f"`master_port` must be at most 65535, not {launch.master_port}.")
