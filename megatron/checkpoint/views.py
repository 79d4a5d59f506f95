"""Views that change a stored model as it is read, so that loading and exporting need no special cases.

- `merge_adapters` folds LoRA factors and trained token rows into the weights.
- `AsReference` is the frozen reference model of a DPO or KTO run.
- `WithNewWeights` and `WithMoreTokenRows` add the parameters that fine-tuning introduces.
- `WithResizedVocab` adds embedding rows for new tokens.
- `Upcycled` turns a dense model into a mixture of experts.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import REFERENCE, VOCAB_TENSORS, WEIGHTS, StoredModel, View, tensor_specs
from megatron.config.architecture import expert_layers
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.config.schema.objectives import REFERENCE_MODEL, objective_spec
from megatron.model import LanguageModel
from megatron.model.init import initial_tensor
from megatron.model.lora import LoRAAdapter, find_adapters
from megatron.tokenizer.base import Tokenizer

_MEAN_CHUNK_ROWS = 4096
# A row counts as untrained above this cosine similarity to another row. SmolLM2-135M's <|im_end|> reaches 0.999, and
# 0.969 once it has been fine-tuned on chats.
_DUPLICATE_COSINE = 0.99
# A row also counts as untrained if its norm is below this fraction of the median.
_VANISHED_NORM_RATIO = 0.1


def merge_adapters(stored: StoredModel) -> StoredModel:
    """Return a model without adapters that computes the same function."""
    if stored.config.has_adapters:
        return _WithMergedAdapters(stored)
    return stored


def read_lora_factors(stored: StoredModel, adapter: LoRAAdapter) -> tuple[Tensor, Tensor]:
    """Return the adapter's A [rank, in] and B [out, rank], with the parts of a fused matrix combined."""
    return adapter.factors({name: stored.read(f"{adapter.name}.adapter.{name}") for name in adapter.shard_specs})


class _WithMergedAdapters(View):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored, stored.config.without_adapters())
        self._adapters: dict[str, LoRAAdapter] | None = None

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if name in ("embed.weight", "head.weight") and kind == WEIGHTS:
            return self._read_with_token_rows(name)
        if self._adapters is None:
            # Built at the first read, because custom layers may be imported only once the user has allowed that.
            self._adapters = find_adapters(LanguageModel(self.stored.config))
        adapter = self._adapters.get(name)
        if adapter is None or kind != WEIGHTS:
            return self.stored.read(name, kind)
        a, b = read_lora_factors(self.stored, adapter)
        return self.stored.read(name).addmm(b, a, alpha=adapter.scale)  # W + scale * B @ A

    def _read_with_token_rows(self, name: str) -> Tensor:
        """Return the embedding or the head, with the trained offsets added to the rows of `trainable_token_ids`."""
        matrix = self.stored.read(name)
        ids = self.stored.config.trainable_token_ids
        if not ids:
            return matrix
        offsets = self.stored.read(name.removesuffix(".weight") + TOKEN_ROWS)  # [len(ids), hidden]
        return matrix.float().index_add(0, torch.tensor(ids), offsets)


class AsReference(View):
    """The reference model of a DPO or KTO run, which is the model that the run started from."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored, stored.config.without_adapters())

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if self.stored.has(name, REFERENCE):
            return self.stored.read(name, REFERENCE)
        return self.stored.read(name, kind)  # a frozen weight has no separate reference copy


def has_lost_reference(stored: StoredModel) -> bool:
    """Return whether the model was trained against a reference model that it does not store."""
    objective = objective_spec(stored.settings.get("train_impl"))
    if REFERENCE_MODEL not in objective.frozen_models or stored.config.lora_rank:
        return False
    if not isinstance(stored, DeepyCheckpoint):
        return True
    names = stored.manifest.tensors
    has_trained_weights = any(".adapter." not in name and not stored.config.freezes(name) for name in names)
    return has_trained_weights and not any(stored.has(name, REFERENCE) for name in names)


class WithNewWeights(View):
    """Adds the adapters and the reward head of `config`, initialised as in a new model."""

    def __init__(self, stored: StoredModel, config: ModelConfig, seed: int) -> None:
        super().__init__(stored, config)
        model = LanguageModel(config)
        self._initialize = model.initial_weights(seed)
        self._new_specs = {}
        for name, spec in model.shard_specs().items():
            is_new_reward_head = name == "score.weight" and not stored.config.reward_head
            if ".adapter." in name or is_new_reward_head:
                self._new_specs[name] = spec

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        if name in self._new_specs:
            return kind == WEIGHTS
        return self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if name in self._new_specs:
            return self._initialize(name, self._new_specs[name])
        return self.stored.read(name, kind)


class WithMoreTokenRows(View):
    """Extends `trainable_token_ids` to the sorted `ids`. The new offsets and their optimizer state start at zero."""

    def __init__(self, stored: StoredModel, ids: tuple[int, ...]) -> None:
        super().__init__(stored, stored.config.model_copy(update={"trainable_token_ids": ids}))
        self._num_rows = len(ids)
        old_ids = torch.tensor(stored.config.trainable_token_ids or [])
        self._old_positions = torch.searchsorted(torch.tensor(ids), old_ids)

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        if name.endswith(TOKEN_ROWS):
            return kind != REFERENCE
        return self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if not name.endswith(TOKEN_ROWS):
            return self.stored.read(name, kind)
        rows = torch.zeros(self._num_rows, self.config.hidden_size)
        if self.stored.has(name, kind):
            rows[self._old_positions] = self.stored.read(name, kind)
        return rows


class WithResizedVocab(View):
    """Grows the embedding and the head to `rows` rows, for a tokenizer with new tokens.

    The rows of `new_ids`, and any new padding rows, start as the mean of the trained rows. A new token's logit is then
    the mean of the other logits, so it takes hardly any probability from them.
    """

    def __init__(self, stored: StoredModel, tokenizer: Tokenizer, new_ids: Sequence[int], rows: int) -> None:
        super().__init__(stored, stored.config.model_copy(update={"padded_vocab_size": rows}))
        self.new_ids = new_ids
        self._tokenizer = tokenizer
        self._is_new = torch.arange(rows) >= stored.config.vocab_rows
        self._is_new[list(new_ids)] = True
        self._trained_ids = (~self._is_new[: tokenizer.vocab_size]).nonzero()[:, 0]

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        old = self.stored.read(name, kind)
        if name not in VOCAB_TENSORS or len(old) != self.stored.config.vocab_rows:
            return old
        resized = old.new_empty(len(self._is_new), *old.shape[1:])
        resized[: len(old)] = old
        # Adam's second moment also takes the mean, because zero would make the first updates far too large.
        if kind in (WEIGHTS, REFERENCE, "exp_avg_sq"):
            resized[self._is_new] = self._mean_of_trained_rows(old)
        else:
            resized[self._is_new] = 0
        return resized

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def _mean_of_trained_rows(self, tensor: Tensor) -> Tensor:
        # In chunks, to avoid an fp64 copy of the whole matrix.
        sums = [tensor[ids].double().sum(0) for ids in self._trained_ids.split(_MEAN_CHUNK_ROWS)]
        return (torch.stack(sums).sum(0) / len(self._trained_ids)).to(tensor.dtype)


def find_untrained_ids(stored: StoredModel, candidates: Sequence[int]) -> set[int]:
    """Return the candidates whose rows suggest that the token never occurred in the training data.

    Training treats all unseen tokens alike. In a head their rows become near duplicates of each other, and in an
    untied embedding they decay towards zero. A row that was added after training lies at the mean of the others.
    """
    ids = torch.tensor(candidates)
    is_untrained = torch.zeros(len(ids), dtype=torch.bool)
    for name in ("embed.weight", "head.weight"):
        if not stored.has(name):
            continue
        rows = stored.read(name).to(torch.float32, copy=True)  # [vocab, hidden]
        is_untrained |= _has_vanished_norm(rows, ids)
        rows -= rows.mean(0)  # all rows of a head may share one large component
        is_untrained |= _has_vanished_norm(rows, ids)
        F.normalize(rows, out=rows)
        cosines = rows[ids] @ rows.T  # [candidates, vocab]
        cosines[torch.arange(len(ids)), ids] = 0  # each row's similarity to itself
        is_untrained |= cosines.amax(1) > _DUPLICATE_COSINE
    return set(ids[is_untrained].tolist())


def _has_vanished_norm(rows: Tensor, ids: Tensor) -> Tensor:
    norms = rows.norm(dim=1)
    return norms[ids] < _VANISHED_NORM_RATIO * norms.median()


class Upcycled(View):
    """Sparse upcycling: a dense model read as an MoE in which each expert is a copy of the MLP that it replaces.

    Routers and shared experts are newly initialised. A shared expert's down projection is zero, so it adds nothing at
    first.
    """

    def __init__(self, dense: StoredModel, config: ModelConfig, seed: int) -> None:
        super().__init__(dense, config.model_copy(update={"padded_vocab_size": dense.config.vocab_rows}))
        self._seed = seed
        prefixes = tuple(f"blocks.{layer}.mlp." for layer in expert_layers(config))
        self._moe_specs = {name: spec for name, spec in tensor_specs(self.config).items() if name.startswith(prefixes)}

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and (name in self._moe_specs or self.stored.has(name))

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        spec = self._moe_specs.get(name)
        if spec is None:
            return self.stored.read(name, kind)
        dense_name = name.replace(".experts.", ".")
        if self.stored.has(dense_name):
            return self.stored.read(dense_name).expand(spec.shape)  # [out, in] -> [experts, out, in]
        if name.endswith(".shared.down.weight"):
            return torch.zeros(spec.shape)
        return initial_tensor(self.config, self._seed, name, spec)
