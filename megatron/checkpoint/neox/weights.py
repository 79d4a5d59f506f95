"""Finds each tensor shard in the model files of a GPT-NeoX checkpoint, in either pipeline layout.

Where each of Deepy's tensors lies in a GPT-NeoX checkpoint, and how its tensor-parallel shards are merged.

Master weights and optimizer state, from the flat slices that each data-parallel rank saved under ZeRO 1 or 2.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.checkpoint.pickles import PickledFiles
from megatron.checkpoint.stored import WEIGHTS, group_qkv, parse_tensor_name
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError

_LAYER_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
_STATE_FILE = re.compile(r"mp_rank_(\d+)_model_states\.pt")


def is_neox_folder(folder: Path) -> bool:
    return any(folder.glob("*model_states.pt"))


def bare_key(key: str) -> str:
    """`<module number>.<key>`, from any of the spellings of the flat and pipelined models."""
    return re.sub(r"^tied_modules\.embed\.", "0.", key.removeprefix("module.").removeprefix("sequential."))


class ModelFiles:
    def __init__(self, folder: Path, pickles: PickledFiles) -> None:
        self.folder, self.pickles = folder, pickles
        if any(folder.glob("*zero_pp_rank_*_model_states.pt")):
            raise UserError(f"{folder} was saved by ZeRO stage 3, which Deepy does not read. It reads stages 0 to 2.")
        names = [path.name for path in folder.iterdir()]
        layers = [(int(match[1]), int(match[2])) for match in map(_LAYER_FILE.fullmatch, names) if match]
        self.state_ranks = sorted(int(match[1]) for match in map(_STATE_FILE.fullmatch, names) if match)
        self.pipelined = bool(layers)
        # Published weights sometimes come without the `mp_rank` files.
        state = pickles.load(self.state_file(0)) if self.state_ranks or not layers else {}
        self.state = {key: value for key, value in state.items() if key not in ("module", "optimizer")}
        self.recorded: Mapping[str, Any] = state["args"] if isinstance(state.get("args"), dict) else {}
        ranks = [rank for _, rank in layers] or self.state_ranks
        self.tensor_ranks: int = self.recorded.get("model_parallel_size") or max(ranks) + 1
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the first tensor rank's shards, by bare key."""
        for number in sorted({number for number, _ in layers} or {0}):
            self.shapes |= {key: tuple(tensor.shape) for key, tensor in self._tensors(number, 0).items()}

    def state_file(self, rank: int) -> Path:
        return self.folder / f"mp_rank_{rank:02d}_model_states.pt"

    def shard(self, key: str, rank: int) -> Tensor:
        number = int(key.partition(".")[0])
        tensor = self._tensors(number, rank).get(key)
        if tensor is None or tensor.shape != self.shapes[key]:
            raise UserError(f"{self._file(number, rank)} does not hold {key} as the first tensor rank's file does.")
        return self.pickles.copy(tensor)

    def _file(self, number: int, rank: int) -> Path:
        if self.pipelined:
            return self.folder / f"layer_{number:02d}-model_{rank:02d}-model_states.pt"
        return self.state_file(rank)

    def _tensors(self, number: int, rank: int) -> dict[str, Tensor]:
        content = self.pickles.load(self._file(number, rank))
        if self.pipelined:
            return {f"{number}.{key}": value for key, value in content.items() if isinstance(value, Tensor)}
        if not isinstance(content.get("module"), dict):
            raise UserError(f"{self.folder} lacks the layer_*-model_states.pt files that hold its weights.")
        return {bare_key(key): value for key, value in content["module"].items() if isinstance(value, Tensor)}


# Today's name first, then those of earlier versions.
_MODULES = {
    "embed": ("word_embeddings",),
    "positions": ("position_embeddings",),
    "attention_norm": ("input_layernorm",),
    "attention.qkv": ("attention.query_key_value",),
    "attention.out": ("attention.dense",),
    "mlp_norm": ("post_attention_layernorm",),
    "mlp.gate": ("mlp.linear1", "mlp.dense_h_to_4h", "mlp.w1"),
    "mlp.up": ("mlp.linear1", "mlp.dense_h_to_4h", "mlp.w3"),
    "mlp.down": ("mlp.linear2", "mlp.dense_4h_to_h", "mlp.w2"),
    "final_norm": ("norm",),
    "head": ("final_linear",),
}
_GAINS = {"rmsnorm": "scale", "scalenorm": "g"}


def find_key(name: str, config: ModelConfig, keys: Collection[str]) -> str:
    """The spelling that is among `keys`, or else today's."""
    layer, module, kind = parse_tensor_name(name)
    outside = {"final_norm": config.num_layers + 3, "head": config.num_layers + 4}
    number = outside.get(module, 0) if layer is None else layer + 2
    kinds = [_GAINS.get(config.norm, kind), kind] if module.endswith("_norm") else [kind]
    spellings = [f"{number}.{theirs}.{attribute}" for theirs in _MODULES[module] for attribute in kinds]
    return next((key for key in spellings if key in keys), spellings[0])


def merge(name: str, key: str, shards: Sequence[Tensor], config: ModelConfig, weights: bool) -> Tensor:
    """`weights` is false for optimizer state."""
    _, module, kind = parse_tensor_name(name)
    if module == "positions" or module.endswith("_norm"):
        return shards[0]
    if module in ("attention.out", "mlp.down"):
        if kind == "weight":
            return _join(shards, 1)
        # With the parallel residual each rank adds its own bias before the reduction. All see one gradient.
        summed = config.gpt_j_residual and weights and len(shards) > 1
        return torch.stack(list(shards)).float().sum(0) if summed else shards[0]
    if module == "attention.qkv" and config.kv_heads < config.num_attention_heads:
        shards = [_group_by_kv_head(shard, config, len(shards)) for shard in shards]
    if module in ("mlp.up", "mlp.gate") and config.gated and ".mlp.w" not in key:
        shards = [shard.chunk(2)[module == "mlp.gate"] for shard in shards]
    return _join(shards, 0)


def _group_by_kv_head(shard: Tensor, config: ModelConfig, ranks: int) -> Tensor:
    """A shard with grouped-query attention holds its query heads, then its key heads, then its value heads."""
    heads, kv_heads = config.num_attention_heads // ranks, config.kv_heads // ranks
    query, key, value = shard.split([count * config.qk_head_dim for count in (heads, kv_heads, kv_heads)])
    return group_qkv(query, key, value, kv_heads)


def _join(shards: Sequence[Tensor], dim: int) -> Tensor:
    return shards[0] if len(shards) == 1 else torch.cat(list(shards), dim)


_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_STATE_KINDS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Fragment(NamedTuple):
    file: Path
    group: int
    start: int
    length: int


def optimizer_files(folder: Path) -> dict[int, list[Path]]:
    """By model-parallel rank, in the order of the data-parallel ranks."""
    found = [(int(match[2]), int(match[1]), path) for path in folder.iterdir() if (match := _FILE.fullmatch(path.name))]
    files = defaultdict(list)
    for model_rank, _, path in sorted(found):
        files[model_rank].append(path)
    return files


class ZeroState:
    def __init__(self, model: ModelFiles, files: dict[int, list[Path]], keys: set[str]) -> None:
        """Raises UserError unless the files cover each of `keys` on every tensor rank."""
        self.model = model
        self.fragments: dict[tuple[str, int], list[_Fragment]] = {}
        try:
            for model_rank, paths in files.items():
                # A tied embedding is on two pipeline stages, alike. The first is kept.
                for key, fragments in self._fragments(paths).items():
                    self.fragments.setdefault((key, model_rank % model.tensor_ranks), fragments)
            self._read_counters(self._content(files[min(files)][0]))
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UserError(f"they are in a layout that Deepy does not read ({error!r})") from None
        for key in sorted(keys):
            for rank in range(model.tensor_ranks):
                covered = sum(fragment.length for fragment in self.fragments.get((key, rank), ()))
                if covered != torch.Size(model.shapes[key]).numel():
                    raise UserError(f"those of some ranks are missing, with a part of {key}")

    def shard(self, key: str, rank: int, kind: str) -> Tensor:
        parts = []
        for file, group, start, length in self.fragments[key, rank]:
            content = self._content(file)
            if kind == WEIGHTS:
                flat = content["single_partition_of_fp32_groups"][group]
            else:
                flat = _group_states(content)[group][kind]
            if start + length > flat.numel():
                raise UserError(f"{file} is damaged: its {kind} end before {key} does.")
            parts.append(self.model.pickles.copy(flat[start : start + length]))
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(self.model.shapes[key])

    def _content(self, path: Path) -> dict[str, Any]:
        return self.model.pickles.load(path)["optimizer_state_dict"]

    def _fragments(self, paths: list[Path]) -> dict[str, list[_Fragment]]:
        fragments = defaultdict(list)
        for path in paths:
            for group, addresses in enumerate(self._content(path)["param_slice_mappings"]):
                for key, address in addresses.items():
                    fragments[bare_key(key)].append(_Fragment(path, group, address.start, address.numel))
        return fragments

    def _read_counters(self, content: dict[str, Any]) -> None:
        states = _group_states(content)
        state = states[0] if states else {}
        self.kinds = {WEIGHTS, *(kind for kind in _STATE_KINDS if isinstance(state.get(kind), Tensor))}
        base = content["base_optimizer_state"]
        # apex's Adam counts in the parameter group, the others beside the moments.
        steps = state.get("step", base["param_groups"][0].get("step") if isinstance(base, dict) else None)
        self.steps = None if steps is None else int(steps)
        scaler = vars(content["loss_scaler"]) if content.get("dynamic_loss_scale") else {}
        self.loss_scaler = {field: scaler[field] for field in _SCALER_FIELDS if field in scaler} or None


def _group_states(content: dict[str, Any]) -> Any:
    """Indexed by group. DeepSpeed's `elastic_checkpoint` saves a list of them, and no parameter groups."""
    base = content["base_optimizer_state"]
    return base["state"] if isinstance(base, dict) else base
