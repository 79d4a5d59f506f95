"""Parse untyped config values into a pydantic section, and explain each failure in a sentence.

pydantic does the type checks. Before it, `_coerce` accepts the spellings that have only one meaning, and refuses those
that pydantic would misread. After it, `_describe_error` rewords its errors for someone who is editing a YAML file.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from megatron.config import neox_keys
from megatron.config.errors import MAX_PROBLEMS_SHOWN, Report, did_you_mean, show
from megatron.config.schema.base import Section
from megatron.config.schema.run import DOTTED_KEYS, LIMITS, allowed_types, nested_section
from megatron.config.yaml_text import POINTS_BETWEEN_THOUSANDS

SectionT = TypeVar("SectionT", bound=Section)

KNOWN_KEYS = {*DOTTED_KEYS, *neox_keys.ALL_KEYS}

_MAX_NUMBER = 2**63 - 1  # for keys without a limit of their own
# Blocks that are null by default in GPT-NeoX, so null selects their defaults.
_NULLABLE_BLOCKS = ("optimizer", "fp16", "zero_optimization")
# These keys take fractions, but their 10.000 is more likely to mean ten thousand.
_OFTEN_THOUSANDS = ("checkpoint_factor", "rotary_emb_base", "fp16.loss_scale")
_SEPARATED_DIGITS = re.compile(r"[0-9][,'’\s][0-9]|[1-9][0-9]?\.[0-9]{3}")

# What a value must be, by the first word of pydantic's error type.
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text (put it in quotes)",
    "tuple": "a list in square brackets",
    "dict": "a block of keys in braces",
    "model": "a block of keys in braces",
}
_VALUE_HINTS = {
    "warmup": "It is a share of the steps: 0.01 is 1%. `warmup_iters` takes a number of steps.",
    "iteration": "Give the step's number alone.",
}
# Keys that people bring from forks of GPT-NeoX, from Megatron-LM and from Hugging Face.
_FOREIGN_KEY_HINTS = {
    "adam_beta1": "Use `optimizer.params.betas`.",
    "adam_beta2": "Use `optimizer.params.betas`.",
    "attention_type": "`num_kv_heads` alone says it: 1 for multiquery, fewer than the heads for groupedquery.",
    "decay_lr_to": "Set `min_lr` to that share of the peak rate.",
    "eval_batch_size": "Validation uses the batch of training, and `deepy eval` takes --batch_size.",
    "extends": "Only a file can extend another. Write it at the top of one.",
    "global_batch_size": "Use `train_batch_size`.",
    "learning_rate": "Use `optimizer.params.lr`.",
    "max_steps": "Use `train_iters`.",
    "micro_batch_size": "Use `train_micro_batch_size_per_gpu`.",
    "num_hidden_layers": "Use `num_layers`.",
    "num_key_value_heads": "Use `num_kv_heads`.",
    "rms_norm_eps": "Use `rms_norm_epsilon`.",
    "rope_theta": "Use `rotary_emb_base`.",
    "tensor_parallel_size": "Use `model_parallel_size`.",
    **dict.fromkeys(("r", "lora_r"), "Use `lora_rank`."),
    **dict.fromkeys(("target_modules", "lora_target_modules"), "Use `lora_targets`."),
    "tie_word_embeddings": "`no_weight_tying` says the opposite.",
    "vocab_size": "The tokenizer sets it; `padded_vocab_size` fixes the embedding's rows.",
    "warmup_steps": "Use `warmup_iters`.",
}


def parse_section(section: type[SectionT], values: Mapping[str, Any], report: Report) -> SectionT | None:
    """Build `section` from those of `values` that it has fields for. On failure, fill `report` and return None."""
    own_values = {key: value for key, value in values.items() if key in section.model_fields}
    try:
        return section.model_validate(_coerce_block(own_values, section, "", report))
    except ValidationError as error:
        reported: set[str] = set()
        for detail in error.errors():
            key, text = _describe_error(detail)
            if key not in reported:  # a union fails once for each member
                reported.add(key)
                report.refuse(key, text)
        return None


def refuse_unknown(key: str, report: Report) -> None:
    """Report an unknown key, with a hint on what the user may have meant."""
    hint = ""
    if len(report.problems) < MAX_PROBLEMS_SHOWN:
        hint = _unknown_key_hint(key)
    report.refuse(key, f"`{key[:80]}` is not a key of Deepy or GPT-NeoX.{hint}")


def _unknown_key_hint(key: str) -> str:
    """Return a sentence to append to the error. Following it must never lead to a different model."""
    if key in _FOREIGN_KEY_HINTS:
        return f" {_FOREIGN_KEY_HINTS[key]}"
    if key in KNOWN_KEYS:
        return " Only --set takes dots. In a file, nest the blocks, as in `optimizer: {params: {lr: 1e-3}}`."
    block, _, name = key.rpartition(".")
    same_name = sorted(other for other in DOTTED_KEYS if other.rpartition(".")[2] == name)
    if name in same_name:
        return f" `{name}` belongs outside the block: check the indentation and the braces."
    siblings = (other.rpartition(".")[2] for other in KNOWN_KEYS if other.rpartition(".")[0] == block)
    typo_hint = did_you_mean(name, siblings)
    if typo_hint:
        return typo_hint
    if same_name:
        return f" It belongs in a block, as `{'` or `'.join(same_name)}`."
    return " Find its counterpart with `deepy check --keys`: without it, the model may differ."


def _coerce_block(block: Mapping[str, Any], section: type[Section], prefix: str, report: Report) -> dict[str, Any]:
    coerced = {}
    for name, value in block.items():
        key = f"{prefix}{name}"
        if name not in section.model_fields:
            refuse_unknown(key, report)
        elif value is not None or key not in _NULLABLE_BLOCKS:
            coerced[name] = _coerce(value, section.model_fields[name].annotation, key, report)
    return coerced


def _coerce(value: Any, annotation: Any, key: str, report: Report) -> Any:
    """Convert a value towards its field's type, where that is unambiguous. The rest is left for pydantic to refuse."""
    if isinstance(value, dict):
        section = nested_section(annotation)
        if section:
            return _coerce_block(value, section, f"{key}.", report)

    types = list(allowed_types(annotation))
    is_optional = type(None) in types
    choices = [choice for kind in types if get_origin(kind) is Literal for choice in get_args(kind)]
    for choice in choices:
        if value is not None and str(choice).lower() == str(value).strip().lower():
            return choice
    if value == "None" and is_optional:
        return None
    if isinstance(value, bool):
        # pydantic would take true for the number 1. As text, it is refused.
        return value if bool in types or str in types else show(value)
    if isinstance(value, int) and str in types:
        return str(value)
    if isinstance(value, int | float | str) and (int in types or float in types):
        _check_number(value, int in types, key, report)
    if value == "" and str in types and is_optional:
        return None

    item_types = [get_args(kind)[0] for kind in types if get_origin(kind) is tuple]
    for item_type in item_types:
        if isinstance(value, list | tuple):
            return [_coerce(item, item_type, f"{key}.{index}", report) for index, item in enumerate(value)]
        if isinstance(value, str) and item_type is str:
            return [value]
    return value


def _check_number(value: float | str, takes_integers: bool, key: str, report: Report) -> None:
    """Refuse a number that is ambiguous as it was typed, or is above its key's limit."""
    text = "" if isinstance(value, int) else str(value).strip()
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        if "_" in text and not text[0].isalpha():  # pydantic would take 1e_8 for 1e8, and refuses the rest itself
            report.refuse(key, f"`{key}` must be a number, not {show(value)}.")
        return
    may_be_thousands = takes_integers or key in _OFTEN_THOUSANDS
    if may_be_thousands and POINTS_BETWEEN_THOUSANDS.fullmatch(text) and number % 1 == 0:
        report.refuse(key, f"`{key}` is {text}, which could be {number:.0f} or {number:.0f}000. Write one of those.")
    limit = LIMITS.get(key, _MAX_NUMBER)
    if abs(number) > limit:
        report.refuse(key, f"`{key}` is too large: {show(value)}. The limit is {limit:,}.")


def _describe_error(detail: Mapping[str, Any]) -> tuple[str, str]:
    """Return the dotted key and the message for one of pydantic's errors."""
    names = []
    item = ""
    for part in detail["loc"]:
        if isinstance(part, int):
            item = f"item {part + 1} of "
            break
        names.append(part)
    key = ".".join(names)
    subject = f"{item}`{key}`"
    error_type = detail["type"]
    value = detail["input"]
    if error_type == "missing":
        return key, f"{subject} is required."
    if value is None:
        return key, f"{subject} has no value. Give it one, or remove it."

    expected = _EXPECTED.get(error_type.partition("_")[0])
    if expected:
        requirement = f"must be {expected}"
    else:
        requirement = detail["msg"].replace("Input should", "must").replace("Tuple should", "must")
    text = f"{subject} {requirement}, not {show(value)}."
    if error_type.startswith(("int_", "float_")) and _SEPARATED_DIGITS.search(str(value)):
        text += " Put nothing between the thousands, and a point before decimals."
    if key in _VALUE_HINTS:
        text += f" {_VALUE_HINTS[key]}"
    return key, text
