"""Translates between Hugging Face's config.json and `ModelConfig`, using the tables in `families`.

Reading is strict: a value that Deepy cannot compute is refused. Writing is not. It produces the nearest config that a
family can express, and portability.py reads that back to find out whether anything was lost.
"""

import re
from typing import Any, NamedTuple

from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.huggingface.families.base import ConfigJson, Family, UnsupportedError
from megatron.checkpoint.origin import Origin
from megatron.config.architecture import expert_width
from megatron.config.errors import Report
from megatron.config.parsing import parse_section
from megatron.config.schema.model import ModelConfig
from megatron.config.validate import check_model
from megatron.messages import UserError


class _Activation(NamedTuple):
    name: str
    """The value of Deepy's `activation`."""
    tanh_gelu: bool = False
    """Whether a plain GELU uses the tanh approximation, which Deepy selects with `bias_gelu_fusion`."""


_TANH_GELU_NAMES = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
# By their names in `transformers`. Where several names mean the same, the first is written.
_PLAIN_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), _Activation("gelu")),
    **dict.fromkeys(_TANH_GELU_NAMES, _Activation("gelu", tanh_gelu=True)),
    **dict.fromkeys(("silu", "swish"), _Activation("silu")),
    "relu": _Activation("relu"),
    "mish": _Activation("mish"),
}
_GATED_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), _Activation("swiglu")),
    **dict.fromkeys(("gelu", "gelu_python"), _Activation("geglu")),
    **dict.fromkeys(("gelu_pytorch_tanh", *_TANH_GELU_NAMES), _Activation("geglu_tanh")),
    "relu": _Activation("reglu"),
    "sigmoid": _Activation("glu"),
    "linear": _Activation("bilinear"),
}

_CLASSIFIER_SUFFIX = "ForSequenceClassification"
_REQUIRED_IN_ALL_FAMILIES = {"is_causal": True, "per_layer_config": {}, "pruned_heads": {}}
# Kimi-K2 is DeepSeek-V3 under a name that transformers does not know.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}
# Multimodal model types, and the family of the language model in their `text_config`.
_TEXT_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "kimi_k25": "deepseek_v3",
}
# Keys of a multimodal model's outer config that also apply to its language model.
_OUTER_KEYS = ("quantization_config", "auto_map", "bos_token_id", "eos_token_id", "pad_token_id")
# Groups of keys that restate or qualify each other, so that a change to one makes them all stale.
_RELATED_KEYS = (
    {
        "rope_parameters",
        "rope_scaling",
        "rope_theta",
        "rope_local_base_freq",
        "rotary_emb_base",
        "partial_rotary_factor",
        "rotary_pct",
        "original_max_position_embeddings",
        "max_position_embeddings",
    },
    {"sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern", "layer_types"},
    {"n_positions", "n_ctx", "max_position_embeddings"},
)
_REGULARIZER_KEY = re.compile("drop|aux_loss")


def read_config(content: ConfigJson, source: str) -> tuple[Family, ModelConfig]:
    """Return the family and the validated model that a config.json describes. `source` names it in errors."""
    try:
        family = _find_family(content)
        aliased = {key: content[alias] for alias, key in family.key_aliases.items() if alias in content}
        content = {**content, **aliased}
        config = _build_model_config(_read_plain_keys(family, content), family, source)
        for rule in family.rules:
            config = _build_model_config(config.model_dump() | rule.read(content, config), family, source)
    except UnsupportedError as error:
        raise UserError(f"{source}: {error}") from None
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise UserError(f"{source}: the settings of its positions or layers are malformed ({error}).") from None
    report = _new_report(family, source)
    check_model(config, None, report)
    report.raise_problems()
    return family, config


def write_config(family: Family, config: ModelConfig) -> dict[str, Any]:
    """Return the family's config.json that is nearest to `config`, in keys that `transformers` 4 and 5 both read."""
    # In transformers, a window's width always includes the query's own position.
    window = {"sliding_window_width": config.window_width, "sliding_window_excludes_self": False}
    config = config.model_copy(update=window)
    values = config.model_dump()
    # Write the derived sizes, since transformers derives them differently or not at all.
    values["num_kv_heads"] = config.kv_heads
    values["head_dim"] = config.qk_head_dim
    values["latent_value_head_dim"] = config.v_head_dim
    values["ffn_hidden_size"] = config.mlp_width
    values["moe_ffn_hidden_size"] = expert_width(config)
    values["use_bias_in_attn_linear"] |= config.attention_output_bias

    content: dict[str, Any] = {"architectures": [family.architecture], "model_type": family.model_type}
    for name, key in family.keys.items():
        content[key.name] = values[name]
    content[family.tied_head.name] = not config.no_weight_tying
    content |= family.always_written
    if family.activation:
        content[family.activation.name] = _activation_name(family, config) or family.activation.default
    for rule in family.rules:
        content |= rule.write(config)
    if config.reward_head:
        content |= classifier_keys(family)
        content["pad_token_id"] = config.reward_pad_token_id
    return content


def revise_config(content: ConfigJson, family: Family, config: ModelConfig, source: str) -> dict[str, Any]:
    """Return the config.json `content` of a run's origin, updated to describe `config`.

    Keys that the run did not change keep the origin's names and values, including keys that Deepy does not know.
    """
    original_family, original_config = read_config(content, source)
    before = write_config(original_family, original_config)
    after = write_config(family, config)

    changed = set()
    for key in before.keys() | after.keys():
        # Dropout and the load-balancing loss are off by default in a run, which does not count as a change.
        is_off_by_default = not after.get(key) and _REGULARIZER_KEY.search(key)
        if original_family is not family or (before.get(key) != after.get(key) and not is_off_by_default):
            changed.add(key)
    stale = set(changed)
    for group in _RELATED_KEYS:
        if changed & group:
            stale |= group

    unchanged = {key: value for key, value in content.items() if key not in stale}
    return {**after, **unchanged, **family.always_written}


def read_origin_config(origin: Origin) -> ModelConfig:
    """Return the architecture of the model that a run started from."""
    return read_config(origin.config, origin.name)[1]


def origin_family(origin: Origin | None) -> Family | None:
    return FAMILIES[origin.config["model_type"]] if origin else None


def extract_text_config(content: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the language model alone, without any vision tower, and with its family's `model_type`."""
    model_type = str(content.get("model_type"))
    if model_type in _MODEL_TYPE_ALIASES:
        return content | {"model_type": _MODEL_TYPE_ALIASES[model_type]}
    text_type = _TEXT_MODEL_TYPES.get(model_type)
    text_config = content.get("text_config")
    if text_type is None or not isinstance(text_config, dict):
        return content

    outer = {key: content[key] for key in _OUTER_KEYS if content.get(key) is not None}
    if "auto_map" in text_config:  # the outer one names the code of the multimodal model
        outer["auto_map"] = text_config["auto_map"]
    tied_head = FAMILIES[text_type].tied_head
    return text_config | outer | {"model_type": text_type, tied_head.name: tied_head.value_in(content)}


def classifier_keys(family: Family) -> dict[str, Any]:
    """Return the keys that make a config.json describe a reward model: a sequence classifier with one label."""
    name = family.architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel") + _CLASSIFIER_SUFFIX
    return {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def fp8_block_shape(content: ConfigJson) -> tuple[int, int] | None:
    """Return the block size of block-scaled FP8 weights, as DeepSeek-V3 and Kimi-K2 have. Otherwise return None."""
    match content.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return None


def _find_family(content: ConfigJson) -> Family:
    """Return the config's family, and refuse quantisation, remote code and values that the family rules out."""
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedError("model_type", model_type, f"It reads {', '.join([*FAMILIES, *_MODEL_TYPE_ALIASES])}.")
    family = FAMILIES[model_type]
    if content.get("quantization_config") and not fp8_block_shape(content):
        raise UnsupportedError("quantization_config", content["quantization_config"], "Use the unquantised model.")

    auto_map = content.get("auto_map")
    remote_class = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None
    is_in_transformers = family.had_remote_code and str(remote_class).endswith(f".{family.architecture}")
    if remote_class and not is_in_transformers:
        raise UnsupportedError("auto_map", auto_map, "The model brings code of its own.")

    for key, value in {**_REQUIRED_IN_ALL_FAMILIES, **family.required}.items():
        if content.get(key) not in (None, value):
            raise UnsupportedError(key, content[key])
    return family


def _read_plain_keys(family: Family, content: ConfigJson) -> dict[str, Any]:
    """Return Deepy's keys for everything that needs no `Rule`."""
    values = dict(family.fixed)
    for name, key in family.keys.items():
        values[name] = key.value_in(content)
    values["attention_dropout"] = values.get("attention_dropout") or 0.0

    if family.activation:
        activations = _activations(family)
        hf_name = family.activation.value_in(content)
        if not isinstance(hf_name, str) or hf_name not in activations:
            raise UnsupportedError(family.activation.name, hf_name, f"This family takes {', '.join(activations)}.")
        values["activation"] = activations[hf_name].name
        values["bias_gelu_fusion"] = activations[hf_name].tanh_gelu

    is_tied = family.tied_head.value_in(content)
    if not isinstance(is_tied, bool):
        raise UnsupportedError(family.tied_head.name, is_tied, "It must be true or false.")
    values["no_weight_tying"] = not is_tied

    is_classifier = any(str(name).endswith(_CLASSIFIER_SUFFIX) for name in content.get("architectures") or ())
    values["reward_head"] = is_classifier
    if is_classifier:
        labels = content.get("id2label") or range(content.get("num_labels", 2))
        if len(labels) != 1:
            raise UnsupportedError(
                "id2label", content.get("id2label"), "Of classifiers, it reads those with one label."
            )
        pad_token_id = content.get("pad_token_id")
        if type(pad_token_id) is int and pad_token_id >= 0:  # some configs have -1, which matches no token
            values["reward_pad_token_id"] = pad_token_id
    return values


def _activations(family: Family) -> dict[str, _Activation]:
    return _GATED_ACTIVATIONS if family.gated else _PLAIN_ACTIVATIONS


def _activation_name(family: Family, config: ModelConfig) -> str | None:
    """Return the family's name for the model's activation, or None if it has none."""
    name = "silu" if config.activation == "swish" else config.activation
    wanted = _Activation(name, tanh_gelu=name == "gelu" and config.bias_gelu_fusion)
    for hf_name, activation in _activations(family).items():
        if activation == wanted:
            return hf_name
    return None


def _build_model_config(values: dict[str, Any], family: Family, source: str) -> ModelConfig:
    report = _new_report(family, source)
    config = parse_section(ModelConfig, values, report)
    if config is not None and config.padded_vocab_size is None:
        report.refuse("padded_vocab_size", "the vocabulary's size is missing.")
    report.raise_problems()
    assert config is not None
    return config


def _new_report(family: Family, source: str) -> Report:
    """Return a report that attributes each of Deepy's keys to its key in config.json."""
    locations = dict.fromkeys(ModelConfig.model_fields, source)
    for name, key in family.keys.items():
        locations[name] = f"{source} (`{key.name}`)"
    return Report(locations)
