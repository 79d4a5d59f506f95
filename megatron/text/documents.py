"""Records to documents for pretraining."""

from collections.abc import Callable, Sequence
from functools import cached_property

from megatron.data.indexed import token_dtype
from megatron.messages import UserError
from megatron.text.pipeline import Encoded
from megatron.text.readers import Chunk
from megatron.text.records import BadRecord, Record
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.bulk import BulkEncoder, TooLongError


class DocumentEncoder:
    """Makes one dataset of each key. Empty documents are left out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        keys: Sequence[str],
        append_eod: bool,
        clean: Callable[[str], str] = str,
        always_add: bool = False,
    ) -> None:
        """`always_add` gives a document start and end tokens even if it has its own, as GPT-NeoX does."""
        self._always_add = always_add
        self._tokenizer, self._keys, self._append_eod, self._clean = tokenizer, keys, append_eod, clean
        self._dtype = token_dtype(tokenizer.vocab_size)
        self.outputs = {f"_{key}_document": self._dtype for key in keys}

    @cached_property
    def _bulk(self) -> BulkEncoder:
        return BulkEncoder(self._tokenizer, self._always_add)  # on first use, so in the worker

    def __call__(self, chunk: Chunk) -> Encoded:
        encoded = Encoded()
        rows: list[tuple[Record, list[str]]] = []
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                rows.append((record, [self._clean(record.text(key)) for key in self._keys]))
            except BadRecord as bad:
                encoded.bad.append(bad)
        for column in range(len(self._keys)):
            kept = [(record, texts[column]) for record, texts in rows if texts[column]]
            encoded.counts["empty"] += len(rows) - len(kept)
            try:
                tokens, sizes = self._bulk.encode([text for _, text in kept], self._append_eod)
            except TooLongError as error:
                remedy = "Divide the document. A text file is divided by --text-split line or --text-split blank-line."
                raise UserError(str(kept[error.position][0].bad(f"{error}\n{remedy}"))) from None
            encoded.datasets.append((tokens.astype(self._dtype), sizes))
        return encoded
