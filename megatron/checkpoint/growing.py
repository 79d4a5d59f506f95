"""A stored model read with rows for tokens that it has never seen."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, View
from megatron.tokenizer import Tokenizer

_BY_TOKEN = ("embed.weight", "head.weight", "head.bias")
_ROWS_AT_ONCE = 4096


class Grown(View):
    """A StoredModel with `rows` rows. Those of `new_ids`, and any new padding, are the mean of the trained ones.

    A new token's logit is then the mean of the others', so it takes hardly any probability from them.
    """

    def __init__(self, stored: StoredModel, tokenizer: Tokenizer, new_ids: Sequence[int], rows: int) -> None:
        super().__init__(stored, stored.config.model_copy(update={"padded_vocab_size": rows}))
        self._tokenizer, before = tokenizer, stored.config.vocab_rows
        self._new = torch.arange(rows) >= before
        self._new[list(new_ids)] = True
        self._trained = (~self._new[: tokenizer.vocab_size]).nonzero()[:, 0]

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        old = self.stored.read(name, kind)
        if name not in _BY_TOKEN or len(old) != self.stored.config.vocab_rows:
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
