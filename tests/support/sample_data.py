"""Small datasets, and the streams that training would read from them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.config.schema.training import TrainingConfig
from megatron.data.indexed import IndexedWriter
from megatron.data.splits import build_splits
from megatron.paths import cache_dir
from megatron.text.preprocess import tokenize_cached


@dataclass
class IdTokenizer:
    """All that reading an existing dataset asks of a tokenizer."""

    vocab_size: int = 1 << 20
    eod_id: int = 0


def write_dataset(prefix, documents, dtype=np.int32):
    with IndexedWriter(prefix, dtype) as writer:
        writer.add_many(np.concatenate(documents), [len(document) for document in documents])
    return str(prefix)


def numbered_dataset(prefix, sizes, first=1):
    """Every token is a different number, so a sample shows where it came from."""
    return write_dataset(prefix, np.split(np.arange(first, first + sum(sizes)), np.cumsum(sizes)[:-1]))


def make_splits(
    global_batch=4, *, tokenizer=None, position=None, start_step=0, allow_change=False, starts_cooldown=False, **keys
):
    tokenizer = tokenizer or IdTokenizer()
    keys = {"seq_length": 8, "eval_iters": 0} | keys
    data = DataConfig(**{key: value for key, value in keys.items() if key in DataConfig.model_fields})
    training = TrainingConfig(**{key: value for key, value in keys.items() if key not in DataConfig.model_fields})
    resume = {
        "position": position,
        "start_step": start_step,
        "allow_change": allow_change,
        "starts_cooldown": starts_cooldown,
    }
    cache = cache_dir(data.data_cache_dir)
    tokenize = partial(tokenize_cached, tokenizer=tokenizer, text_split=data.text_split, cache_dir=cache)
    return build_splits(data, training, global_batch, tokenizer, tokenizer.vocab_size, tokenize=tokenize, **resume)


def whole_items(split, positions):
    """Each sample's inputs and its last label: GPT-NeoX's item of seq_length + 1 tokens."""
    return np.array([[*sample.tokens, sample.labels[-1]] for sample in map(split.__getitem__, positions)])
