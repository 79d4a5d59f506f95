"""Precomputes a reference model's log-probabilities for a DPO run, which then needs no reference in memory.

Each side of each dataset of pairs gets a float32 `.bin/.idx` dataset beside it, with one value for each predicted
token. A JSON record names the model and the pairs that it came from, so that training can refuse a stale one.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from megatron.checkpoint.stored import StoredModel, model_digest
from megatron.config.schema.objectives import RECORD_SUFFIX
from megatron.data.description import read_description
from megatron.data.digests import dataset_digest
from megatron.data.index_cache import digest
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.data.opening import LocatedData, SourcePaths, locate_datasets
from megatron.data.samples import out_of_vocabulary_error
from megatron.data.truncation import take_spans, truncate_pair
from megatron.files import atomic_file, read_json
from megatron.infer.likelihood import token_log_probs
from megatron.jobs.loading import InferenceJob
from megatron.messages import UserError, say
from megatron.model import LanguageModel
from megatron.parallel.mesh import HostGroup
from megatron.progress import ProgressLine

RECORD_VERSION = 1


class LogProbsRecord(BaseModel):
    """What a dataset of log-probabilities was computed from. It is stored as JSON beside that dataset."""

    version: int = RECORD_VERSION
    model_id: str
    source: str
    """The model's name, for messages."""
    pairs: str
    """The `pairs_digest` of the datasets that were scored."""
    values: str
    """The digest of the log-probabilities themselves, in case another program writes over them."""


def precompute(job: InferenceJob) -> None:
    """Write the log-probabilities of the job's model for every dataset of pairs that its config names."""
    data = job.config.data
    if data.dataset_impl != "pairwise" or not data.precompute_model_name:
        raise UserError("`text_gen_type: precompute` needs the config of a DPO run that has `precompute_model_name`.")
    located = locate_datasets(data)
    model = job.load()
    model_id = reference_id(job.stored)
    sources = (paths for split in located.paths.values() for paths in split)
    for paths in dict.fromkeys(sources):
        sides = [IndexedDataset(located.prefixes[str(path)]) for path in (paths.data, paths.neg_data)]
        read = _pair_reader(sides, paths, located, data.seq_length)
        pairs = pairs_digest(sides[0], sides[1], data.seq_length)
        for side, dataset in enumerate(sides):
            target = f"{dataset.prefix}_{data.precompute_model_name}"
            _write_log_probs(job, model, dataset, partial(read, side), target)
            record = LogProbsRecord(
                model_id=model_id, source=job.stored.source, pairs=pairs, values=dataset_digest(target)
            )
            with atomic_file(Path(target + RECORD_SUFFIX)) as file:
                file.write(record.model_dump_json(indent=2).encode())
            say(f"wrote {target}: the log-probabilities of {job.stored.source}, whose id is {model_id}")


def reference_id(stored: StoredModel, ranks: HostGroup | None = None) -> str:
    """Return the model's id: its digest, after a letter so that YAML never reads it as a number."""
    return f"m{model_digest(stored, ranks)}"


def pairs_digest(chosen: IndexedDataset, rejected: IndexedDataset, seq_length: int | None) -> str:
    """Return a digest of both sides. It includes `seq_length` only if that truncates a pair."""
    longest = max(int(side.sizes.max(initial=0)) for side in (chosen, rejected))
    truncated_at = None
    if seq_length and longest > seq_length:
        truncated_at = seq_length
    return digest(dataset_digest(chosen.prefix), dataset_digest(rejected.prefix), truncated_at)


def read_record(prefix: str) -> LogProbsRecord | None:
    """Read a dataset's record. Return None if there is none, or if the dataset has been overwritten since."""
    path = Path(prefix + RECORD_SUFFIX)
    if not path.is_file():
        return None
    content = read_json(path)
    if content.get("version") != RECORD_VERSION:
        raise UserError(f"{path} has format version {content.get('version')!r}. Upgrade Deepy to read it.")
    try:
        record = LogProbsRecord.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged. Write it again, with `text_gen_type: precompute`.") from None
    if record.values != dataset_digest(prefix):
        return None
    return record


def _pair_reader(
    sides: list[IndexedDataset], paths: SourcePaths, located: LocatedData, seq_length: int | None
) -> Callable[[int, int], np.ndarray]:
    """Return a function from (side, document) to tokens, with a long prompt truncated as training truncates it."""
    description = read_description(sides[0].prefix)
    if not (description and description.holds_examples and seq_length):
        return lambda side, document: sides[side][document]
    labels = IndexedDataset(located.prefixes[str(paths.label_data)])

    def read_truncated(side: int, document: int) -> np.ndarray:
        spans = truncate_pair(sides, labels, document, seq_length)
        return take_spans(sides[side][document], spans[side])

    return read_truncated


def _write_log_probs(
    job: InferenceJob, model: LanguageModel, dataset: IndexedDataset, read: Callable[[int], np.ndarray], target: str
) -> None:
    largest = int(dataset.tokens.max(initial=0))
    if largest >= job.tokenizer.vocab_size:
        raise out_of_vocabulary_error(dataset.prefix, largest, job.tokenizer.vocab_size)
    progress = ProgressLine("Precomputing", len(dataset), "documents")
    with IndexedWriter(target, np.float32) as writer, closing(progress):
        for start in range(0, len(dataset), job.batch_size):
            documents = range(start, min(start + job.batch_size, len(dataset)))
            for values in token_log_probs(model, [read(document) for document in documents]):
                writer.add(values)
            progress.advance(len(documents))
