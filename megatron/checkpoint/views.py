"""Stored models seen with their adapters merged in, with the new weights that tuning adds, or as before tuning.

The rows of tokens that a stored model has never seen: making them, and finding those that it has.

Upcycling: a dense model read as a mixture of experts, each of which starts as the MLP that it replaces.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, View, tensor_specs
from megatron.config.architecture import expert_layers
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.config.schema.objectives import REFERENCE_MODEL, objective_spec
from megatron.model import LanguageModel
from megatron.model.init import initial_tensor
from megatron.model.lora import LoRAAdapter, find_adapters
from megatron.tokenizer.base import Tokenizer


class _Merged(View):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored, stored.config.without_adapters())
        self._adapters: dict[str, LoRAAdapter] | None = None

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if name in ("embed.weight", "head.weight") and kind == WEIGHTS:
            return with_token_rows(self.stored, name)
        if self._adapters is None:  # not at once, since building a user's own layers needs their leave
            self._adapters = find_adapters(LanguageModel(self.stored.config))
        if (adapter := self._adapters.get(name)) is None or kind != WEIGHTS:
            return self.stored.read(name, kind)
        a, b = read_factors(self.stored, adapter)
        return self.stored.read(name).addmm(b, a, alpha=adapter.scale)


class WithNewWeights(View):
    """Adapters and a reward model's score start as they would in a new model."""

    def __init__(self, stored: StoredModel, config: ModelConfig, seed: int) -> None:
        super().__init__(stored, config)
        model = LanguageModel(self.config)
        self._draw = model.initial_weights(seed)
        is_new = {"score.weight"} if not stored.config.reward_head else set()
        self._new = {name: spec for name, spec in model.shard_specs().items() if ".adapter." in name or name in is_new}

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS if name in self._new else self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self._draw(name, self._new[name]) if name in self._new else self.stored.read(name, kind)


class WithMoreTokenRows(View):
    """A run that goes on with more `trainable_token_ids`. The new offsets, and their optimizer state, start at zero."""

    def __init__(self, stored: StoredModel, ids: tuple[int, ...]) -> None:
        super().__init__(stored, stored.config.model_copy(update={"trainable_token_ids": ids}))
        self._count = len(ids)
        self._earlier = torch.searchsorted(torch.tensor(ids), torch.tensor(stored.config.trainable_token_ids or []))

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind != REFERENCE if name.endswith(TOKEN_ROWS) else self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if not name.endswith(TOKEN_ROWS):
            return self.stored.read(name, kind)
        rows = torch.zeros(self._count, self.config.hidden_size)
        if self.stored.has(name, kind):
            rows[self._earlier] = self.stored.read(name, kind)
        return rows


class AsReference(View):
    """The model that a DPO or KTO run started as."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored, stored.config.without_adapters())

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self.stored.read(name, REFERENCE if self.stored.has(name, REFERENCE) else kind)


def has_lost_reference(stored: StoredModel) -> bool:
    """Whether it has been trained against a reference that it does not hold."""
    objective = objective_spec(stored.settings.get("train_impl"))
    if REFERENCE_MODEL not in objective.frozen_models or stored.config.lora_rank:
        return False
    if not isinstance(stored, DeepyCheckpoint):
        return True
    trained = [name for name in stored.manifest.tensors if ".adapter." not in name and not stored.config.freezes(name)]
    return bool(trained) and not any(stored.has(name, REFERENCE) for name in stored.manifest.tensors)


def merge_adapters(stored: StoredModel) -> StoredModel:
    """The same function with no adapters."""
    return _Merged(stored) if stored.config.has_adapters else stored


def with_token_rows(stored: StoredModel, name: str) -> Tensor:
    """The embedding or the head, with the offsets of `trainable_token_ids` added."""
    matrix = stored.read(name)
    if not (ids := stored.config.trainable_token_ids):
        return matrix
    offsets = stored.read(name.removesuffix(".weight") + TOKEN_ROWS)
    return matrix.float().index_add(0, torch.tensor(ids), offsets)


def read_factors(stored: StoredModel, adapter: LoRAAdapter) -> tuple[Tensor, Tensor]:
    return adapter.factors({name: stored.read(f"{adapter.name}.adapter.{name}") for name in adapter.shard_specs})


VOCAB_TENSORS = ("embed.weight", "head.weight", "head.bias")
_ROWS_AT_ONCE = 4096
# SmolLM2-135M's <|im_end|> has a twin at 0.999, and at 0.969 once it has been tuned to chat.
_TWIN_COSINE = 0.99
_VANISHED_NORM = 0.1  # of the median


class WithResizedVocab(View):
    """A StoredModel with `rows` rows. Those of `new_ids`, and any new padding, are the mean of the trained ones.

    A new token's logit is then the mean of the others', so it takes hardly any probability from them.
    """

    def __init__(self, stored: StoredModel, tokenizer: Tokenizer, new_ids: Sequence[int], rows: int) -> None:
        super().__init__(stored, stored.config.model_copy(update={"padded_vocab_size": rows}))
        self._tokenizer, before = tokenizer, stored.config.vocab_rows
        self.new_ids = new_ids
        self._new = torch.arange(rows) >= before
        self._new[list(new_ids)] = True
        self._trained = (~self._new[: tokenizer.vocab_size]).nonzero()[:, 0]

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        old = self.stored.read(name, kind)
        if name not in VOCAB_TENSORS or len(old) != self.stored.config.vocab_rows:
            return old
        grown = old.new_empty(len(self._new), *old.shape[1:])
        grown[: len(old)] = old
        if kind in (WEIGHTS, REFERENCE, "exp_avg_sq"):  # a second moment of 0 would make the first steps far too long
            total = torch.stack([old[ids].double().sum(0) for ids in self._trained.split(_ROWS_AT_ONCE)]).sum(0)
            grown[self._new] = (total / len(self._trained)).to(old.dtype)
        else:
            grown[self._new] = 0
        return grown

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer


def find_untrained_ids(stored: StoredModel, candidates: Sequence[int]) -> set[int]:
    """The candidates whose rows look as if they had never been in the model's data.

    Training treats all such tokens alike. In a head their rows end up as twins, and in an embedding of its own they
    decay to nothing. A row that was added later lies at the mean of the others.
    """
    ids = torch.tensor(candidates)
    untrained = torch.zeros(len(ids), dtype=torch.bool)
    for name in filter(stored.has, ("embed.weight", "head.weight")):
        rows = stored.read(name).to(torch.float32, copy=True)
        untrained |= _have_vanished(rows, ids)
        rows -= rows.mean(0)  # all rows of a head may share one large component
        untrained |= _have_vanished(rows, ids)
        F.normalize(rows, out=rows)
        cosines = rows[ids] @ rows.T
        cosines[torch.arange(len(ids)), ids] = 0
        untrained |= cosines.amax(1) > _TWIN_COSINE
    return set(ids[untrained].tolist())


def _have_vanished(rows: Tensor, ids: Tensor) -> Tensor:
    norms = rows.norm(dim=1)
    return norms[ids] < _VANISHED_NORM * norms.median()


class Upcycled(View):
    """Routers and shared experts are new, and a shared expert adds nothing at first."""

    def __init__(self, dense: StoredModel, config: ModelConfig, seed: int) -> None:
        super().__init__(dense, config.model_copy(update={"padded_vocab_size": dense.config.vocab_rows}))
        self._seed = seed
        mixtures = tuple(f"blocks.{layer}.mlp." for layer in expert_layers(config))
        self._new = {name: spec for name, spec in tensor_specs(self.config).items() if name.startswith(mixtures)}

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and (name in self._new or self.stored.has(name))

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if (spec := self._new.get(name)) is None:
            return self.stored.read(name, kind)
        if self.stored.has(original := name.replace(".experts.", ".")):
            return self.stored.read(original).expand(spec.shape)
        if name.endswith(".shared.down.weight"):
            return torch.zeros(spec.shape)
        return initial_tensor(self.config, self._seed, name, spec)
