"""Translates between config.json and ModelConfig."""

import re
from typing import Any

from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.huggingface.families.base import Content, Family, Unsupported
from megatron.config import validate
from megatron.config.architecture import expert_width
from megatron.config.errors import Report
from megatron.config.parsing import parse_section
from megatron.config.schema.model import ModelConfig
from megatron.config.variant_checks import check_variants
from megatron.messages import UserError

_TANH_GELU = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")
# The first name of each meaning is the one that is written.
_PLAIN_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), ("gelu", False)),
    **dict.fromkeys(_TANH_GELU, ("gelu", True)),
    **dict.fromkeys(("silu", "swish"), ("silu", False)),
    "relu": ("relu", False),
    "mish": ("mish", False),
}
_GATED_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), ("swiglu", False)),
    **dict.fromkeys(("gelu", "gelu_python"), ("geglu", False)),
    **dict.fromkeys(("gelu_pytorch_tanh", *_TANH_GELU), ("geglu_tanh", False)),
    "relu": ("reglu", False),
    "sigmoid": ("glu", False),
    "linear": ("bilinear", False),
}
_CLASSIFIER = "ForSequenceClassification"
_TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "kimi_k25": "deepseek_v3",
}
# Kimi-K2 is DeepSeek-V3 under a name that transformers does not know.
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
_OF_THE_WHOLE_MODEL = ("quantization_config", "auto_map", "bos_token_id", "eos_token_id", "pad_token_id")
# Keys that restate or qualify each other, so that a change to one outdates all.
_SAID_TOGETHER = (
    {"rope_parameters", "rope_scaling", "original_max_position_embeddings", "max_position_embeddings"}
    | {"rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rotary_emb_base", "rotary_pct"},
    {"sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern", "layer_types"},
    {"n_positions", "n_ctx", "max_position_embeddings"},
)


def text_model_of(content: dict[str, Any]) -> dict[str, Any]:
    """The config of the language model alone, without any vision tower, and under its family's name."""
    if usual_name := _OTHER_NAMES.get(str(content.get("model_type"))):
        return content | {"model_type": usual_name}
    text_type, text = _TEXT_MODELS.get(str(content.get("model_type"))), content.get("text_config")
    if text_type is None or not isinstance(text, dict):
        return content
    tied = FAMILIES[text_type].tied_head
    outer = {key: content[key] for key in _OF_THE_WHOLE_MODEL if content.get(key) is not None}
    if "auto_map" in text:  # the outer one names the code of the whole model
        outer["auto_map"] = text["auto_map"]
    return text | outer | {"model_type": text_type, tied.name: content.get(*tied)}


def read_config(content: Content, source: str) -> tuple[Family, ModelConfig]:
    try:
        family = _family(content)
        content = {**content, **{key: content[alias] for alias, key in family.aliases.items() if alias in content}}
        config = _validated(_plain_values(family, content), family, source)
        for rule in family.rules:
            config = _validated(config.model_dump() | rule.read(content, config), family, source)
    except Unsupported as error:
        raise UserError(f"{source}: {error}") from None
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise UserError(f"{source}: the settings of its positions or layers are malformed ({error}).") from None
    report = _report(family, source)
    validate.check_model(config, None, report)
    check_variants(config, report)
    report.raise_problems()
    return family, config


def write_config(family: Family, config: ModelConfig) -> dict[str, Any]:
    """As near to `config` as the family comes, in keys that `transformers` 4 and 5 both read."""
    window = {"sliding_window_width": config.window_width, "sliding_window_excludes_self": False}
    config = config.model_copy(update=window)
    values = config.model_dump()
    values.update(num_kv_heads=config.kv_heads, head_dim=config.qk_head_dim, ffn_hidden_size=config.mlp_width)
    values.update(latent_value_head_dim=config.v_head_dim, moe_ffn_hidden_size=expert_width(config))
    values["use_bias_in_attn_linear"] |= config.attention_output_bias
    content = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **{key.name: values[ours] for ours, key in family.keys.items()},
        family.tied_head.name: not config.no_weight_tying,
        **family.stated,
    }
    if family.activation:
        names = (name for name, meaning in _activations(family).items() if meaning == _activation_of(config))
        content[family.activation.name] = next(names, family.activation.default)
    for rule in family.rules:
        content |= rule.write(config)
    if config.reward_head:
        content |= classifier_keys(family) | {"pad_token_id": config.reward_pad_token_id}
    return content


def classifier_keys(family: Family) -> dict[str, Any]:
    """A reward model is a sequence classifier with one label."""
    name = family.architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel") + _CLASSIFIER
    return {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def revise_config(content: Content, family: Family, config: ModelConfig, source: str) -> dict[str, Any]:
    """The config.json of `source` as it is spelt, but for the keys in which `config` differs from it."""
    own_family, own = read_config(content, source)
    before, now = write_config(own_family, own), write_config(family, config)
    # Dropout or a balance loss that is off is a run's default, and not a change.
    optional = re.compile("drop|aux_loss")
    changed = {
        key
        for key in before.keys() | now.keys()
        if own_family is not family or (before.get(key) != now.get(key) and (now.get(key) or not optional.search(key)))
    }
    stale = changed.union(*(group for group in _SAID_TOGETHER if changed & group))
    return now | {key: value for key, value in content.items() if key not in stale} | dict(family.stated)


def fp8_block_shape(content: Content) -> tuple[int, int] | None:
    """Of FP8 weights with a scale for each block, which is how DeepSeek-V3 and Kimi-K2 are published."""
    match content.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return None


def _activation_of(config: ModelConfig) -> tuple[str, bool]:
    """The function under one name, and whether it is GELU's tanh form."""
    name = "silu" if config.activation == "swish" else config.activation
    return name, name == "gelu" and config.bias_gelu_fusion


def _family(content: Content) -> Family:
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise Unsupported("model_type", model_type, f"It reads {', '.join([*FAMILIES, *_OTHER_NAMES])}.")
    family = FAMILIES[model_type]
    if content.get("quantization_config") and not fp8_block_shape(content):
        raise Unsupported("quantization_config", content["quantization_config"], "Use the unquantised model.")
    code = content["auto_map"].get("AutoModelForCausalLM") if isinstance(content.get("auto_map"), dict) else None
    if code and not (family.once_remote and str(code).endswith(f".{family.architecture}")):
        raise Unsupported("auto_map", content["auto_map"], "The model brings code of its own.")
    for key, value in {"is_causal": True, "per_layer_config": {}, "pruned_heads": {}, **family.required}.items():
        if content.get(key) not in (None, value):
            raise Unsupported(key, content[key])
    return family


def _activations(family: Family) -> dict[str, tuple[str, bool]]:
    return _GATED_ACTIVATIONS if family.gated else _PLAIN_ACTIVATIONS


def _plain_values(family: Family, content: Content) -> dict[str, Any]:
    values = {**family.fixed, **{ours: content.get(*key) for ours, key in family.keys.items()}}
    values["attention_dropout"] = values.get("attention_dropout") or 0.0
    if family.activation:
        name = content.get(*family.activation)
        if not isinstance(name, str) or name not in _activations(family):
            raise Unsupported(family.activation.name, name, f"This family takes {', '.join(_activations(family))}.")
        values["activation"], values["bias_gelu_fusion"] = _activations(family)[name]
    tied = content.get(*family.tied_head)
    if not isinstance(tied, bool):
        raise Unsupported(family.tied_head.name, tied, "It must be true or false.")
    scores = any(str(name).endswith(_CLASSIFIER) for name in content.get("architectures") or ())
    if scores and len(content.get("id2label") or range(content.get("num_labels", 2))) != 1:
        raise Unsupported("id2label", content.get("id2label"), "Of classifiers, it reads those with one label.")
    pad_token_id = content.get("pad_token_id")
    if scores and type(pad_token_id) is int and pad_token_id >= 0:  # some configs have -1, which matches no token
        values["reward_pad_token_id"] = pad_token_id
    return {**values, "no_weight_tying": not tied, "reward_head": scores}


def _validated(values: Content, family: Family, source: str) -> ModelConfig:
    report = _report(family, source)
    config = parse_section(ModelConfig, values, report)
    if config is not None and config.padded_vocab_size is None:
        report.refuse("padded_vocab_size", "the vocabulary's size is missing.")
    report.raise_problems()
    assert config is not None
    return config


def _report(family: Family, source: str) -> Report:
    named = {ours: f"{source} (`{key.name}`)" for ours, key in family.keys.items()}
    return Report(dict.fromkeys(ModelConfig.model_fields, source) | named)
