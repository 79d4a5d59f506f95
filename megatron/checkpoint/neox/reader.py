"""A GPT-NeoX checkpoint as a StoredModel.

The config comes from the YAML files that GPT-NeoX copies into the checkpoint's configs/ folder. Keys that decide the
architecture are read strictly. Any other key that Deepy would refuse is dropped, since it does not affect the weights.
The tensors are then checked against that config, so a wrong or missing file is an error and never a different model.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from megatron.checkpoint.format import Progress
from megatron.checkpoint.neox.weights import ModelFiles, ZeroState, find_key, find_optimizer_files, merge_shards
from megatron.checkpoint.pickles import PickledFiles
from megatron.checkpoint.stored import WEIGHTS, tensor_specs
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

# The keys that change what the weights compute: the model's own, and those of features that Deepy lacks.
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
# Keys of earlier GPT-NeoX versions. Their effect shows in the tensors, or is not part of the model.
_RETIRED_KEYS = neox_keys.RETIRED_KEYS | {"attention_type"}
# Keys that GPT-NeoX also writes into the checkpoint itself, where they can be compared with the YAML files.
_RECORDED_KEYS = ("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
# Stored tensors with these in their key are not parameters.
_BUFFERS = ("rotary_emb.", "position_embeddings.inv_freq", "sparse_attn.master_layout", "_extra_state")
_TOKENIZER_FILE_KEYS = {
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "HFTokenizer": ("vocab_file",),
    "SPMTokenizer": ("vocab_file",),
}
_MAX_PROBLEMS_SHOWN = 3


class NeoXCheckpoint:
    """A `global_step<n>` folder of GPT-NeoX's. If it has ZeRO files, they give the fp32 weights and optimizer state."""

    # GPT-NeoX records neither.
    origin = None
    history = ()

    def __init__(self, folder: Path, fallback: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        """`fallback` has the keys to use if there is no configs/ folder. `overrides` take precedence over both."""
        self.folder = folder
        self.source = str(folder)
        settings = _read_saved_settings(folder, fallback, overrides)
        self._files = ModelFiles(folder, PickledFiles())
        self._run = _build_run_config(settings, self._files.recorded_args, folder)
        _validate_readable(self._run.model, folder)

        self.config = self._with_stored_sizes(self._run.model)
        if self.config.sliding_window_width:
            self.config = self.config.model_copy(update={"sliding_window_excludes_self": True})
        self.settings: Mapping[str, Any] = self._run.to_flat() | self.config.model_dump(mode="json")
        self._specs = tensor_specs(self.config)
        self._keys = {name: find_key(name, self.config, self._files.shapes) for name in self._specs}
        self._validate_tensors()

        # Without MLP biases, GPT-NeoX's parallel residual leaves attention out of each block's sum.
        self._skips_attention = self.config.gpt_j_residual and not self.config.use_bias_in_mlp
        if self._skips_attention:
            notice(
                f"GPT-NeoX trained {self.folder} without attention, as it does under `gpt_j_residual` without MLP "
                "biases. Attention's output weights are read as zeros, which gives the same logits"
            )
        self.progress = self._read_progress()

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        if name not in self._keys:
            return False
        return kind == WEIGHTS or (self._zero is not None and kind in self._zero.kinds)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        key = self._keys[name]
        tp_ranks = range(self._files.tp_size)
        if self._zero:
            shards = [self._zero.read_shard(key, tp_rank, kind) for tp_rank in tp_ranks]
        else:
            shards = [self._files.read_shard(key, tp_rank) for tp_rank in tp_ranks]
        tensor = merge_shards(name, key, shards, self.config, are_weights=kind == WEIGHTS)
        if self._skips_attention and ".attention.out." in name:
            return torch.zeros_like(tensor)
        return tensor

    def tokenizer(self) -> Tokenizer | None:
        config = self._run.tokenizer
        paths = {}
        for key in _TOKENIZER_FILE_KEYS.get(config.tokenizer_type, ()):
            paths[key] = self._find_run_file(getattr(config, key))
        if None in paths.values():
            return None
        return build_tokenizer(config.model_copy(update=paths))

    def _find_run_file(self, file: str | None) -> str | None:
        """Find a file that the config names, relative to where the run was launched or else to the current folder."""
        if file is None:
            return None
        # If the run's folder ends with the relative path in `save`, the part before that is the launch folder.
        run = self.folder.absolute().parent
        save_parts = Path(self._run.checkpoint.save or "").parts
        roots = [Path()]
        if 0 < len(save_parts) < len(run.parts) and run.parts[-len(save_parts) :] == save_parts:
            roots.insert(0, run.parents[len(save_parts) - 1])
        for root in roots:
            if (root / file).exists():
                return str(root / file)
        return None

    def _with_stored_sizes(self, config: ModelConfig) -> ModelConfig:
        """Take the vocabulary size and the MLP's form from the tensors, as GPT-NeoX's rules for them have changed."""
        shapes = self._files.shapes
        embedding_key = find_key("embed.weight", config, shapes)
        down_key = find_key("blocks.0.mlp.down.weight", config, shapes)
        for key in (embedding_key, down_key):
            if len(shapes.get(key, ())) != 2:
                raise UserError(f"{self.folder} has no matrix {key}. Is a layer_*-model_states.pt file missing?")

        update: dict[str, Any] = {"padded_vocab_size": shapes[embedding_key][0] * self._files.tp_size}
        if ".mlp.w2." in down_key:  # the former `mlp_type: llama`, which is gated whatever its activation
            if not config.gated and (config.activation not in GATED_FORMS or config.bias_gelu_fusion):
                raise UserError(
                    f"{self.folder} has a gated MLP with `activation: {config.activation}`. Deepy has none."
                )
            update["activation"] = GATED_FORMS.get(config.activation, config.activation)
            update["use_bias_in_mlp"] = down_key.replace(".weight", ".bias") in shapes
        config = config.model_copy(update=update)

        mlp_width = shapes[down_key][1] * self._files.tp_size
        if config.mlp_width == mlp_width:
            return config
        update = {
            "intermediate_size": None,
            "expansion_factor": None,
            "mlp_multiple_of": 1,
            "ffn_hidden_size": mlp_width,
        }
        return config.model_copy(update=update)

    def _validate_tensors(self) -> None:
        """Require exactly the tensors that the config implies, with the right shapes."""
        shapes = self._files.shapes
        ignored = list(_BUFFERS)
        if self.config.gpt_j_tied:
            ignored.append("post_attention_layernorm.")
        needed = set(self._keys.values())

        problems = [f"lacks {key}" for key in self._keys.values() if key not in shapes]
        for key in sorted(shapes.keys() - needed):
            if not any(part in key for part in ignored):
                problems.append(f"also holds {key}")
        for name, key in self._keys.items():
            if key in shapes and not self._merges_to_expected_shape(name, key):
                expected = self._specs[name].shape
                problems.append(f"has {key} in {self._files.tp_size} shard(s) of shape {shapes[key]}, for {expected}")
        if not problems:
            return
        summary = "; ".join(problems[:_MAX_PROBLEMS_SHOWN])
        if len(problems) > _MAX_PROBLEMS_SHOWN:
            summary += f" ({len(problems) - _MAX_PROBLEMS_SHOWN} more differences)"
        raise UserError(
            f"{self.folder} is not the model that its config describes: it {summary}.\n"
            "Check that no file is missing, and that the config is the one it was trained with."
        )

    def _merges_to_expected_shape(self, name: str, key: str) -> bool:
        shards = [torch.empty(self._files.shapes[key], device="meta")] * self._files.tp_size
        try:
            return merge_shards(name, key, shards, self.config, are_weights=False).shape == self._specs[name].shape
        except (RuntimeError, IndexError):
            return False

    @cached_property
    def _zero(self) -> ZeroState | None:
        files = find_optimizer_files(self.folder)
        if not files:
            return None
        try:
            return ZeroState(self._files, files, set(self._keys.values()))
        except UserError as error:
            notice(f"only the weights of {self.folder} are used, not its optimizer files: {error}")
            return None

    def _read_progress(self) -> Progress | None:
        state = self._files.state
        zero = self._zero
        step = state.get("iteration", state.get("global_steps"))
        if not isinstance(step, int):
            return None

        deepspeed_config = state.get("ds_config")
        configured_batch = None
        if isinstance(deepspeed_config, dict):
            configured_batch = deepspeed_config.get("train_batch_size")
        counted_batch = state.get("global_samples", 0) // (state.get("global_steps") or 1)
        global_batch = configured_batch or counted_batch or self._run.training.train_batch_size or 0
        skipped_steps = state.get("skipped_steps", 0)
        optimizer_steps = step - skipped_steps
        if zero and zero.optimizer_steps is not None:
            optimizer_steps = zero.optimizer_steps
        return Progress(
            step=step,
            samples_consumed=step * global_batch,
            global_batch=global_batch,
            optimizer_steps=optimizer_steps,
            skipped_steps=skipped_steps,
            loss_scaler=zero.loss_scaler if zero else None,
        )


def _validate_readable(config: ModelConfig, folder: Path) -> None:
    """Refuse the features whose GPT-NeoX weights Deepy does not convert."""
    if config.use_qk_layernorm:
        raise UserError(
            f"{folder} uses `use_qk_layernorm`. GPT-NeoX's norm is not Deepy's, which works on each head "
            "with separate norm weights for queries and keys, so these weights cannot be loaded."
        )
    kinds: set[str] = set()
    for layer in config.layers:
        kinds.update((layer.mixer, layer.feed_forward))
    features = [f"`{kind}` layers" for kind in sorted(kinds - {ATTENTION, MLP})]
    if config.pos_emb == "rpe":
        features.append("`pos_emb: rpe`")
    if config.reward_head:
        features.append("a reward head")
    if features:
        raise UserError(
            f"{folder} has {features[0]}. Deepy trains such a model from the same config, but does not read "
            "GPT-NeoX's weights of one."
        )


def _read_saved_settings(folder: Path, fallback: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    """Merge the files in the checkpoint's configs/ folder, or else take `fallback`, and apply `overrides`."""
    paths = [path for path in sorted(folder.glob("configs/*")) if path.suffix in (".yml", ".yaml", ".json")]
    if not (paths or "num_layers" in fallback or overrides):
        raise UserError(
            f"{folder} is a GPT-NeoX checkpoint without a configs/ folder, so its architecture is unknown.\n"
            f"Copy the YAML files that it was trained with to {folder}/configs/, or give export a --config_file."
        )
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    must_agree = _ARCHITECTURE_KEYS - overrides.keys()
    for path in paths:
        file = _read_saved_file(path)
        for key in file.values.keys() & values.keys() & must_agree:
            if file.values[key] != values[key]:
                raise UserError(f"{origins[key]} and {file.origins[key]} disagree on `{key}`. Remove the wrong one.")
        values |= file.values
        origins |= file.origins
    if not paths:
        values = dict(fallback)
    origins = {key: origin for key, origin in origins.items() if key not in overrides}
    return Settings(overlay(overrides, values, frozenset()), origins, {})


def _read_saved_file(path: Path) -> Settings:
    """Read one YAML file. If Deepy's loader refuses it, read it as GPT-NeoX did: the last duplicate key wins."""
    try:
        return read_settings([str(path)])
    except UserError as error:
        try:
            values = {key.replace("-", "_"): value for key, value in yaml.safe_load(path.read_bytes()).items()}
        except (yaml.YAMLError, OSError, AttributeError, ValueError, RecursionError):
            raise error from None
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(path.read_bytes())):
            raise  # aliases can expand without bound, and only Deepy's loader guards against that
        return Settings(values, dict.fromkeys(values, str(path)), {})


def _build_run_config(settings: Settings, recorded_args: Mapping[str, Any], folder: Path) -> RunConfig:
    """Build the config from the architecture's keys, which must be valid, and as many other keys as Deepy accepts."""
    values = {key: recorded_args[key] for key in (*_RECORDED_KEYS, "tokenizer_type") if key in recorded_args}
    values |= settings.values
    accepted = {key: value for key, value in values.items() if key in _ARCHITECTURE_KEYS}
    try:
        config, _ = build_config(Settings(accepted, settings.origins, {}))
    except UserError as error:
        raise UserError(f"the model in {folder} cannot be loaded: {error}") from None
    for key in _RECORDED_KEYS:
        if recorded_args.get(key) not in (None, getattr(config.model, key)):
            raise UserError(
                f"{folder} was saved with `{key}: {show(recorded_args[key])}`, and its config says "
                f"{show(values[key])}. Use the config that it was trained with."
            )

    with suppress(UserError):
        return build_config(values)[0]
    unknown = values.keys() - KEYS.keys() - neox_keys.ALL_KEYS - _RETIRED_KEYS
    if unknown:
        notice(f"{folder} has keys that Deepy does not know, and takes to be no part of the model: {sorted(unknown)}")
    # Add the other keys one at a time. A key may be valid only together with a later one, so it takes two passes.
    for _ in range(2):
        for key, value in values.items():
            if key not in accepted:
                with suppress(UserError):
                    config = build_config({**accepted, key: value})[0]
                    accepted[key] = value
    return config
