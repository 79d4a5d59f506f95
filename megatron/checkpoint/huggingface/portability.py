"""The settings that llama.cpp fixes by architecture, whatever config.json says.

It converts and runs such a model without an error, and computes another function. Models that its converter or loader
refuses are not listed, since nobody is misled by them. vLLM overlooks a few of the same settings, and no others.
tests/checkpoint/test_llama_cpp.py holds this table to the program itself.

Finds the architecture that computes the same function as a model, and the tensors that it needs for that.

A family fits if its config.json, read back, describes the same model. So nothing can be dropped on the way unseen.

Tells before training that a run's model cannot be exported. It needs no torch.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

from tokenizers.models import BPE

from megatron.checkpoint.huggingface.config import read_config, write_config
from megatron.checkpoint.huggingface.families import FAMILIES, WIDELY_SUPPORTED
from megatron.checkpoint.huggingface.families.base import Family
from megatron.checkpoint.origin import Origin
from megatron.config.architecture import architecture_differences, expert_layers
from megatron.config.schema.layers import RWKV, RopeScaling
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.tokenizer.backends import SentencePieceTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

_LLAMA = ("llama", "mistral", "mixtral")
_GEMMA = ("gemma2", "gemma3_text")
_USUAL_BASE = 10000.0
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "olmo3": 4}
_RENORMALIZES = {"qwen2_moe": False, "qwen3_moe": True, "olmoe": False}
_WITHOUT_TYING = ("gpt_neox", "olmo2", "olmo3", "olmoe", "qwen2_moe")
# Gemma's 27B models scale their scores differently, and llama.cpp knows them by their depth.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def misread_settings(family: Family, config: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """The model's value and the one that llama.cpp is right with, for each key in which they differ."""
    if config.reward_head or family.model_type in ("gptj", "mamba"):  # it refuses the first two, and reads Mamba whole
        return {}
    name = family.model_type
    fixed = _activation(name, config) | _windows(name, config) | _positions(name, config) | _others(name, config)
    if scale := fixed_attention_scale(family, config):
        fixed["attention_scale"] = scale
    return architecture_differences(config, config.model_copy(update=fixed))


def overlooked_window(misread: dict[str, tuple[Any, Any]]) -> int | None:
    """The width of a window that llama.cpp does not apply. Texts that fit it are right all the same."""
    width, in_llama_cpp = misread.get("sliding_window_width", (None, None))
    return width if in_llama_cpp is None else None


def fixed_attention_scale(family: Family, config: ModelConfig) -> float | None:
    """Gemma's, for which llama.cpp does not read `query_pre_attn_scalar`. None in other families."""
    if family.model_type not in _GEMMA:
        return None
    if config.num_layers == _DEPTH_OF_27B[family.model_type]:
        return float((config.hidden_size // config.num_attention_heads) ** -0.5)
    return float(config.qk_head_dim**-0.5)


def needs_copy_of_head(family: Family, config: ModelConfig) -> bool:
    """llama.cpp ties no head in these families. `transformers` ties a stored one that equals the embedding."""
    return config.ties_head and family.model_type in _WITHOUT_TYING


def rope_flags(family: Family, config: ModelConfig) -> list[str]:
    """The flags that give llama.cpp the RoPE settings which its converter drops from a GPT-NeoX model."""
    if family.model_type != "gpt_neox" or config.reward_head:
        return []
    flags = []
    if config.rotary_emb_base != _USUAL_BASE:
        flags += ["--rope-freq-base", f"{config.rotary_emb_base:.10g}"]
    if scaling := _rope_scaling(family.model_type, config):
        flags += ["--rope-scaling", scaling.rope_type, "--rope-scale", f"{scaling.factor:.10g}"]
        if scaling.rope_type == "yarn":
            flags += ["--yarn-orig-ctx", str(scaling.original_max_position_embeddings)]
    return flags


def _activation(name: str, config: ModelConfig) -> dict[str, Any]:
    """Its one GELU stands for both forms, which are as close as rounding to 16 bits leaves them."""
    if name in _GEMMA:
        return {} if config.activation == "geglu" else {"activation": "geglu_tanh"}
    return {"activation": "swiglu" if config.gated else "gelu"}


def _windows(name: str, config: ModelConfig) -> dict[str, Any]:
    width = config.sliding_window_width or config.max_position_embeddings
    hides_tokens = width < config.max_position_embeddings
    if name not in _WINDOW_PERIODS:
        return {"sliding_window_width": None} if hides_tokens else {}
    # The blocks with a window also have a RoPE of their own.
    own_rope = config.rope_scaling or config.sliding_rotary_emb_base not in (None, config.rotary_emb_base)
    if not (hides_tokens or own_rope):
        return {}
    pattern = (*[True] * (_WINDOW_PERIODS[name] - 1), False)
    return {"sliding_window_width": width, "sliding_window_layers": pattern}


def _positions(name: str, config: ModelConfig) -> dict[str, Any]:
    if name == "gemma2":
        return {"rotary_emb_base": _USUAL_BASE, "rope_scaling": None}
    scaling = _rope_scaling(name, config)
    fixed: dict[str, Any] = {"rope_scaling": scaling}
    if name == "olmo3" and config.sliding_rotary_emb_base:
        fixed["sliding_rotary_emb_base"] = config.rotary_emb_base
    if name == "deepseek_v3" and scaling and config.query_scale == 1:
        fixed["attention_scale"] = _yarn_gain(scaling) ** 2 / math.sqrt(config.qk_head_dim)
    if name == "smollm3":
        fixed["rotary_layers"] = (True, True, True, False)
    return fixed


def _rope_scaling(name: str, config: ModelConfig) -> RopeScaling | None:
    scaling = config.rope_scaling
    if scaling is None or (name == "deepseek_v3" and scaling.rope_type != "yarn"):
        return None
    if scaling.rope_type == "linear":
        return scaling
    if scaling.rope_type == "llama3":
        return scaling if name in (*_LLAMA, "smollm3") else None
    original = scaling.original_max_position_embeddings or config.max_position_embeddings
    if scaling.rope_type == "longrope":
        if name != "phi3":
            return None
        return scaling.model_copy(
            update={"factor": config.max_position_embeddings / original, "attention_factor": None}
        )
    # Of YaRN's settings it reads the factor and the original length.
    usual = RopeScaling(rope_type="yarn", factor=scaling.factor, original_max_position_embeddings=original)
    attention_factor = 1.0 if name == "deepseek_v3" else _yarn_gain(scaling)
    if math.isclose(scaling.attention_factor or _yarn_gain(scaling), attention_factor, rel_tol=1e-4):
        return usual.model_copy(update={"attention_factor": scaling.attention_factor})
    return usual.model_copy(update={"attention_factor": attention_factor})


def _yarn_gain(scaling: RopeScaling) -> float:
    return 1 + 0.1 * math.log(scaling.factor)


def _others(name: str, config: ModelConfig) -> dict[str, Any]:
    fixed: dict[str, Any] = {}
    if name in _RENORMALIZES:
        fixed["moe_renormalize"] = _RENORMALIZES[name]
    if name == "deepseek_v3" and config.rms_norm_epsilon > 1e-4:
        # It takes this for the latent norms too, which have 1e-6 in transformers. A small one makes no difference.
        fixed["rms_norm_epsilon"] = 1e-6
    if name == "gemma2":
        fixed["no_weight_tying"] = False  # the converter drops the head
    if name == "olmoe":
        fixed |= {"clip_qkv": None, "rms_norm_epsilon": 1e-5}
    return fixed


SCALED_QUERIES = "queries with `attention_scale` folded in"


@dataclass(frozen=True)
class Fit:
    family: Family
    config: ModelConfig
    """The model as the family holds it."""
    additions: list[str]
    """Tensors that the family needs and that leave the function as it is."""
    obstacles: list[str]
    written: bool = True
    """False where the family has no config.json that comes near."""

    @property
    def misread(self) -> dict[str, tuple[Any, Any]]:
        return {} if self.obstacles else misread_settings(self.family, self.config)


def usable_fits(
    config: ModelConfig, source: str, wanted: Family | None = None, preferred: Family | None = None
) -> list[Fit]:
    """At least one, and the best first: the `preferred` family, those that llama.cpp reads rightly, the widely read,
    and by the fewest additions."""
    if config.custom_code:
        raise UserError(f"{source} has layers of your own ({config.custom_code[0]}), which `transformers` lacks.")
    if any(layer.mixer == RWKV for layer in config.layers):
        raise UserError(f"{source} has `rwkv` layers of version 6, and `transformers` has only version 4.")

    def distance(fit: Fit) -> tuple[int, ...]:
        rank = fit.family is not preferred, fit.family not in WIDELY_SUPPORTED
        misleads = fit.family is not preferred and bool(fit.misread)
        scaled = SCALED_QUERIES in fit.additions
        return not fit.written, len(fit.obstacles), misleads, scaled, *rank, len(fit.additions)

    families = [wanted] if wanted else FAMILIES.values()
    fits = sorted((_fit(family, config, family is preferred) for family in families), key=distance)
    if not fits[0].obstacles:
        return [fit for fit in fits if not fit.obstacles]
    lines = [f"{fit.family.architecture} cannot express {', '.join(fit.obstacles)}." for fit in fits[:2]]
    if wanted is None:
        lines.insert(0, f"no Hugging Face architecture that Deepy writes computes the same as {source}. The nearest:")
        lines.append("`deepy generate` and `deepy eval` run the model without an export.")
    elif usable := [name for name, family in FAMILIES.items() if not _fit(family, config).obstacles]:
        lines.append(f"Leave out --architecture, or choose {' or '.join(usable)}.")
    raise UserError("\n".join(lines))


def own_family(origin: Origin | None) -> Family | None:
    return FAMILIES[origin.config["model_type"]] if origin else None


def portable_fits(fits: list[Fit], source: str, origin: Origin | None, seq_length: int | None) -> list[Fit]:
    """At least one: those that llama.cpp reads as rightly as it reads the model that this one was trained from.

    A window counts only if it hid a token from the run, whose samples have `seq_length` tokens.
    """
    inherited = misread_settings(*read_config(origin.config, origin.name)) if origin else {}

    def new_faults(fit: Fit) -> dict[str, tuple[Any, Any]]:
        faults = {key: values for key, values in fit.misread.items() if values != inherited.get(key)}
        if seq_length and (overlooked_window(faults) or 0) >= seq_length:
            del faults["sliding_window_width"]
        return faults

    if portable := [fit for fit in fits if not new_faults(fit)]:
        return portable
    lines = [
        f"llama.cpp would compute another function than {source}, without an error. "
        f"{explain_misreading(fits[0].family, new_faults(fits[0]))}"
    ]
    # An unexpected family may be the only one left, and then the cause is the key that rules out a usual one.
    for usual in (_fit(family, fits[0].config) for family in WIDELY_SUPPORTED):
        is_near = usual.written and len(usual.obstacles) == 1
        if is_near and misread_settings(usual.family, usual.config).keys() < fits[0].misread.keys():
            lines.append(f"{usual.family.architecture} cannot express {usual.obstacles[0]}.")
    lines.append(
        "To export it for `transformers` alone, add --transformers_only (in Python, `transformers_only=True`)."
    )
    raise UserError("\n".join(lines))


def explain_misreading(family: Family, misread: dict[str, tuple[Any, Any]]) -> str:
    ours = " and ".join(_setting(key, values[0]) for key, values in misread.items())
    theirs = " and ".join(_setting(key, values[1]) for key, values in misread.items())
    return f"It runs a {family.architecture} rightly with {theirs}, and this model has {ours}."


def same_function(first: ModelConfig, second: ModelConfig) -> bool:
    return (
        not architecture_differences(first, second) and first.max_position_embeddings == second.max_position_embeddings
    )


def _setting(key: str, value: Any) -> str:
    return f"`{key}: {value if isinstance(value, str) else json.dumps(value)}`"


def _fit(family: Family, config: ModelConfig, is_own_family: bool = False) -> Fit:
    uneven = config.hidden_size % config.num_attention_heads and not family.uneven_heads
    obstacles = ["a `hidden_size` that `num_attention_heads` does not divide"] if uneven else []
    if "moe_num_experts" in family.keys and not expert_layers(config):
        return Fit(family, config, [], ["a model without experts"], written=False)
    # Without positions to turn, the share means nothing, and might not even be valid for a rotary family.
    written = (
        config if config.pos_emb == "rotary" else config.model_copy(update={"pos_emb": "rotary", "rotary_pct": 1.0})
    )
    if not is_own_family and (scale := fixed_attention_scale(family, config)):
        written = written.model_copy(update={"attention_scale": scale})  # the queries make up the difference
    try:
        _, fitted = read_config(write_config(family, written), family.architecture)
    except UserError as error:
        cause = " ".join(str(error).replace(f"{family.architecture}: ", "").split()).rstrip(".")
        return Fit(family, config, [], obstacles or [f"this model ({cause})"], written=False)
    additions = []
    for key, (ours, theirs) in architecture_differences(config, fitted).items():
        if key == "attention_scale" and not (config.clip_qkv or config.latent_kv_rank):
            additions.append(SCALED_QUERIES)
        elif key == "sliding_window_width" and theirs is None and ours >= config.max_position_embeddings:
            additions.append("no window, since it spans the context")
        elif addition := _addition(key, ours, theirs):
            additions.append(addition)
        else:
            value = getattr(config, key) if key in ("activation", "rotary_pct") else ours
            obstacles.append(_setting(key, value))
    return Fit(family, fitted, additions, obstacles)


def _addition(key: str, ours: Any, theirs: Any) -> str | None:
    if key.startswith("use_bias_") and theirs:
        return "biases of zero"
    if key == "num_kv_heads":
        return "a copy of its key and value head for each query head"
    if key == "gpt_j_tied" and ours:
        return "a copy of each block's norm"
    if (ours, theirs) == ("non_parametric_layernorm", "layernorm"):
        return "norm gains of one"
    return "a position table of zeros" if (ours, theirs) == ("none", "learned") else None


# For these, AutoTokenizer passes over the class that the files name.
_QWENS_RULES_ONLY = ("qwen2", "qwen3_5_moe_text")


def export_notices(
    model: ModelConfig, tokenizer: Tokenizer | None, origin: Origin | None = None, seq_length: int | None = None
) -> list[str]:
    try:
        fits = usable_fits(model.without_adapters().with_vocabulary(1), "this model", preferred=own_family(origin))
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer.translatable_model()
    except UserError as error:
        return [f"this run cannot be exported: {' '.join(str(error).splitlines())}"]
    notices = []
    needs_qwens_rules = all(fit.family.model_type in _QWENS_RULES_ONLY for fit in fits)
    if needs_qwens_rules and tokenizer and not _has_qwens_rules(tokenizer):
        notices.append(
            "this run can be exported only with --no_save_tokenizer, because `transformers` tokenises for a "
            f"{fits[0].family.architecture} by Qwen's rules. To avoid that, train with Qwen's tokenizer."
        )
    try:
        portable_fits(fits, "this model", origin, seq_length)
    except UserError as error:
        notices.append(" ".join(str(error).splitlines()))
    return notices


def _has_qwens_rules(tokenizer: Tokenizer) -> bool:
    """By their outline: NFC, a regex, and BPE. The export itself compares ids, which takes `transformers`."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return False
    backend = tokenizer.backend
    splits_by_regex = "Split(" in repr(backend.pre_tokenizer)
    return isinstance(backend.model, BPE) and "NFC" in repr(backend.normalizer) and splits_by_regex
