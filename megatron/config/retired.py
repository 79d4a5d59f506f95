"""Keys that GPT-NeoX once had and published configs still hold. The tables are of the kinds in `fates`."""

import math
from collections.abc import Collection
from typing import Any, Literal

from megatron.config import neox_keys, retired_experts
from megatron.config.errors import Report
from megatron.config.neox_keys import Alias
from megatron.config.schema.base import Count
from megatron.config.schema.data import DataConfig
from megatron.config.schema.model import ModelConfig

RENAMED = {
    "save_interval": Alias("checkpoint_factor"),
    "slurm_comment": Alias("comment"),
    "label_data_paths": Alias("train_label_data_paths"),
    "out_seq_length": Alias("maximum_tokens"),
    "adam_eps": Alias("optimizer.params.eps"),
    "momentum": Alias("optimizer.params.momentum", 0),
    "optimizer.params.max_grad_norm": Alias("gradient_clipping"),
    **retired_experts.RENAMED,
}

SWITCHES: dict[str, tuple[str, Any]] = {
    "greedy": ("top_k", 1),
    "sinusoidal_pos_emb": ("pos_emb", "sinusoidal"),
    "cpu_optimizer": ("zero_optimization.offload_optimizer.device", "cpu"),
}

IGNORED: dict[str, dict[str, Any]] = {
    "GPT-NeoX overwrote it with `gradient_accumulation_steps`": {"gas": None},
    neox_keys.KERNELS: {"distribute_checkpointed_activations": False, "zero_allow_untested_optimizer": False},
    "GPUs are used in their visible order": {"detect_nvlink_pairs": False},
    neox_keys.WORKED_OUT: {"save_iters": None},
    "samples go to `sample_output_file`": {"genfile": None},
}

REFUSED: dict[str, dict[str, Any]] = {
    neox_keys.SPARSE_ATTENTION: {"sparsity": "none"},
    "BERT's order of norm and residual": {"apply_residual_connection_post_layernorm": False},
    "optimizers other than AdamW, SGD and Muon": dict.fromkeys(
        ("onebitadam", "cpu_torch_adam", "sm3", "no_adamw"), False
    ),
}

_OLD_DEFAULTS = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "weight_decay": 0.01}
GATED_FORMS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}


class RetiredConfig(retired_experts.RetiredExpertKeys):
    """Keys of earlier GPT-NeoX versions"""

    mlp_type: Literal["regular", "llama"] | None = None
    """`llama` selects a gated MLP without biases, with `activation` on the gate. Its hidden size is exactly
    `intermediate_size`, or else 8/3 of `hidden_size`, rounded up."""
    llama_mlp_multiple_of: Count = 256
    """The default hidden size of a `llama` MLP is rounded up to a multiple of this."""
    geglu: bool = False
    """The same as `activation: geglu` with an MLP hidden size of four times `hidden_size`."""
    openai_gelu: bool = False
    """The same as `bias_gelu_fusion: true`."""
    reset_attention_mask: bool = False
    """The same as `document_masking` with `document_boundaries: eod`. With learned position embeddings, it also needs
    `reset_position_ids`."""
    reset_position_ids: bool = False
    """Restart learned position embeddings at each document. It also needs `reset_attention_mask`."""


KEYS = {*RENAMED, *SWITCHES, *RetiredConfig.model_fields}
KEYS |= {key for table in (IGNORED, REFUSED) for keys in table.values() for key in keys}


def resolve_retired_model_keys(
    model: ModelConfig, old: RetiredConfig, given: Collection[str], report: Report
) -> ModelConfig:
    """`given` holds the keys as the user wrote them, since a retired one also tells the file's age."""
    retired_experts.check_retired_experts(model, model.gated or old.geglu or old.mlp_type == "llama", old, report)
    model = retired_experts.with_dated_interval(model, given, report)
    if "save_interval" in given and (unsaid := [key for key in _OLD_DEFAULTS if key not in given]):
        then = ", ".join(f"`{key}: {_OLD_DEFAULTS[key]}`" for key in unsaid)
        report.remark(f"`save_interval` is from a GPT-NeoX whose defaults were {then}. Set those to train as it did")
    if old.openai_gelu:
        model = model.model_copy(update={"bias_gelu_fusion": True})
    if old.mlp_type == "llama":
        return _with_llama_mlp(model, old, report)
    if old.llama_mlp_multiple_of != RetiredConfig().llama_mlp_multiple_of:
        report.ignore("llama_mlp_multiple_of", "needs `mlp_type: llama`")
    if old.geglu:
        if model.activation not in ("gelu", "geglu") or model.bias_gelu_fusion:
            report.refuse("geglu", "`geglu` needs the exact GELU, so neither another `activation` nor its tanh form.")
        width = model.ffn_hidden_size or 4 * model.hidden_size
        return model.model_copy(update={"activation": "geglu", "ffn_hidden_size": width})
    if model.activation == "geglu" and not model.ffn_hidden_size and (dated := sorted(KEYS.intersection(given))):
        text = f"`{dated[0]}` is from a GPT-NeoX that gave `activation: geglu` other widths than today's."
        report.refuse(dated[0], f"{text} Set `ffn_hidden_size` to the width that you mean.")
    return model


def _with_llama_mlp(model: ModelConfig, old: RetiredConfig, report: Report) -> ModelConfig:
    activation = GATED_FORMS.get(model.activation, model.activation)
    multiple = old.llama_mlp_multiple_of
    usual_width = math.ceil(8 * model.hidden_size // 3 / multiple) * multiple
    gated = model.model_copy(
        update={
            "activation": activation,
            "use_bias_in_mlp": False,
            "ffn_hidden_size": model.ffn_hidden_size or model.intermediate_size or usual_width,
            "intermediate_size": None,
        }
    )
    if not gated.gated or (model.activation == "gelu" and model.bias_gelu_fusion):
        text = "`mlp_type: llama` needs `activation` silu, swish, relu, or gelu without `bias_gelu_fusion`."
        report.refuse("mlp_type", f"{text} Deepy gates no other.")
    return gated


def resolve_retired_data_keys(data: DataConfig, model: ModelConfig, old: RetiredConfig, report: Report) -> DataConfig:
    """Only added positions read the position ids. The other kinds depend on distances, which a restart keeps."""
    if model.pos_emb in ("learned", "sinusoidal") and old.reset_attention_mask != old.reset_position_ids:
        key = "reset_attention_mask" if old.reset_attention_mask else "reset_position_ids"
        other = "reset_position_ids" if old.reset_attention_mask else "reset_attention_mask"
        text = f"`{key}` alone cannot be honoured: Deepy masks attention and restarts positions only together."
        report.refuse(key, f"{text} Add `{other}: true` for both, which is another model.")
    elif old.reset_attention_mask:
        if "document_masking" in data.model_fields_set and not data.document_masking:
            report.refuse(
                "document_masking", "`document_masking` is off and `reset_attention_mask` on. Make them agree."
            )
        report.written_as["document_masking"] = "reset_attention_mask"
        boundaries = data.document_boundaries if "document_boundaries" in data.model_fields_set else "eod"
        return data.model_copy(update={"document_masking": True, "document_boundaries": boundaries})
    elif old.reset_position_ids:
        report.ignore("reset_position_ids", f"`pos_emb` is {model.pos_emb}")
    return data
