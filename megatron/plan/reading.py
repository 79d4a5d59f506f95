"""The data that a run reads, from where it left off."""

from functools import partial
from typing import TYPE_CHECKING

from megatron.config.paths import cache_dir
from megatron.config.root import RunConfig
from megatron.data.digests import Store
from megatron.data.splits import DataPosition, Splits, build_splits
from megatron.plan.length import in_steps, starts_cooldown
from megatron.text.cache import tokenize_cached
from megatron.tokenizer import Tokenizer

if TYPE_CHECKING:
    from megatron.checkpoint import Progress


def splits_of_run(
    config: RunConfig, tokenizer: Tokenizer, progress: "Progress | None", global_batch: int, store: Store | None = None
) -> Splits:
    """Raw text is tokenised into the cache."""
    data = config.data
    return build_splits(
        data,
        in_steps(config, progress, global_batch),
        global_batch,
        tokenizer,
        config.model.with_vocabulary(tokenizer.vocab_size, config.parallel.model_parallel_size).vocab_rows,
        position=position_of(progress) if progress else None,
        start_step=progress.step if progress else 0,
        allow_change=config.checkpoint.allow_data_change,
        starts_cooldown=starts_cooldown(config, progress),
        tokenize=partial(
            tokenize_cached, tokenizer=tokenizer, text_split=data.text_split, cache_dir=cache_dir(data.data_cache_dir)
        ),
        store=store,
    )


def position_of(progress: "Progress") -> DataPosition:
    stored = progress.data_position
    return DataPosition.from_json(stored) if stored else DataPosition(progress.samples_consumed)
