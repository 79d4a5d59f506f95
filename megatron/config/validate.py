"""Keys that contradict each other, or that leave each other without effect."""

import math
import re

from megatron.config.errors import Report, show
from megatron.config.limits import SMALLEST_LOG_FACTOR
from megatron.config.loading import WIDTH_KEYS
from megatron.config.schema.base import Section
from megatron.config.schema.data import DataConfig
from megatron.config.schema.inference import GenerationConfig
from megatron.config.schema.layers import ROPE_KEYS_BY_METHOD, RWKV, RopeScaling
from megatron.config.schema.model import BaseSize, ModelConfig
from megatron.config.schema.parallel import LaunchConfig
from megatron.config.schema.training import (
    CheckpointConfig,
    LoggingConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainingConfig,
)
from megatron.config.yaml_text import comma_advice, cuts_a_number


def changed(section: Section, *keys: str) -> list[str]:
    """Those of the keys that are not at their default."""
    return [key for key in keys if getattr(section, key) != type(section).model_fields[key].default]


def _at_most_one(section: Section, keys: tuple[str, ...], report: Report) -> None:
    if len(given := changed(section, *keys)) > 1:
        report.problems.append(f"{' and '.join(map(report.cite, given))} exclude each other. Keep one.")


def check_model(model: ModelConfig, seq_length: int | None, report: Report) -> None:
    heads = model.num_attention_heads
    if model.head_dim is None and model.hidden_size % heads and not model.is_attention_free:
        text = f"`hidden_size` {model.hidden_size} is not a multiple of `num_attention_heads` {heads}."
        report.refuse("num_attention_heads", f"{text} Change one, or set `head_dim`.")
    else:
        _check_positions(model, seq_length, report)
    if heads % model.kv_heads:
        report.refuse("num_kv_heads", f"`num_kv_heads` {model.kv_heads} must divide `num_attention_heads` {heads}.")
    for key in ("hidden_dropout", "attention_dropout"):
        if getattr(model, key) >= 1:
            report.refuse(key, f"`{key}` is a probability and must be below 1, not {getattr(model, key):g}.")
    if model.gpt_j_tied and not model.gpt_j_residual:
        report.ignore("gpt_j_tied", "needs `gpt_j_residual`")
    _check_mlp(model, report)
    for key in ("attention_config", "mlp_config"):
        if model.num_layers % (length := len(getattr(model, key))):
            text = f"`{key}` repeats every {length} blocks, which does not divide `num_layers` {model.num_layers}."
            report.refuse(key, f"{text} List a kind for each block.")


def _check_mlp(model: ModelConfig, report: Report) -> None:
    _at_most_one(model, WIDTH_KEYS, report)
    if model.mlp_width < 1:
        key = changed(model, *WIDTH_KEYS, "hidden_size")[0]
        report.refuse(key, f"`{key}` {getattr(model, key)} gives the MLP no usable width. Set `ffn_hidden_size`.")
    elif model.ffn_hidden_size and model.ffn_hidden_size % model.mlp_multiple_of:
        report.ignore("mlp_multiple_of", "`ffn_hidden_size` is taken literally")
    elif model.gated and model.intermediate_size and model.mlp_width < 2 * model.hidden_size:
        report.remark(
            f"`intermediate_size` {model.intermediate_size} gives a gated MLP of width {model.mlp_width}, by "
            "GPT-NeoX's rule. For Hugging Face's meaning use `ffn_hidden_size`"
        )


def _check_positions(model: ModelConfig, seq_length: int | None, report: Report) -> None:
    if seq_length and seq_length > model.max_position_embeddings:
        text = f"`seq_length` {seq_length} exceeds `max_position_embeddings` {model.max_position_embeddings}."
        can_stretch = model.pos_emb == "rotary" and not model.rope_scaling
        factor = math.ceil(seq_length / model.max_position_embeddings)
        stretch = f" To extend a loaded model, set `rope_scaling: {{rope_type: yarn, factor: {factor}}}`."
        report.refuse("seq_length", f"{text} Lower the one or raise the other.{stretch if can_stretch else ''}")
    if model.pos_emb != "rotary":
        if model.rope_scaling:
            report.refuse("rope_scaling", f"`rope_scaling` needs `pos_emb: rotary`, not {model.pos_emb}.")
        for key in changed(model, "rotary_pct", "rotary_emb_base"):
            report.ignore(key, f"`pos_emb` is {model.pos_emb}")
    elif model.rotary_dim % 2 or not model.rotary_dim:
        text = f"`rotary_pct` {model.rotary_pct:g} turns {model.rotary_dim} of a head's {model.qk_head_dim} channels."
        report.refuse("rotary_pct", f"{text} Channels turn in pairs, so make that an even number above 0.")
    elif model.rope_scaling:
        _check_rope_scaling(model.rope_scaling, model.rotary_dim // 2, report)


def _check_rope_scaling(scaling: RopeScaling, pairs: int, report: Report) -> None:
    if scaling.factor < 1:
        report.refuse("rope_scaling.factor", f"`rope_scaling.factor` must be at least 1, not {scaling.factor:g}.")
    if scaling.beta_slow > scaling.beta_fast:  # they are equal in Kimi-K2
        report.refuse("rope_scaling", "`rope_scaling.beta_slow` must not be above `rope_scaling.beta_fast`.")
    if scaling.low_freq_factor >= scaling.high_freq_factor:
        report.refuse("rope_scaling", "`rope_scaling.low_freq_factor` must be below `rope_scaling.high_freq_factor`.")
    tuning = (key for key in RopeScaling.model_fields if key not in ("rope_type", "original_max_position_embeddings"))
    for key in changed(scaling, *tuning):
        if scaling.rope_type not in (methods := [name for name, keys in ROPE_KEYS_BY_METHOD.items() if key in keys]):
            report.ignore(f"rope_scaling.{key}", f"only for {' and '.join(methods)}")
    if scaling.rope_type != "longrope":
        return
    if scaling.original_max_position_embeddings == 1:
        report.refuse("rope_scaling", "`longrope` needs an `original_max_position_embeddings` above 1.")
    for key in ("short_factor", "long_factor"):
        if (count := len(getattr(scaling, key) or ())) != pairs:
            text = f"`rope_scaling.{key}` has {count} numbers, and `longrope` needs {pairs}:"
            report.refuse("rope_scaling", f"{text} one for each pair of channels that turn.")


def check_data(data: DataConfig, report: Report) -> None:
    for split in ("train", "valid", "test"):
        _check_path_list(data, split, report)
    if data.label_data_path and not data.data_path:
        report.refuse("label_data_path", "`label_data_path` needs `data_path`. Lists take `train_label_data_paths`.")
    if not _is_split(data.split):
        report.refuse("split", f'`split` must be up to three shares, such as "969,30,1", not {show(data.split)}.')
    elif cuts_a_number(data.split):  # but shares are also padded, as in 90,05,05
        report.remark(f"`split`: {comma_advice(data.split)}")
    if data.train_data_paths and changed(data, "split"):
        report.ignore("split", "datasets in lists are used whole, unless `blend_split` divides them")
    if data.blend_split is not None:
        _check_blend_split(data, data.blend_split, report)


def _check_blend_split(data: DataConfig, shares: str, report: Report) -> None:
    key = "blend_split"
    if data.data_path:
        report.refuse(key, f"`{key}` divides `train_data_paths`. For `data_path`, use `split`.")
    elif not _is_split(shares):
        report.refuse(key, f'`{key}` must be up to three shares, such as "98,1,1", not {show(shares)}.')
    else:
        for split, share in zip(("valid", "test"), re.split("[,/]", shares)[1:], strict=False):
            if float(share) and getattr(data, paths := f"{split}_data_paths"):
                report.refuse(key, f"`{key}` and {report.cite(paths)} both give {split} data. Make that share 0.")


def _is_split(text: str) -> bool:
    try:
        shares = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        return False
    return len(shares) <= 3 and min(shares) >= 0 and 0 < sum(shares) < math.inf


def _check_path_list(data: DataConfig, split: str, report: Report) -> None:
    paths_key, weights_key = f"{split}_data_paths", f"{split}_data_weights"
    paths, weights = getattr(data, paths_key) or (), getattr(data, weights_key)
    if paths and data.data_path:
        remedy = "Keep one." if split == "train" else "Give the training data as `train_data_paths`, which is a list."
        report.refuse(paths_key, f"`{paths_key}` and {report.cite('data_path')} exclude each other. {remedy}")
    for key in (weights_key, f"{split}_label_data_paths", names_key := f"{split}_data_names"):
        if (entries := getattr(data, key)) and len(entries) != len(paths):
            report.refuse(key, f"`{key}` has {len(entries)} entries for {len(paths)} `{paths_key}`. Give one each.")
    if (names := getattr(data, names_key)) and len(set(names)) < len(names):
        report.refuse(names_key, f"`{names_key}` has a name twice. Give each dataset its own.")
    if weights and not any(weights):
        report.refuse(weights_key, f"`{weights_key}` are all 0. Give one dataset a weight above 0.")
    if weights and data.weight_by_num_documents:
        report.ignore(weights_key, "`weight_by_num_documents` replaces the weights")


def check_training(
    training: TrainingConfig, checkpoint: CheckpointConfig, logging: LoggingConfig, report: Report
) -> None:
    _at_most_one(training, ("train_iters", "train_epochs", "train_tokens"), report)
    if training.seed >= 2**32:
        report.refuse("seed", f"`seed` must be below 2^32, not {training.seed}.")
    for steps in training.skip_steps:
        if isinstance(steps, tuple) and steps[0] > steps[1]:
            report.refuse("skip_steps", f"`skip_steps` has the range {list(steps)}. Write it as [first, last].")
    firsts = [steps[0] if isinstance(steps, tuple) else steps for steps in training.skip_steps]
    for key, listed in (("skip_steps", firsts), ("extra_save_iters", checkpoint.extra_save_iters or ())):
        if training.train_iters and (late := [step for step in listed if step > training.train_iters]):
            report.remark(f"`{key}` has step {min(late)}, and the run ends at step {training.train_iters}")
    key, factor = "checkpoint_factor", checkpoint.checkpoint_factor
    if factor and checkpoint.checkpoint_scale == "log" and factor < SMALLEST_LOG_FACTOR:
        text = f"`{key}` must be above 1 with `checkpoint_scale: log`, not {factor}."
        report.refuse(key, f"{text} The least is {SMALLEST_LOG_FACTOR}.")
    if factor and checkpoint.checkpoint_scale == "linear" and not float(factor).is_integer():
        report.refuse(key, f"`{key}` must be a whole number of steps, not {factor:g}.")
    if logging.profile and logging.profile_step_start > logging.profile_step_stop:
        report.refuse("profile_step_start", "`profile_step_start` must not come after `profile_step_stop`.")


def check_optimizer(optimizer: OptimizerConfig, schedule: ScheduleConfig, report: Report) -> None:
    _at_most_one(schedule, ("lr_decay_iters", "lr_decay_fraction"), report)
    _at_most_one(schedule, ("warmup", "warmup_iters"), report)
    _at_most_one(schedule, ("cooldown_iters", "use_checkpoint_lr_scheduler"), report)
    _at_most_one(schedule, ("override_lr_scheduler", "use_checkpoint_lr_scheduler"), report)
    kind, params = optimizer.optimizer.type, optimizer.optimizer.params
    if max(params.betas) >= 1:
        report.refuse("optimizer.params.betas", f"`optimizer.params.betas` must be below 1, not {list(params.betas)}.")
    unused = {"sgd": ("betas", "eps"), "muon": (), "lion": ("eps", "momentum")}.get(kind, ("momentum",))
    for key in changed(params, *unused):
        report.ignore(f"optimizer.params.{key}", f"not used by {kind}")
    if schedule.warmup == 1:
        report.remark("`warmup` is a share of the steps, so 1 makes the whole run a warm-up. 1% is 0.01")
    if schedule.min_lr > params.lr:
        report.remark(f"`min_lr` {schedule.min_lr:g} is above the peak rate {params.lr:g}, so the rate ends up there")


def check_generation(generation: GenerationConfig, report: Report) -> None:
    if "\\n" in generation.prompt_end:
        report.remark("`prompt_end` holds a backslash and an n. YAML reads them as a line break only in double quotes")


def check_launch(launch: LaunchConfig, report: Report) -> None:
    _at_most_one(launch, ("include", "exclude"), report)
    if launch.num_nodes < 1 and launch.num_nodes != -1:
        report.refuse("num_nodes", f"`num_nodes` must be at least 1, or -1 for all, not {launch.num_nodes}.")
    if (launch.master_port or 0) > 65535:
        report.refuse("master_port", f"`master_port` must be at most 65535, not {launch.master_port}.")


def with_mup_attention(model: ModelConfig, report: Report) -> ModelConfig:
    """Scores are divided by a head's width, and not by its root, as heads grow beyond the base's."""
    base = model.base_size.head_dim
    if base in (None, model.qk_head_dim) or not model.qk_head_dim:
        return model
    scale = math.sqrt(base or 0) / model.qk_head_dim
    if model.attention_scale is None:
        return model.model_copy(update={"attention_scale": scale})
    if not math.isclose(scale, model.attention_scale):
        report.ignore("mup_base.head_dim", "`attention_scale` is set")
    return model


def check_mup(model: ModelConfig, optimizer: str, report: Report) -> None:
    if model.base_size == BaseSize():
        if model.use_mup or (model.mup_base and model.use_mup is None):
            text = "muP needs the size that the settings were tuned at, as in `mup_base: {hidden_size: 256}`."
            report.refuse("mup_base" if model.mup_base else "use_mup", text)
        return
    base, inits = model.base_size, (model.init_method, model.output_layer_init_method)
    in_norms = (base.hidden_size and model.ties_head) or (base.num_layers and model.norm_placement != "before")
    plain_gains = model.norm != "non_parametric_layernorm" and not model.zero_centered_gains
    obstacles = {
        "SGD. Use Adam, Muon or Lion": optimizer == "sgd",
        "adapters. Remove `mup_base`": model.lora_rank,
        "layers of your own. Remove `mup_base`": model.custom_code,
        "`rwkv` layers. `mamba` and `gated_delta_net` work": any(layer.mixer == RWKV for layer in model.layers),
        "`norm: scalenorm`. Use rmsnorm": model.norm == "scalenorm",
        "`scale_embeddings`. Remove it": model.scale_embeddings,
        "Xavier's or orthogonal initial weights. Use `normal` or `small_init`": any(
            "xavier" in method or "orthogonal" in method for method in inits
        ),
        "this model's norms, which must carry its multipliers. Give them plain gains": in_norms and not plain_gains,
    }
    for obstacle in (obstacle for obstacle, present in obstacles.items() if present):
        report.refuse("mup_base", f"muP does not work with {obstacle}.")
