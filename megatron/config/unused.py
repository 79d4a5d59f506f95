"""Names the keys that are set and will do nothing: because of another key, or because of the command."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from megatron.config import neox_keys, retired
from megatron.config.curriculum import Curriculum
from megatron.config.custom import is_import_string
from megatron.config.errors import Report
from megatron.config.keys import DOTTED_KEYS, KEYS, SECTIONS, RunConfig, own_name
from megatron.config.tuning import TRAINING_ALL
from megatron.paths import is_url


def _keys_of(sections: str) -> set[str]:
    return {key for name in sections.split() for key in SECTIONS[name].model_fields}


_INITIAL_WEIGHTS = {"init_method", "output_layer_init_method", "init_method_std", "mup_base", "use_mup"}
_METHODS_WITH_STD = {"normal", "scaled_normal", "single_residual_scaled_normal"}
_FINDING_A_MODEL = {*_keys_of("model tokenizer"), "save", "load", "iteration", "trust_code", "seq_length", "seed"}
_RUNNING_A_MODEL = (_FINDING_A_MODEL - _INITIAL_WEIGHTS - {"hidden_dropout", "attention_dropout", *TRAINING_ALL}) | {
    *("precision", "fp16", "fp16_on_cpu", "tf32", "attention_backend", "fast_products"),
    *("fused_kernels", "compile", "fp8"),  # named when the model is loaded
    "train_micro_batch_size_per_gpu",
}
_PROMPT_FILES = {"text_gen_type", "num_samples", "prompt_end", "sample_input_file", "sample_output_file"}
_READ_BY = {
    "train": KEYS.keys() - _keys_of("generation evaluation"),
    "train and score": KEYS.keys() - _keys_of("generation") - {"eval_results_prefix"},
    "generate": _RUNNING_A_MODEL | _keys_of("generation"),
    "chat": _RUNNING_A_MODEL | (_keys_of("generation") - _PROMPT_FILES),
    "precompute": _RUNNING_A_MODEL | _keys_of("data") | {"text_gen_type", "train_impl"},
    "eval": _RUNNING_A_MODEL | (_keys_of("evaluation") - {"eval_tasks_interval"}),
    "doctor": _FINDING_A_MODEL
    | _keys_of("optimizer compute parallel launch")
    | {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"}
    | {"document_masking", "peak_theoretical_tflops"},
}


def ignored_by(command: str, values: Mapping[str, Any]) -> list[str]:
    """At most one notice. Any other command that reads a config describes what training would do with it."""
    command = command if command in _READ_BY else "train"
    read = _READ_BY["precompute" if command == "generate" and values.get("text_gen_type") == "precompute" else command]
    read = _READ_BY["train and score"] if command == "train" and values.get("eval_tasks_interval") else read
    switches, ignored = neox_keys.SWITCHES | retired.SWITCHES, []
    for key, value in values.items():
        target = switches[key][0] if key in switches and value else own_name(key)
        if target in DOTTED_KEYS and target.partition(".")[0] not in read and _is_set(target, value):
            ignored.append(key)
    return [f"ignored (not used by `deepy {command}`): {', '.join(ignored)}"] if ignored else []


def name_idle_keys(config: RunConfig, given: Mapping[str, Any], report: Report) -> None:
    flat = config.to_flat()
    for idle, keys, reason in _conditions(config):
        for key in keys.split() if idle else ():
            block, _, name = key.partition(".")
            if block in given and _is_set(key, flat[block][name] if name else flat[block]):
                report.ignore(key, reason)


def _is_set(key: str, value: Any) -> bool:
    return value is not None and value != to_jsonable_python(DOTTED_KEYS[key].default, fallback=str)


def _conditions(config: RunConfig) -> Iterator[tuple[object, str, str]]:
    """Whether keys are idle, the keys, and why."""
    model, data, checkpoint, logging = config.model, config.data, config.checkpoint, config.logging
    norm, kind = f"`norm` is {model.norm}", config.tokenizer.tokenizer_type
    yield "layernorm" not in model.norm, "layernorm_epsilon", norm
    yield model.norm != "rmsnorm", "rms_norm_epsilon", norm
    yield model.norm != "scalenorm", "scalenorm_epsilon", norm
    yield model.activation != "gelu", "bias_gelu_fusion", f"`activation` is {model.activation}"
    for options, kinds in (("mixer_options", "attention_config"), ("mlp_options", "mlp_config")):
        yield not any(map(is_import_string, getattr(model, kinds))), options, f"`{kinds}` names no class"
    yield not is_import_string(config.optimizer.train_impl), "objective_options", "`train_impl` names no class"
    objective = config.optimizer.train_impl
    yield not data.precompute_model_name, "precompute_model_id", "`precompute_model_name` is not set"
    yield objective != "dpo", "dpo_beta dpo_reference_free precompute_model_name", "only for `train_impl: dpo`"
    kto = "kto_beta kto_desirable_weight kto_undesirable_weight kto_own_baseline"
    yield objective != "kto", kto, "only for `train_impl: kto`"
    yield objective not in ("dpo", "kto", "rm"), "disable_dropout", "only for training on preferences"
    yield not model.lora_rank, "lora_alpha lora_targets lora_dropout", "`lora_rank` is not set"
    yield not model.trains_in_part, "unfreeze trainable_token_ids", "nothing is frozen"
    methods = {model.init_method, model.output_layer_init_method}
    yield not methods & _METHODS_WITH_STD, "init_method_std", f"not used by {' or '.join(sorted(methods))}"
    yield kind != "GPT2BPETokenizer", "merge_file", f"not used by {kind}"
    yield kind == "CharLevelTokenizer", "vocab_file", f"not used by {kind}"

    yield data.data_path, "weight_by_num_documents", "`data_path` is one dataset"
    yield not data.weight_by_num_documents, "weighted_sampler_alpha", "`weight_by_num_documents` is off"
    yield not data.blend_split, "train_data_names", "`blend_split` is not set"
    yield data.pack_impl == "packed", "allow_chopped", "`pack_impl` is packed"
    yield not data.document_masking, "document_boundaries", "`document_masking` is off"
    curriculum = data.curriculum_learning
    yield not curriculum.enabled and curriculum != Curriculum(), "curriculum_learning", "its `enabled` is off"
    yield config.schedule.lr_decay_style != "wsd", "wsd_decay_fraction", "only for `lr_decay_style: wsd`"
    yield not config.training.eval_iters, "eval_at_start eval_position_buckets", "`eval_iters` is 0"
    yield not checkpoint.checkpoint_factor, "checkpoint_scale", "`checkpoint_factor` is not set"
    yield not (checkpoint.s3_path or is_url(checkpoint.save)), "s3_chunk_size", "nothing is saved to a bucket"
    yield not checkpoint.load, "finetune", "`load` is not set"
    tracker = "wandb_project wandb_team wandb_group wandb_run_name wandb_host"
    yield not logging.use_wandb, tracker, "`use_wandb` is off"
    comet = "comet_workspace comet_project comet_experiment_name comet_tags comet_others"
    yield not logging.use_comet, comet, "`use_comet` is off"
    yield not logging.profile, "profile_step_start profile_step_stop", "`profile` is off"

    scaling = " ".join(key for key in DOTTED_KEYS if key.startswith("fp16."))
    yield config.compute.precision != "fp16", scaling, "only fp16 needs loss scaling"
    yield not config.compute.fused_loss, "loss_chunk_tokens", "`fused_loss` is off"
    third = " ".join(key for key in DOTTED_KEYS if key.startswith("zero_optimization.stage3_"))
    yield config.parallel.zero_optimization.stage < 3, third, "only for ZeRO stage 3"

    generation = config.generation
    prompts = generation.text_gen_type or ("input-file" if generation.sample_input_file else "unconditional")
    yield prompts != "input-file", "sample_input_file", f"`text_gen_type` is {prompts}"
    yield not generation.apply_chat_template, "system_prompt", "`apply_chat_template` is off"
    yield prompts != "unconditional", "num_samples", f"`text_gen_type` is {prompts}"
