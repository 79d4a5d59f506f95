"""Lays the user's keys over the architecture of a loaded model."""

from collections.abc import Mapping
from typing import Any

from megatron.config.model import ModelConfig
from megatron.config.report import Report

WIDTH_KEYS = ("ffn_hidden_size", "intermediate_size", "expansion_factor")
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
    return inherited | given


def extend_context(model: ModelConfig, seq_length: int | None, base: Mapping[str, Any], report: Report) -> ModelConfig:
    """Fill in the two lengths that rotary scaling needs, so that `seq_length` and `rope_scaling` are all one sets."""
    scaling, base_length = model.rope_scaling, base.get("max_position_embeddings")
    if scaling is None:
        return model
    if base_length == model.max_position_embeddings and (seq_length or 0) > model.max_position_embeddings:
        model = model.model_copy(update={"max_position_embeddings": seq_length})
    if scaling.rope_type == "linear" or scaling.original_max_position_embeddings:
        return model
    # A model that was stretched before keeps the length that its frequencies were made for.
    stretched_from = dict(base.get("rope_scaling") or {}).get("original_max_position_embeddings")
    original = stretched_from or base_length or model.max_position_embeddings / scaling.factor
    if original < 1 or not float(original).is_integer():
        key = "rope_scaling.original_max_position_embeddings"
        report.refuse(key, f"`{key}` is required, since `max_position_embeddings` / factor is not a whole number.")
        return model
    scaling = scaling.model_copy(update={"original_max_position_embeddings": int(original)})
    return model.model_copy(update={"rope_scaling": scaling})
