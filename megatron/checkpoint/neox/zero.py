"""Master weights and optimizer state, from the flat slices that each data-parallel rank saved under ZeRO 1 or 2."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.checkpoint.neox.files import ModelFiles, bare_key
from megatron.checkpoint.stored import WEIGHTS
from megatron.messages import UserError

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
