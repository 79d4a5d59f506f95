"""Decides which Hugging Face architecture a model is exported as, and whether other programs will run it correctly.

**Fitting.** A family fits a model if the config.json written for it, when read back, describes the same model. No
setting can therefore be dropped unnoticed. Some differences can be bridged with extra tensors that leave the function
unchanged, such as zero biases. `weights.FittedWeights` makes those.

**llama.cpp** hard-codes some settings for each architecture, whatever config.json says. It converts and runs a model
with other values without an error, and computes a different function. `llama_cpp_mismatches` lists those settings.
It leaves out models that llama.cpp refuses, since they mislead nobody. vLLM ignores a few of the same settings, and no
others. tests/checkpoint/test_llama_cpp.py checks the list against llama.cpp itself.

Nothing here needs torch, so `deepy check` can warn about an export before training starts.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

from tokenizers.models import BPE

from megatron.checkpoint.huggingface.config import origin_family, read_config, write_config
from megatron.checkpoint.huggingface.families import FAMILIES, WIDELY_SUPPORTED
from megatron.checkpoint.huggingface.families.base import Family
from megatron.checkpoint.huggingface.families.rules import yarn_mscale
from megatron.checkpoint.origin import Origin
from megatron.config.architecture import architecture_differences, expert_layers
from megatron.config.schema.layers import RWKV, RopeScaling
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.tokenizer.backends import SentencePieceTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

SCALED_QUERIES = "queries with `attention_scale` folded in"
"""The addition that bridges a softmax scale which the family cannot express."""

Mismatches = dict[str, tuple[Any, Any]]
"""For each key, the model's value and the value that llama.cpp assumes."""

# For these model types, AutoTokenizer uses Qwen's tokenizer class, whichever class the files name.
_FORCES_QWEN_TOKENIZER = ("qwen2", "qwen3_5_moe_text")

# What llama.cpp hard-codes, by model type.
_GEMMA_TYPES = ("gemma2", "gemma3_text")
_DEFAULT_ROPE_BASE = 10000.0
_READS_LLAMA3_SCALING = ("llama", "mistral", "mixtral", "smollm3")
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gemma3_text": 6, "olmo3": 4}
_RENORMALIZES_TOP_K = {"qwen2_moe": False, "qwen3_moe": True, "olmoe": False}
_NEVER_TIES_HEAD = ("gpt_neox", "olmo2", "olmo3", "olmoe", "qwen2_moe")
# Gemma's 27B models have a different softmax scale, and llama.cpp recognises them by their number of layers.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


@dataclass(frozen=True)
class Fit:
    """The result of expressing a model in one family. The family can be used if there are no obstacles."""

    family: Family
    config: ModelConfig
    """The model as the family describes it."""
    additions: list[str]
    """In words, the extra tensors that the family needs and that leave the function unchanged."""
    obstacles: list[str]
    """In words, the settings that the family cannot express."""
    has_config: bool = True
    """False if not even an approximate config.json could be written."""

    @property
    def mismatches(self) -> Mismatches:
        if self.obstacles:
            return {}
        return llama_cpp_mismatches(self.family, self.config)


def usable_fits(
    config: ModelConfig, source: str, required: Family | None = None, preferred: Family | None = None
) -> list[Fit]:
    """Return the fits without obstacles, best first. Raise UserError if there is none.

    With `required`, only that family is tried. `preferred` is the family of the model's origin, which ranks first.
    """
    if config.custom_code:
        raise UserError(f"{source} has layers of your own ({config.custom_code[0]}), which `transformers` lacks.")
    if any(layer.mixer == RWKV for layer in config.layers):
        raise UserError(f"{source} has `rwkv` layers of version 6, and `transformers` has only version 4.")

    def sort_key(fit: Fit) -> tuple[int, ...]:
        is_other_family = fit.family is not preferred
        return (
            not fit.has_config,
            len(fit.obstacles),
            is_other_family and bool(fit.mismatches),
            SCALED_QUERIES in fit.additions,
            is_other_family,
            fit.family not in WIDELY_SUPPORTED,
            len(fit.additions),
        )

    families = [required] if required else FAMILIES.values()
    fits = sorted((_fit_family(family, config, family is preferred) for family in families), key=sort_key)
    if not fits[0].obstacles:
        return [fit for fit in fits if not fit.obstacles]

    lines = [f"{fit.family.architecture} cannot express {', '.join(fit.obstacles)}." for fit in fits[:2]]
    if required is None:
        lines.insert(0, f"no Hugging Face architecture that Deepy writes computes the same as {source}. The nearest:")
        lines.append("`deepy generate` and `deepy eval` run the model without an export.")
    else:
        usable = [name for name, family in FAMILIES.items() if not _fit_family(family, config).obstacles]
        if usable:
            lines.append(f"Leave out --architecture, or choose {' or '.join(usable)}.")
    raise UserError("\n".join(lines))


def portable_fits(fits: list[Fit], source: str, origin: Origin | None, seq_length: int | None) -> list[Fit]:
    """Return the fits that llama.cpp runs correctly. Raise UserError if there is none.

    A mismatch that the model's origin already had is accepted. So is an ignored sliding window that never hid a token
    in training, where samples had `seq_length` tokens.
    """
    inherited: Mismatches = {}
    if origin:
        inherited = llama_cpp_mismatches(*read_config(origin.config, origin.name))

    def new_mismatches(fit: Fit) -> Mismatches:
        mismatches = {key: values for key, values in fit.mismatches.items() if values != inherited.get(key)}
        window = _ignored_window(mismatches)
        if seq_length and window and window >= seq_length:
            del mismatches["sliding_window_width"]
        return mismatches

    portable = [fit for fit in fits if not new_mismatches(fit)]
    if portable:
        return portable

    best = fits[0]
    lines = [
        f"llama.cpp would compute another function than {source}, without an error. "
        f"{_explain_mismatches(best.family, new_mismatches(best))}"
    ]
    # An unexpected family may be the only one that fits. The real cause is then the key that rules out a common one.
    for family in WIDELY_SUPPORTED:
        common = _fit_family(family, best.config)
        nearly_fits = common.has_config and len(common.obstacles) == 1
        if nearly_fits and llama_cpp_mismatches(family, common.config).keys() < best.mismatches.keys():
            lines.append(f"{family.architecture} cannot express {common.obstacles[0]}.")
    lines.append(
        "To export it for `transformers` alone, add --transformers_only (in Python, `transformers_only=True`)."
    )
    raise UserError("\n".join(lines))


def export_notices(
    model: ModelConfig, tokenizer: Tokenizer | None, origin: Origin | None = None, seq_length: int | None = None
) -> list[str]:
    """Return warnings, before training, about what would prevent or limit an export of the run's model."""
    try:
        fits = usable_fits(model.without_adapters().with_vocabulary(1), "this model", preferred=origin_family(origin))
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer.translatable_model()
    except UserError as error:
        return [f"this run cannot be exported: {' '.join(str(error).splitlines())}"]

    notices = []
    needs_qwen_tokenizer = all(fit.family.model_type in _FORCES_QWEN_TOKENIZER for fit in fits)
    if needs_qwen_tokenizer and tokenizer and not _resembles_qwen_tokenizer(tokenizer):
        notices.append(
            "this run can be exported only with --no_save_tokenizer, because `transformers` tokenises for a "
            f"{fits[0].family.architecture} by Qwen's rules. To avoid that, train with Qwen's tokenizer."
        )
    try:
        portable_fits(fits, "this model", origin, seq_length)
    except UserError as error:
        notices.append(" ".join(str(error).splitlines()))
    return notices


def llama_cpp_advice(family: Family, config: ModelConfig) -> str | None:
    """Return what someone who runs the export in llama.cpp needs to know, if anything."""
    mismatches = llama_cpp_mismatches(family, config)
    window = _ignored_window(mismatches)
    if window and len(mismatches) == 1:
        return f"llama.cpp overlooks `sliding_window_width: {window}`, so it is right only for texts up to that length."
    if mismatches:
        return f"llama.cpp computes another function than this model. {_explain_mismatches(family, mismatches)}"
    flags = _llama_cpp_rope_flags(family, config)
    if flags:
        return f"llama.cpp's converter drops this model's RoPE settings, so run it there with `{' '.join(flags)}`."
    return None


def needs_copy_of_head(family: Family, config: ModelConfig) -> bool:
    """Return whether a tied head must be stored as well, because llama.cpp never ties it in this family.

    `transformers` still ties a stored head that equals the embedding.
    """
    return config.ties_head and family.model_type in _NEVER_TIES_HEAD


def llama_cpp_mismatches(family: Family, config: ModelConfig) -> Mismatches:
    """Return the settings in which the model differs from the one that llama.cpp would run."""
    model_type = family.model_type
    # It refuses reward models and GPT-J, and reads all of Mamba's settings.
    if config.reward_head or model_type in ("gptj", "mamba"):
        return {}
    assumed = {
        "activation": _assumed_activation(model_type, config),
        **_assumed_window(model_type, config),
        **_assumed_rope(model_type, config),
        **_assumed_other_settings(model_type, config),
    }
    scale = _assumed_gemma_scale(model_type, config)
    if scale:
        assumed["attention_scale"] = scale
    return architecture_differences(config, config.model_copy(update=assumed))


# Fitting


def _fit_family(family: Family, config: ModelConfig, is_origin_family: bool = False) -> Fit:
    """Write the model's config.json in `family`, read it back, and classify each difference."""
    if "moe_num_experts" in family.keys and not expert_layers(config):
        return Fit(family, config, [], ["a model without experts"], has_config=False)
    obstacles = []
    if config.hidden_size % config.num_attention_heads and not family.allows_uneven_heads:
        obstacles.append("a `hidden_size` that `num_attention_heads` does not divide")

    to_write = config
    if config.pos_emb != "rotary":
        # Without RoPE, `rotary_pct` has no effect, and its value might not be valid in a family that has RoPE.
        to_write = to_write.model_copy(update={"pos_emb": "rotary", "rotary_pct": 1.0})
    scale = _assumed_gemma_scale(family.model_type, config)
    if scale and not is_origin_family:
        # Write the scale that llama.cpp assumes. Scaling the query weights makes up the difference.
        to_write = to_write.model_copy(update={"attention_scale": scale})
    try:
        _, fitted = read_config(write_config(family, to_write), family.architecture)
    except UserError as error:
        cause = " ".join(str(error).replace(f"{family.architecture}: ", "").split()).rstrip(".")
        return Fit(family, config, [], obstacles or [f"this model ({cause})"], has_config=False)

    additions = []
    for key, (value, fitted_value) in architecture_differences(config, fitted).items():
        addition = _bridging_addition(config, key, value, fitted_value)
        if addition:
            additions.append(addition)
        elif key in ("activation", "rotary_pct"):
            obstacles.append(_format_setting(key, getattr(config, key)))  # as the user wrote it
        else:
            obstacles.append(_format_setting(key, value))
    return Fit(family, fitted, additions, obstacles)


def _bridging_addition(config: ModelConfig, key: str, value: Any, fitted_value: Any) -> str | None:
    """Describe how an export keeps the model's function although the family changes `key`. None if it cannot."""
    if key == "attention_scale" and not (config.clip_qkv or config.latent_kv_rank):
        return SCALED_QUERIES
    if key == "sliding_window_width" and fitted_value is None and value >= config.max_position_embeddings:
        return "no window, since it spans the context"
    if key.startswith("use_bias_") and fitted_value:
        return "biases of zero"
    if key == "num_kv_heads":
        return "a copy of its key and value head for each query head"
    if key == "gpt_j_tied" and value:
        return "a copy of each block's norm"
    if (value, fitted_value) == ("non_parametric_layernorm", "layernorm"):
        return "norm weights of one"
    if (value, fitted_value) == ("none", "learned"):
        return "a position table of zeros"
    return None


def _resembles_qwen_tokenizer(tokenizer: Tokenizer) -> bool:
    """Check for NFC, a regex split and BPE. The export itself compares token ids, but that needs `transformers`."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return False
    backend = tokenizer.backend
    splits_by_regex = "Split(" in repr(backend.pre_tokenizer)
    return isinstance(backend.model, BPE) and "NFC" in repr(backend.normalizer) and splits_by_regex


def _format_setting(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return f"`{key}: {text}`"


# What llama.cpp assumes


def _explain_mismatches(family: Family, mismatches: Mismatches) -> str:
    actual = []
    assumed = []
    for key, (value, assumed_value) in mismatches.items():
        actual.append(_format_setting(key, value))
        assumed.append(_format_setting(key, assumed_value))
    return (
        f"It runs a {family.architecture} rightly with {' and '.join(assumed)}, "
        f"and this model has {' and '.join(actual)}."
    )


def _ignored_window(mismatches: Mismatches) -> int | None:
    """Return the width of a sliding window that llama.cpp does not apply. Texts up to that length are unaffected."""
    width, assumed_width = mismatches.get("sliding_window_width", (None, None))
    return width if assumed_width is None else None


def _llama_cpp_rope_flags(family: Family, config: ModelConfig) -> list[str]:
    """Return the flags that restore the RoPE settings which llama.cpp's converter drops from a GPT-NeoX model."""
    if family.model_type != "gpt_neox" or config.reward_head:
        return []
    flags = []
    if config.rotary_emb_base != _DEFAULT_ROPE_BASE:
        flags += ["--rope-freq-base", f"{config.rotary_emb_base:.10g}"]
    scaling = _assumed_rope_scaling(family.model_type, config)
    if scaling:
        flags += ["--rope-scaling", scaling.rope_type, "--rope-scale", f"{scaling.factor:.10g}"]
        if scaling.rope_type == "yarn":
            flags += ["--yarn-orig-ctx", str(scaling.original_max_position_embeddings)]
    return flags


def _assumed_gemma_scale(model_type: str, config: ModelConfig) -> float | None:
    """Return the softmax scale that llama.cpp uses in place of Gemma's `query_pre_attn_scalar`. None if not Gemma."""
    if model_type not in _GEMMA_TYPES:
        return None
    if config.num_layers == _GEMMA_27B_LAYERS[model_type]:
        return float((config.hidden_size // config.num_attention_heads) ** -0.5)
    return float(config.qk_head_dim**-0.5)


def _assumed_activation(model_type: str, config: ModelConfig) -> str:
    """Exact and tanh GELU both count as llama.cpp's one GELU, since they differ by no more than 16-bit rounding."""
    if model_type in _GEMMA_TYPES:
        return "geglu" if config.activation == "geglu" else "geglu_tanh"
    return "swiglu" if config.gated else "gelu"


def _assumed_window(model_type: str, config: ModelConfig) -> dict[str, Any]:
    width = config.sliding_window_width or config.max_position_embeddings
    hides_tokens = width < config.max_position_embeddings
    if model_type not in _FULL_ATTENTION_PERIODS:
        if hides_tokens:
            return {"sliding_window_width": None}
        return {}
    # Even a window that hides nothing matters if the layers that have it also have their own RoPE.
    has_own_rope = config.rope_scaling or config.sliding_rotary_emb_base not in (None, config.rotary_emb_base)
    if not (hides_tokens or has_own_rope):
        return {}
    pattern = (True,) * (_FULL_ATTENTION_PERIODS[model_type] - 1) + (False,)
    return {"sliding_window_width": width, "sliding_window_layers": pattern}


def _assumed_rope(model_type: str, config: ModelConfig) -> dict[str, Any]:
    if model_type == "gemma2":
        return {"rotary_emb_base": _DEFAULT_ROPE_BASE, "rope_scaling": None}
    scaling = _assumed_rope_scaling(model_type, config)
    assumed: dict[str, Any] = {"rope_scaling": scaling}
    if model_type == "olmo3" and config.sliding_rotary_emb_base:
        assumed["sliding_rotary_emb_base"] = config.rotary_emb_base
    if model_type == "deepseek_v3" and scaling and config.query_scale == 1:
        assumed["attention_scale"] = yarn_mscale(scaling.factor) ** 2 / math.sqrt(config.qk_head_dim)
    if model_type == "smollm3":
        assumed["rotary_layers"] = (True, True, True, False)
    return assumed


def _assumed_rope_scaling(model_type: str, config: ModelConfig) -> RopeScaling | None:
    scaling = config.rope_scaling
    if scaling is None or (model_type == "deepseek_v3" and scaling.rope_type != "yarn"):
        return None
    if scaling.rope_type == "linear":
        return scaling
    if scaling.rope_type == "llama3":
        if model_type in _READS_LLAMA3_SCALING:
            return scaling
        return None

    original_length = scaling.original_max_position_embeddings or config.max_position_embeddings
    if scaling.rope_type == "longrope":
        if model_type != "phi3":
            return None
        factor = config.max_position_embeddings / original_length
        return scaling.model_copy(update={"factor": factor, "attention_factor": None})

    # Of YaRN's settings, it reads only the factor and the original length.
    yarn = RopeScaling(rope_type="yarn", factor=scaling.factor, original_max_position_embeddings=original_length)
    mscale = yarn_mscale(scaling.factor)
    attention_factor = 1.0 if model_type == "deepseek_v3" else mscale
    if math.isclose(scaling.attention_factor or mscale, attention_factor, rel_tol=1e-4):
        return yarn.model_copy(update={"attention_factor": scaling.attention_factor})
    return yarn.model_copy(update={"attention_factor": attention_factor})


def _assumed_other_settings(model_type: str, config: ModelConfig) -> dict[str, Any]:
    assumed: dict[str, Any] = {}
    if model_type in _RENORMALIZES_TOP_K:
        assumed["moe_renormalize"] = _RENORMALIZES_TOP_K[model_type]
    if model_type == "deepseek_v3" and config.rms_norm_epsilon > 1e-4:
        # It also uses this for MLA's latent norms, where transformers has 1e-6. A small one makes no difference.
        assumed["rms_norm_epsilon"] = 1e-6
    if model_type == "gemma2":
        assumed["no_weight_tying"] = False  # the converter drops the head
    if model_type == "olmoe":
        assumed["clip_qkv"] = None
        assumed["rms_norm_epsilon"] = 1e-5
    return assumed
