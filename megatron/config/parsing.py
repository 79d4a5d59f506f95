"""What to say of a key that has no fate. Following the advice must never lead to another model.

Turns flat values into a section, and pydantic's complaints into sentences.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from megatron.config import neox_keys
from megatron.config.errors import MAX_PROBLEMS_SHOWN, Report, did_you_mean, show
from megatron.config.limits import LARGEST_NUMBER
from megatron.config.schema.base import Section
from megatron.config.schema.run import DOTTED_KEYS, LIMITS, allowed_types, nested_section
from megatron.config.yaml_text import POINTS_BETWEEN_THOUSANDS

_BETAS = "Use `optimizer.params.betas`."
# Keys that people bring from forks of GPT-NeoX, from Megatron-LM and from Hugging Face.
_FOREIGN = {
    "adam_beta1": _BETAS,
    "adam_beta2": _BETAS,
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
_NO_HINT = " Find its counterpart with `deepy check --keys`: without it, the model may differ."
KNOWN_KEYS = {*DOTTED_KEYS, *neox_keys.ALL_KEYS}


def refuse_unknown(key: str, report: Report) -> None:
    hint = _hint(key) if len(report.problems) < MAX_PROBLEMS_SHOWN else ""
    report.refuse(key, f"`{key[:80]}` is not a key of Deepy or GPT-NeoX.{hint}")


def _hint(key: str) -> str:
    if key in _FOREIGN:
        return f" {_FOREIGN[key]}"
    if key in KNOWN_KEYS:
        return " Only --set takes dots. In a file, nest the blocks, as in `optimizer: {params: {lr: 1e-3}}`."
    block, _, name = key.rpartition(".")
    places = sorted(other for other in DOTTED_KEYS if other.rpartition(".")[2] == name)
    if name in places:
        return f" `{name}` belongs outside the block: check the indentation and the braces."
    siblings = (other.rpartition(".")[2] for other in KNOWN_KEYS if other.rpartition(".")[0] == block)
    if hint := did_you_mean(name, siblings):
        return hint
    return f" It belongs in a block, as `{'` or `'.join(places)}`." if places else _NO_HINT


SectionT = TypeVar("SectionT", bound=Section)

_NULL_IN_GPT_NEOX = ("optimizer", "fp16", "zero_optimization")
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
# They take fractions, but 10.000 is more likely to mean ten thousand.
_OFTEN_THOUSANDS = ("checkpoint_factor", "rotary_emb_base", "fp16.loss_scale")
_ADVICE = {
    "warmup": "It is a share of the steps: 0.01 is 1%. `warmup_iters` takes a number of steps.",
    "iteration": "Give the step's number alone.",
}
_SEPARATED_DIGITS = re.compile(r"[0-9][,'’\s][0-9]|[1-9][0-9]?\.[0-9]{3}")


def parse_section(section: type[SectionT], values: Mapping[str, Any], report: Report) -> SectionT | None:
    """Build the section from those of `values` that it has fields for. None if the report says why not."""
    own = {key: value for key, value in values.items() if key in section.model_fields}
    try:
        return section.model_validate(_conform_block(own, section, "", report))
    except ValidationError as error:
        explained: set[str] = set()
        for detail in error.errors():
            key, text = _explain(detail)
            if key not in explained:  # a union complains once per member
                explained.add(key)
                report.refuse(key, text)
        return None


def _conform_block(block: Mapping[str, Any], section: type[Section], path: str, report: Report) -> dict[str, Any]:
    conformed = {}
    for name, value in block.items():
        if name not in section.model_fields:
            refuse_unknown(f"{path}{name}", report)
        elif value is not None or path + name not in _NULL_IN_GPT_NEOX:
            conformed[name] = _conform(value, section.model_fields[name].annotation, path + name, report)
    return conformed


def _conform(value: Any, annotation: Any, key: str, report: Report) -> Any:
    """Accept the spellings that have one meaning, and stop pydantic from taking true for 1."""
    kinds = list(allowed_types(annotation))
    if isinstance(value, dict) and (section := nested_section(annotation)):
        return _conform_block(value, section, f"{key}.", report)
    for choice in (choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)):
        if value is not None and str(choice).lower() == str(value).strip().lower():
            return choice
    if value == "None" and type(None) in kinds:
        return None
    if isinstance(value, bool):
        return value if bool in kinds or str in kinds else show(value)
    if isinstance(value, int) and str in kinds:
        return str(value)
    if isinstance(value, int | float | str) and (int in kinds or float in kinds):
        _check_number(value, int in kinds, key, report)
    if value == "" and str in kinds and type(None) in kinds:
        return None
    for item in (get_args(kind)[0] for kind in kinds if get_origin(kind) is tuple):
        if isinstance(value, list | tuple):
            return [_conform(entry, item, f"{key}.{index}", report) for index, entry in enumerate(value)]
        if isinstance(value, str) and item is str:
            return [value]
    return value


def _check_number(value: float | str, whole: bool, key: str, report: Report) -> None:
    text = str(value).strip() if not isinstance(value, int) else ""
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        if "_" in text and not text[0].isalpha():  # pydantic would take 1e_8 for 1e8, and refuses the rest itself
            report.refuse(key, f"`{key}` must be a number, not {show(value)}.")
        return
    if POINTS_BETWEEN_THOUSANDS.fullmatch(text) and (whole or key in _OFTEN_THOUSANDS) and number % 1 == 0:
        report.refuse(key, f"`{key}` is {text}, which could be {number:.0f} or {number:.0f}000. Write one of those.")
    if abs(number) > (limit := LIMITS.get(key, LARGEST_NUMBER)):
        report.refuse(key, f"`{key}` is too large: {show(value)}. The limit is {limit:,}.")


def _explain(detail: Mapping[str, Any]) -> tuple[str, str]:
    names, position = [], ""
    for part in detail["loc"]:
        if isinstance(part, int):
            position = f"item {part + 1} of "
            break
        names.append(part)
    key, kind, value = ".".join(names), detail["type"], detail["input"]
    if kind == "missing":
        return key, f"{position}`{key}` is required."
    if value is None:
        return key, f"{position}`{key}` has no value. Give it one, or remove it."
    expected = _EXPECTED.get(kind.partition("_")[0])
    demand = f"must be {expected}" if expected else detail["msg"].replace("Input should", "must")
    separated = kind.startswith(("int_", "float_")) and _SEPARATED_DIGITS.search(str(value))
    advice = " Put nothing between the thousands, and a point before decimals." if separated else ""
    if key in _ADVICE:
        advice += f" {_ADVICE[key]}"
    return key, f"{position}`{key}` {demand.replace('Tuple should', 'must')}, not {show(value)}.{advice}"
