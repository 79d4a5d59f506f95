"""Examples to GPT-NeoX's datasets of tokens, labels and rewards."""

from collections.abc import Callable, Sequence

import numpy as np

from megatron.text.examples import IGNORED, Example
from megatron.text.pipeline import Encoded, Loss
from megatron.text.readers import Chunk
from megatron.text.records import BadRecord, Record
from megatron.text.rewards import BAD, read_mark

Encode = Callable[[Record], Sequence[list[Example]]]


class LabelledEncoder:
    """Makes a token dataset and a label dataset for each key. `encode` gives a record's examples, key by key."""

    def __init__(
        self,
        keys: Sequence[str],
        encode: Encode,
        token_dtype: np.dtype,
        rewards: bool = False,
        mark_fields: Sequence[str] = (),
    ) -> None:
        self._mark_fields = mark_fields
        self._keys, self._encode, self._rewards = keys, encode, rewards
        self.outputs: dict[str, np.dtype] = {}
        for key in keys:
            self.outputs |= {f"_{key}_document": token_dtype, f"_{key}_label_document": np.dtype("<i4")}
            self.outputs |= {f"_{key}_reward_document": np.dtype("<f4")} if rewards else {}

    def __call__(self, chunk: Chunk) -> Encoded:
        encoded = Encoded()
        by_key: list[list[Example]] = [[] for _ in self._keys]
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                found = self._encode(record)
                mark = read_mark(record, self._mark_fields)
            except BadRecord as bad:
                encoded.bad.append(bad)
                continue
            if mark:
                encoded.counts[mark] += 1
            if mark == BAD:
                continue
            if not all(found):  # the keys' datasets stay aligned
                encoded.counts["empty"] += 1
                continue
            encoded.counts["records"] += 1
            for loss in {loss for examples in found for example in examples for loss in example.losses}:
                encoded.losses.setdefault(loss, Loss(record.place)).records += 1
            for examples, more in zip(by_key, found, strict=True):
                examples += more
        for examples in by_key:
            sizes = np.array([len(example.tokens) for example in examples], np.int64)
            tokens = np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)])
            labels = np.concatenate([np.empty(0, np.int32), *(example.labels for example in examples)])
            encoded.datasets += [(tokens, sizes), (labels, sizes)]
            if self._rewards:
                rewards = np.array([example.reward for example in examples], np.float32)
                encoded.datasets.append((rewards, np.ones_like(sizes)))
                encoded.counts.update(desirable=int((rewards > 0).sum()), undesirable=int((rewards <= 0).sum()))
            encoded.counts.update(
                counted=int((labels != IGNORED).sum()),
                prompts_cut=sum(example.prompt_cut > 0 for example in examples),
                prompt_tokens_cut=sum(example.prompt_cut for example in examples),
                responses_cut=sum(example.response_cut > 0 for example in examples),
                response_tokens_cut=sum(example.response_cut for example in examples),
            )
        return encoded
