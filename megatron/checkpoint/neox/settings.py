"""The settings of a GPT-NeoX checkpoint, from the YAML files that were saved with it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megatron.config import neox_keys
from megatron.config.build import KEYS, RunConfig, build_config
from megatron.config.errors import show
from megatron.config.loading import Settings, overlay, read_settings
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError, notice

# Beside the model's own keys, those for features that Deepy lacks and that change what the weights compute.
_ARCHITECTURE_KEYS = {
    *(key for key in ModelConfig.model_fields if "init_method" not in key and "dropout" not in key),
    "apply_residual_connection_post_layernorm",
    "geglu",
    "moe_num_experts",
    "num_experts",
    "num_unique_layers",
    "openai_gelu",
    "opt_pos_emb_offset",
    "sinusoidal_pos_emb",
    "soft_prompt_tuning",
    "sparsity",
    "use_mup",
}
# Keys of earlier GPT-NeoX versions. What they decide shows in the tensors, or is no part of the model.
_RETIRED_KEYS = neox_keys.RETIRED_KEYS | {"attention_type"}
_RECORDED_KEYS = ("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")


def saved_settings(folder: Path, fallback: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    paths = [path for path in sorted(folder.glob("configs/*")) if path.suffix in (".yml", ".yaml", ".json")]
    for path in paths:
        file = _read_saved_file(path)
        for key in file.values.keys() & values.keys() & _ARCHITECTURE_KEYS - overrides.keys():
            if file.values[key] != values[key]:
                raise UserError(f"{origins[key]} and {file.origins[key]} disagree on `{key}`. Remove the wrong one.")
        values |= file.values
        origins |= file.origins
    if not (paths or "num_layers" in fallback or overrides):
        raise UserError(
            f"{folder} is a GPT-NeoX checkpoint without a configs/ folder, so its architecture is unknown.\n"
            f"Copy the YAML files that it was trained with to {folder}/configs/, or give export a --config_file."
        )
    origins = {key: origin for key, origin in origins.items() if key not in overrides}
    return Settings(overlay(overrides, values if paths else fallback, frozenset()), origins, {})


def _read_saved_file(path: Path) -> Settings:
    """GPT-NeoX lets the last of two equal keys win, and this file is the record of a run that it accepted."""
    try:
        return read_settings([str(path)])
    except UserError as error:
        try:
            values = {key.replace("-", "_"): value for key, value in yaml.safe_load(path.read_bytes()).items()}
        except (yaml.YAMLError, OSError, AttributeError, ValueError, RecursionError):
            raise error from None
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(path.read_bytes())):
            raise  # aliases can expand without bound, which only the first reader guards against
        return Settings(values, dict.fromkeys(values, str(path)), {})


def build_leniently(settings: Settings, recorded: Mapping[str, Any], folder: Path) -> RunConfig:
    """Strict about the architecture. Any other key that Deepy refuses is left out, since the weights do not care.

    `recorded` holds the few arguments that GPT-NeoX wrote into the checkpoint itself.
    """
    values = {key: recorded[key] for key in (*_RECORDED_KEYS, "tokenizer_type") if key in recorded} | settings.values
    kept = {key: value for key, value in values.items() if key in _ARCHITECTURE_KEYS}
    try:
        config, _ = build_config(Settings(kept, settings.origins, {}))
    except UserError as error:
        raise UserError(f"the model in {folder} cannot be loaded: {error}") from None
    for key in _RECORDED_KEYS:
        if recorded.get(key) not in (None, getattr(config.model, key)):
            raise UserError(
                f"{folder} was saved with `{key}: {show(recorded[key])}`, and its config says {show(values[key])}. "
                "Use the config that it was trained with."
            )
    with suppress(UserError):
        return build_config(values)[0]
    if unknown := values.keys() - KEYS.keys() - neox_keys.ALL_KEYS - _RETIRED_KEYS:
        notice(f"{folder} has keys that Deepy does not know, and takes to be no part of the model: {sorted(unknown)}")
    # Twice, because a key may be valid only together with a later one.
    for key in 2 * list(values):
        if key not in kept:
            with suppress(UserError):
                config, _ = build_config({**kept, key: values[key]})
                kept[key] = values[key]
    return config
