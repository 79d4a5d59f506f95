"""Finds the tensors in a GPT-NeoX checkpoint, and merges their tensor-parallel and ZeRO shards.

GPT-NeoX saves a sequence of numbered modules: 0 is the embedding, block i is i + 2, the final norm is num_layers + 3,
and the head is num_layers + 4. A *key* here is a module's number and a parameter's name in it, as in
`2.attention.dense.weight`. The files are DeepSpeed's pickles:

    mp_rank_<rank>_model_states.pt                     the training state, and all weights unless pipelined
    layer_<module>-model_<tp rank>-model_states.pt     one module's weights, if pipelined
    zero_pp_rank_<dp rank>_mp_rank_<rank>_optim_states.pt
                                                       flat partitions of the fp32 weights and the optimizer state
"""

import math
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
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(?P<data_rank>\d+)_mp_rank_(?P<model_rank>\d+)_optim_states\.pt")

# GPT-NeoX's names for each of Deepy's modules: the current one first, then those of earlier versions.
_MODULE_NAMES = {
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
_NORM_WEIGHT_NAMES = {"rmsnorm": "scale", "scalenorm": "g"}
_OPTIMIZER_KINDS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def is_neox_folder(folder: Path) -> bool:
    return any(folder.glob("*model_states.pt"))


def find_key(name: str, config: ModelConfig, keys: Collection[str]) -> str:
    """Return the key among `keys` for Deepy's tensor `name`. If there is none, return the current version's key."""
    layer, module, parameter = parse_tensor_name(name)
    if layer is not None:
        number = layer + 2
    elif module == "final_norm":
        number = config.num_layers + 3
    elif module == "head":
        number = config.num_layers + 4
    else:
        number = 0
    parameters = [parameter]
    if module.endswith("_norm") and config.norm in _NORM_WEIGHT_NAMES:
        parameters.insert(0, _NORM_WEIGHT_NAMES[config.norm])

    candidates = [f"{number}.{neox_module}.{leaf}" for neox_module in _MODULE_NAMES[module] for leaf in parameters]
    for key in candidates:
        if key in keys:
            return key
    return candidates[0]


def merge_shards(name: str, key: str, shards: Sequence[Tensor], config: ModelConfig, are_weights: bool) -> Tensor:
    """Merge the tensor-parallel shards of `key`, weights or optimizer state, into Deepy's tensor `name`."""
    _, module, parameter = parse_tensor_name(name)
    if module == "positions" or module.endswith("_norm"):  # replicated
        return shards[0]

    if module in ("attention.out", "mlp.down"):  # row-parallel
        if parameter == "weight":
            return _concatenate(shards, 1)
        # Under the parallel residual, each rank adds its own bias before the all-reduce, so the biases add up. All of
        # them get the same gradient, so the optimizer state does not.
        if config.gpt_j_residual and are_weights and len(shards) > 1:
            return torch.stack(list(shards)).float().sum(0)
        return shards[0]

    if module == "attention.qkv" and config.kv_heads < config.num_attention_heads:
        shards = [_group_by_kv_head(shard, config, len(shards)) for shard in shards]
    if module in ("mlp.up", "mlp.gate") and config.gated and ".mlp.w" not in key:
        # Each shard is fused as [up; gate]. Only the former `mlp_type: llama` has separate matrices, w1 and w3.
        half = 1 if module == "mlp.gate" else 0
        shards = [shard.chunk(2)[half] for shard in shards]
    return _concatenate(shards, 0)


class ModelFiles:
    """The `*model_states.pt` files of a checkpoint, pipelined or not."""

    def __init__(self, folder: Path, pickles: PickledFiles) -> None:
        self.folder = folder
        self.pickles = pickles
        if any(folder.glob("*zero_pp_rank_*_model_states.pt")):
            raise UserError(f"{folder} was saved by ZeRO stage 3, which Deepy does not read. It reads stages 0 to 2.")
        module_numbers = set()
        layer_file_ranks = set()
        state_file_ranks = set()
        for path in folder.iterdir():
            if match := _LAYER_FILE.fullmatch(path.name):
                module_numbers.add(int(match[1]))
                layer_file_ranks.add(int(match[2]))
            elif match := _STATE_FILE.fullmatch(path.name):
                state_file_ranks.add(int(match[1]))
        self._is_pipelined = bool(module_numbers)

        state = {}
        # Published pipelined weights sometimes come without the `mp_rank` files.
        if state_file_ranks or not self._is_pipelined:
            state = pickles.load(self._state_file(0))
        self.state = {key: value for key, value in state.items() if key not in ("module", "optimizer")}
        """The step counters, and DeepSpeed's config."""
        self.recorded_args: Mapping[str, Any] = state["args"] if isinstance(state.get("args"), dict) else {}
        """The few arguments that GPT-NeoX writes into the checkpoint itself."""
        ranks = layer_file_ranks or state_file_ranks
        self.tp_size: int = self.recorded_args.get("model_parallel_size") or max(ranks) + 1
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of the first tensor-parallel rank's shard, by key."""
        for number in sorted(module_numbers or {0}):
            self.shapes |= {key: tuple(tensor.shape) for key, tensor in self._mapped_tensors(number, 0).items()}

    def read_shard(self, key: str, tp_rank: int) -> Tensor:
        number = int(key.partition(".")[0])
        tensor = self._mapped_tensors(number, tp_rank).get(key)
        if tensor is None or tensor.shape != self.shapes[key]:
            raise UserError(f"{self._file(number, tp_rank)} does not hold {key} as the first tensor rank's file does.")
        return self.pickles.copy(tensor)

    def _state_file(self, rank: int) -> Path:
        return self.folder / f"mp_rank_{rank:02d}_model_states.pt"

    def _file(self, number: int, tp_rank: int) -> Path:
        if self._is_pipelined:
            return self.folder / f"layer_{number:02d}-model_{tp_rank:02d}-model_states.pt"
        return self._state_file(tp_rank)

    def _mapped_tensors(self, number: int, tp_rank: int) -> dict[str, Tensor]:
        """Return, by key, the tensors of the file that holds module `number`."""
        content = self.pickles.load(self._file(number, tp_rank))
        if self._is_pipelined:
            return {f"{number}.{name}": value for name, value in content.items() if isinstance(value, Tensor)}
        if not isinstance(content.get("module"), dict):
            raise UserError(f"{self.folder} lacks the layer_*-model_states.pt files that hold its weights.")
        return {_to_key(name): value for name, value in content["module"].items() if isinstance(value, Tensor)}


def find_optimizer_files(folder: Path) -> dict[int, list[Path]]:
    """Return the ZeRO files of each model-parallel rank, ordered by data-parallel rank."""
    found = []
    for path in folder.iterdir():
        match = _OPTIMIZER_FILE.fullmatch(path.name)
        if match:
            found.append((int(match["model_rank"]), int(match["data_rank"]), path))
    files = defaultdict(list)
    for model_rank, _, path in sorted(found):
        files[model_rank].append(path)
    return files


class _Fragment(NamedTuple):
    """The part of a parameter that lies in one data-parallel rank's flat partition of a parameter group."""

    file: Path
    group: int
    start: int
    length: int


class ZeroState:
    """The fp32 master weights and the optimizer state of a checkpoint saved under ZeRO-1 or ZeRO-2."""

    def __init__(self, model: ModelFiles, files: dict[int, list[Path]], keys: set[str]) -> None:
        """Raise UserError unless `files` cover all of `keys` on every tensor-parallel rank."""
        self._model = model
        self._fragments: dict[tuple[str, int], list[_Fragment]] = {}  # by key and tensor-parallel rank
        try:
            for model_rank, paths in files.items():
                for key, fragments in self._find_fragments(paths).items():
                    # Two pipeline stages hold equal copies of a tied embedding. The first is used.
                    self._fragments.setdefault((key, model_rank % model.tp_size), fragments)
            first_file = self._load(files[min(files)][0])
            self.kinds = _stored_kinds(first_file)
            self.optimizer_steps = _read_optimizer_steps(first_file)
            self.loss_scaler = _read_loss_scaler(first_file)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise UserError(f"they are in a layout that Deepy does not read ({error!r})") from None

        for key in sorted(keys):
            for tp_rank in range(model.tp_size):
                covered = sum(fragment.length for fragment in self._fragments.get((key, tp_rank), ()))
                if covered != math.prod(model.shapes[key]):
                    raise UserError(f"those of some ranks are missing, with a part of {key}")

    def read_shard(self, key: str, tp_rank: int, kind: str) -> Tensor:
        """Reassemble one tensor-parallel shard from the partitions of the data-parallel ranks."""
        parts = []
        for file, group, start, length in self._fragments[key, tp_rank]:
            content = self._load(file)
            if kind == WEIGHTS:
                partition = content["single_partition_of_fp32_groups"][group]
            else:
                partition = _group_states(content)[group][kind]
            if start + length > partition.numel():
                raise UserError(f"{file} is damaged: its {kind} end before {key} does.")
            parts.append(self._model.pickles.copy(partition[start : start + length]))
        return _concatenate(parts, 0).view(self._model.shapes[key])

    def _load(self, path: Path) -> dict[str, Any]:
        return self._model.pickles.load(path)["optimizer_state_dict"]

    def _find_fragments(self, paths: list[Path]) -> dict[str, list[_Fragment]]:
        fragments = defaultdict(list)
        for path in paths:
            for group, addresses in enumerate(self._load(path)["param_slice_mappings"]):
                for name, address in addresses.items():
                    fragments[_to_key(name)].append(_Fragment(path, group, address.start, address.numel))
        return fragments


def _group_states(content: dict[str, Any]) -> Any:
    """Return the optimizer's state by parameter group. DeepSpeed's `elastic_checkpoint` saves only this list."""
    optimizer = content["base_optimizer_state"]
    return optimizer["state"] if isinstance(optimizer, dict) else optimizer


def _first_group_state(content: dict[str, Any]) -> dict[str, Any]:
    states = _group_states(content)
    return states[0] if states else {}


def _stored_kinds(content: dict[str, Any]) -> set[str]:
    state = _first_group_state(content)
    return {WEIGHTS, *(kind for kind in _OPTIMIZER_KINDS if isinstance(state.get(kind), Tensor))}


def _read_optimizer_steps(content: dict[str, Any]) -> int | None:
    """Return the step counter, which apex's Adam keeps in the parameter group, and other optimizers in the state."""
    optimizer = content["base_optimizer_state"]
    group_steps = None
    if isinstance(optimizer, dict):
        group_steps = optimizer["param_groups"][0].get("step")
    steps = _first_group_state(content).get("step", group_steps)
    return None if steps is None else int(steps)


def _read_loss_scaler(content: dict[str, Any]) -> dict[str, float] | None:
    if not content.get("dynamic_loss_scale"):
        return None
    scaler = vars(content["loss_scaler"])
    return {field: scaler[field] for field in _LOSS_SCALER_FIELDS if field in scaler} or None


def _to_key(name: str) -> str:
    """Return the key for a parameter's name in the state dict of a sequential or a pipelined model."""
    name = name.removeprefix("module.").removeprefix("sequential.")
    return re.sub(r"^tied_modules\.embed\.", "0.", name)


def _group_by_kv_head(shard: Tensor, config: ModelConfig, tp_size: int) -> Tensor:
    """Convert a GQA shard, which holds its query heads, then its key heads, then its value heads, to Deepy's layout."""
    kv_heads = config.kv_heads // tp_size
    query_rows = config.num_attention_heads // tp_size * config.qk_head_dim
    kv_rows = kv_heads * config.qk_head_dim
    query, key, value = shard.split([query_rows, kv_rows, kv_rows])
    return group_qkv(query, key, value, kv_heads)


def _concatenate(shards: Sequence[Tensor], dim: int) -> Tensor:
    """Like `torch.cat`, but without a copy if there is only one shard."""
    if len(shards) == 1:
        return shards[0]
    return torch.cat(list(shards), dim)
