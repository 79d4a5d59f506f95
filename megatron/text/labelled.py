"""Examples to GPT-NeoX's datasets of tokens, labels and rewards."""

from collections.abc import Callable, Sequence

import numpy as np

from megatron.text.examples import IGNORED, Example, ExampleFormat
from megatron.text.pipeline import Encoded, Loss
from megatron.text.readers import Chunk
from megatron.text.records import BadRecord, Record
from megatron.text.rewards import count_rewards

Encode = Callable[[Record], Sequence[list[Example]]]


class LabelledEncoder:
    """Makes a token dataset and a label dataset for each key. `encode` gives a record's examples, key by key."""

    def __init__(self, keys: Sequence[str], encode: Encode, token_dtype: np.dtype, form: ExampleFormat) -> None:
        self._keys = keys
        self._encode = encode
        self._form = form
        self.outputs: dict[str, np.dtype] = {}
        for key in keys:
            self.outputs |= {f"_{key}_document": token_dtype, f"_{key}_label_document": np.dtype("<i4")}
            self.outputs |= {f"_{key}_reward_document": np.dtype("<f4")} if form.reward_field else {}

    def __call__(self, chunk: Chunk) -> Encoded:
        encoded = Encoded()
        marks = self._form.marks
        by_key: list[list[Example]] = [[] for _ in self._keys]
        for record in chunk:
            try:
                if isinstance(record, BadRecord):
                    raise record
                found = self._encode(record)
                marks.count(record, encoded.counts)
            except BadRecord as bad:
                encoded.bad.append(bad)
                continue
            if marks.is_bad(record):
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
            if self._form.reward_field:
                rewards = np.array([example.reward for example in examples], np.float32)
                encoded.datasets.append((rewards, np.ones_like(sizes)))
                encoded.counts.update(desirable=int((rewards > 0).sum()), undesirable=int((rewards <= 0).sum()))
                if not self._form.as_gpt_neox:
                    encoded.counts.update(count_rewards(rewards))
            encoded.counts.update(
                counted=int((labels != IGNORED).sum()),
                prompts_cut=sum(example.prompt_cut > 0 for example in examples),
                prompt_tokens_cut=sum(example.prompt_cut for example in examples),
                responses_cut=sum(example.response_cut > 0 for example in examples),
                response_tokens_cut=sum(example.response_cut for example in examples),
            )
        return encoded
