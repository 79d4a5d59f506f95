"""Lays the user's keys over the architecture of a loaded model."""

import math
from collections.abc import Mapping
from typing import Any

from megatron.config.model import ModelConfig
from megatron.config.report import Report
from megatron.config.rope import RopeScaling

WIDTH_KEYS = ("ffn_hidden_size", "intermediate_size", "expansion_factor")
_ORIGINAL = "rope_scaling.original_max_position_embeddings"
_NULL_TURNS_OFF = ("rope_scaling", "sliding_window_width")


def overlay(values: Mapping[str, Any], base: Mapping[str, Any], unset: frozenset[str]) -> dict[str, Any]:
    inherited = {key: value for key, value in base.items() if not (key in unset and key in _NULL_TURNS_OFF)}
    if any(values.get(key) is not None for key in WIDTH_KEYS):
        inherited = {key: value for key, value in inherited.items() if key not in (*WIDTH_KEYS, "mlp_multiple_of")}
    given = {
        key: value
        for key, value in values.items()
        if value is not None or key in _NULL_TURNS_OFF or key not in inherited
    }
    scaling, inherited_scaling = given.get("rope_scaling"), inherited.get("rope_scaling")
    if isinstance(scaling, dict) and isinstance(inherited_scaling, dict) and "rope_type" in inherited_scaling:
        given["rope_scaling"] = {"rope_type": inherited_scaling["rope_type"]} | scaling
    return inherited | given


def extend_context(
    model: ModelConfig, seq_length: int | None, base: Mapping[str, Any], given: bool, report: Report
) -> ModelConfig:
    """Fill in the two lengths that rotary scaling needs, so that `seq_length` and `rope_scaling` are all one sets.

    `given` says whether the scaling is the user's, and not merely that of `base`.
    """
    scaling, base_length = model.rope_scaling, base.get("max_position_embeddings")
    if scaling is None or scaling.factor < 1:  # which is refused later
        return model
    if base_length == model.max_position_embeddings and (seq_length or 0) > model.max_position_embeddings:
        model = model.model_copy(update={"max_position_embeddings": seq_length})
    length, stated = model.max_position_embeddings, scaling.original_max_position_embeddings
    before = RopeScaling.model_validate(base["rope_scaling"]) if base.get("rope_scaling") else None
    if before and base_length:  # it keeps the length that its frequencies were made for
        original = stated or before.original_max_position_embeddings or base_length / before.factor
        if given and not stated:
            _check_second_stretch(scaling, before, original, base_length, length, report)
    else:
        original = stated or base_length or length / scaling.factor
    if length > max(reach := round(original * scaling.factor), base_length or 0):
        report.remark(
            f"`rope_scaling` stretches {original:,.0f} positions to {reach:,}, short of the {length:,} in use. "
            f"A factor of {math.ceil(length / original)} covers them"
        )
    if scaling.rope_type == "linear" or stated:
        return model
    if original < 1 or not float(original).is_integer():
        report.refuse(_ORIGINAL, f"`{_ORIGINAL}` is required, since `max_position_embeddings` / factor is not whole.")
        return model
    scaling = scaling.model_copy(update={"original_max_position_embeddings": int(original)})
    return model.model_copy(update={"rope_scaling": scaling})


def _check_second_stretch(
    scaling: RopeScaling, before: RopeScaling, original: float, base_length: int, length: int, report: Report
) -> None:
    """A factor counts from the original length, as in `transformers`, so that a resumed run is not stretched again."""
    old_reach, reach = max(round(original * before.factor), base_length), round(original * scaling.factor)
    if (scaling.rope_type, scaling.factor) == (before.rope_type, before.factor) and length <= old_reach:
        return
    text = (
        f"the loaded model is already stretched from {original:,.0f} positions to {old_reach:,} ({before.rope_type}). "
        f"`rope_scaling` replaces that, and its factor {scaling.factor:g} counts from the {original:,.0f}, "
        f"which gives {reach:,}."
    )
    if reach >= max(old_reach, length) and scaling.factor > before.factor:
        report.remark(text)
        return
    combined = scaling.factor * old_reach / original
    report.refuse(
        "rope_scaling.factor",
        f"{text} For {scaling.factor:g} times the present length, write `factor: {combined:g}`. "
        f"If you mean it as written, add `original_max_position_embeddings: {original:.0f}` beside it.",
    )
