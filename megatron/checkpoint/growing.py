"""The rows of tokens that a stored model has never seen: making them, and finding those that it has."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, View
from megatron.tokenizer.base import Tokenizer

BY_TOKEN = ("embed.weight", "head.weight", "head.bias")
_ROWS_AT_ONCE = 4096
# SmolLM2-135M's <|im_end|> has a twin at 0.999, and at 0.969 once it has been tuned to chat.
_TWIN_COSINE = 0.99
_VANISHED_NORM = 0.1  # of the median


class Grown(View):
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
        if name not in BY_TOKEN or len(old) != self.stored.config.vocab_rows:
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


def untrained_ids(stored: StoredModel, candidates: Sequence[int]) -> set[int]:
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
