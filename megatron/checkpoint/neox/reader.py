"""The settings of a GPT-NeoX checkpoint, from the YAML files that were saved with it.

A GPT-NeoX checkpoint as a StoredModel.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from megatron.checkpoint.neox.weights import ModelFiles, ZeroState, find_key, merge, optimizer_files
from megatron.checkpoint.pickles import PickledFiles
from megatron.checkpoint.stored import WEIGHTS, Progress, tensor_specs
from megatron.config import neox_keys
from megatron.config.build import KEYS, RunConfig, build_config
from megatron.config.errors import show
from megatron.config.loading import Settings, overlay, read_settings
from megatron.config.neox_keys import GATED_FORMS
from megatron.config.schema.base import Affects
from megatron.config.schema.layers import ATTENTION, MLP
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import keys_with
from megatron.messages import UserError, notice
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import build_tokenizer

# Beside the model's own keys, those for features that Deepy lacks and that change what the weights compute.
_ARCHITECTURE_KEYS = {
    *(ModelConfig.model_fields.keys() - keys_with(Affects.INITIAL_WEIGHTS, Affects.DROPOUT)),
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


_BUFFERS = ("rotary_emb.", "position_embeddings.inv_freq", "sparse_attn.master_layout", "_extra_state")


def _unread_features(config: ModelConfig) -> list[str]:
    kinds = {kind for layer in config.layers for kind in (layer.mixer, layer.feed_forward)} - {ATTENTION, MLP}
    others = ["`pos_emb: rpe`"] * (config.pos_emb == "rpe") + ["a reward head"] * config.reward_head
    return [*(f"`{kind}` layers" for kind in sorted(kinds)), *others]


class NeoXCheckpoint:
    def __init__(self, folder: Path, fallback: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        """`fallback` stands in for a missing configs/ folder. `overrides` win over both."""
        self.folder, self.source = folder, str(folder)
        settings = saved_settings(folder, fallback, overrides)
        self._files = ModelFiles(folder, PickledFiles())
        self._run = build_leniently(settings, self._files.recorded, folder)
        if self._run.model.use_qk_layernorm:
            raise UserError(
                f"{self.folder} uses `use_qk_layernorm`. GPT-NeoX's norm is not Deepy's, which works on each head "
                "with separate gains for queries and keys, so these weights cannot be loaded."
            )
        if unread := _unread_features(self._run.model):
            raise UserError(
                f"{self.folder} has {unread[0]}. Deepy trains such a model from the same config, but does not read "
                "GPT-NeoX's weights of one."
            )
        self.config = self._with_stored_sizes(self._run.model)
        if self.config.sliding_window_width:
            self.config = self.config.model_copy(update={"sliding_window_excludes_self": True})
        self.settings: Mapping[str, Any] = self._run.to_flat() | self.config.model_dump(mode="json")
        self._specs = tensor_specs(self.config)
        self._keys = {name: find_key(name, self.config, self._files.shapes) for name in self._specs}
        self._check_tensors()
        # Without MLP biases, GPT-NeoX's parallel residual leaves attention out of each block's sum.
        self._lacks_attention = self.config.gpt_j_residual and not self.config.use_bias_in_mlp
        if self._lacks_attention:
            notice(
                f"GPT-NeoX trained {self.folder} without attention, as it does under `gpt_j_residual` without MLP "
                "biases. Attention's output weights are read as zeros, which gives the same logits"
            )
        self.progress = self._progress()

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return name in self._keys and (kind == WEIGHTS or (self._zero is not None and kind in self._zero.kinds))

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        key, zero = self._keys[name], self._zero
        ranks = range(self._files.tensor_ranks)
        shards = [zero.shard(key, rank, kind) if zero else self._files.shard(key, rank) for rank in ranks]
        tensor = merge(name, key, shards, self.config, kind == WEIGHTS)
        if self._lacks_attention and ".attention.out." in name:
            return torch.zeros_like(tensor)
        return tensor

    def tokenizer(self) -> Tokenizer | None:
        config = self._run.tokenizer
        needs = {"GPT2BPETokenizer": ("vocab_file", "merge_file"), "HFTokenizer": ("vocab_file",)}
        needs["SPMTokenizer"] = needs["HFTokenizer"]
        paths = {key: self._locate(getattr(config, key)) for key in needs.get(config.tokenizer_type, ())}
        return None if None in paths.values() else build_tokenizer(config.model_copy(update=paths))

    def _locate(self, file: str | None) -> str | None:
        """A relative path starts where the run was launched. A relative `save` tells where that was."""
        if file is None:
            return None
        run, save = self.folder.absolute().parent, Path(self._run.checkpoint.save or "").parts
        launched_in = [run.parents[len(save) - 1]] if 0 < len(save) < len(run.parts) else []
        starts = [*(start for start in launched_in if run.parts[-len(save) :] == save), Path()]
        return next((str(start / file) for start in starts if (start / file).exists()), None)

    def _with_stored_sizes(self, config: ModelConfig) -> ModelConfig:
        """GPT-NeoX's rules for the vocabulary and the MLP changed over time, so the tensors decide."""
        shapes, ranks = self._files.shapes, self._files.tensor_ranks
        embedding, down = (find_key(name, config, shapes) for name in ("embed.weight", "blocks.0.mlp.down.weight"))
        if missing := [key for key in (embedding, down) if len(shapes.get(key, ())) != 2]:
            raise UserError(f"{self.folder} has no matrix {missing[0]}. Is a layer_*-model_states.pt file missing?")
        update: dict[str, Any] = {"padded_vocab_size": shapes[embedding][0] * ranks}
        if ".mlp.w2." in down:  # the former `mlp_type: llama`
            if not config.gated and (config.activation not in GATED_FORMS or config.bias_gelu_fusion):
                raise UserError(
                    f"{self.folder} has a gated MLP with `activation: {config.activation}`. Deepy has none."
                )
            update["activation"] = GATED_FORMS.get(config.activation, config.activation)
            update["use_bias_in_mlp"] = down.replace(".weight", ".bias") in shapes
        config = config.model_copy(update=update)
        if config.mlp_width == shapes[down][1] * ranks:
            return config
        rule = {"intermediate_size": None, "expansion_factor": None, "mlp_multiple_of": 1}
        return config.model_copy(update={**rule, "ffn_hidden_size": shapes[down][1] * ranks})

    def _check_tensors(self) -> None:
        config, shapes, ranks = self.config, self._files.shapes, self._files.tensor_ranks
        unused = [*_BUFFERS, *["post_attention_layernorm."] * config.gpt_j_tied]
        stored = {key for key in shapes if not any(part in key for part in unused)}
        problems = [f"lacks {key}" for key in self._keys.values() if key not in shapes]
        problems += [f"also holds {key}" for key in sorted(stored - set(self._keys.values()))]
        for name, key in self._keys.items():
            if key in shapes and not self._merges_to_size(name, key):
                problems.append(f"has {key} in {ranks} shard(s) of shape {shapes[key]}, for {self._specs[name].shape}")
        if problems:
            more = f" ({len(problems) - 3} more differences)" if len(problems) > 3 else ""
            raise UserError(
                f"{self.folder} is not the model that its config describes: it {'; '.join(problems[:3])}{more}.\n"
                "Check that no file is missing, and that the config is the one it was trained with."
            )

    def _merges_to_size(self, name: str, key: str) -> bool:
        shards = [torch.empty(self._files.shapes[key], device="meta")] * self._files.tensor_ranks
        try:
            return merge(name, key, shards, self.config, weights=False).shape == self._specs[name].shape
        except (RuntimeError, IndexError):
            return False

    @cached_property
    def _zero(self) -> ZeroState | None:
        if not (files := optimizer_files(self.folder)):
            return None
        try:
            return ZeroState(self._files, files, set(self._keys.values()))
        except UserError as error:
            notice(f"only the weights of {self.folder} are used, not its optimizer files: {error}")
            return None

    def _progress(self) -> Progress | None:
        state, zero = self._files.state, self._zero
        step = state.get("iteration", state.get("global_steps"))
        if not isinstance(step, int):
            return None
        counted = state.get("global_samples", 0) // (state.get("global_steps") or 1)
        given = state["ds_config"].get("train_batch_size") if isinstance(state.get("ds_config"), dict) else None
        batch = given or counted or self._run.training.train_batch_size or 0
        skipped = state.get("skipped_steps", 0)
        return Progress(
            step=step,
            samples_consumed=step * batch,
            global_batch=batch,
            optimizer_steps=step - skipped if zero is None or zero.steps is None else zero.steps,
            skipped_steps=skipped,
            loss_scaler=zero.loss_scaler if zero else None,
        )
