"""Writes a model's log-probabilities beside the datasets of a DPO run, which then needs no reference in memory."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from megatron.checkpoint.stored import StoredModel, model_digest
from megatron.config.schema.objectives import RECORD_END
from megatron.data.description import read_description
from megatron.data.digests import dataset_digest
from megatron.data.index_cache import digest
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.data.opening import LocatedData, SourcePaths, locate_datasets
from megatron.data.samples import out_of_vocabulary_error
from megatron.data.truncation import take_spans, truncate_pair
from megatron.files import atomic_file, read_json
from megatron.infer.generation import validate_logits
from megatron.jobs.loading import InferenceJob
from megatron.messages import UserError, say
from megatron.model import LanguageModel
from megatron.parallel.mesh import HostGroup
from megatron.progress import ProgressLine

RECORD_VERSION = 1


class LogProbsRecord(BaseModel):
    """What a dataset of log-probabilities was computed from. It lies beside that dataset."""

    version: int = RECORD_VERSION
    model_id: str
    source: str
    """The model's name, for messages."""
    pairs: str
    values: str
    """The digest of the log-probabilities themselves, in case another program writes over them."""


def precompute(job: InferenceJob) -> None:
    data = job.config.data
    if data.dataset_impl != "pairwise" or not data.precompute_model_name:
        raise UserError("`text_gen_type: precompute` needs the config of a DPO run that has `precompute_model_name`.")
    located = locate_datasets(data)
    model = job.load()
    model_id = reference_id(job.stored)
    sources = (paths for split in located.paths.values() for paths in split)
    for paths in dict.fromkeys(sources):
        sides = [IndexedDataset(located.prefixes[str(path)]) for path in (paths.data, paths.neg_data)]
        read = _reader(sides, paths, located, data.seq_length)
        pairs = pairs_digest(sides[0], sides[1], data.seq_length)
        for side, dataset in enumerate(sides):
            target = f"{dataset.prefix}_{data.precompute_model_name}"
            _write_log_probs(job, model, dataset, partial(read, side), target)
            record = LogProbsRecord(
                model_id=model_id, source=job.stored.source, pairs=pairs, values=dataset_digest(target)
            )
            with atomic_file(Path(target + RECORD_END)) as file:
                file.write(record.model_dump_json(indent=2).encode())
            say(f"wrote {target}: the log-probabilities of {job.stored.source}, whose id is {model_id}")


def reference_id(stored: StoredModel, ranks: HostGroup | None = None) -> str:
    """It starts with a letter, so that YAML never reads it as a number."""
    return f"m{model_digest(stored, ranks)}"


def pairs_digest(chosen: IndexedDataset, rejected: IndexedDataset, seq_length: int | None) -> str:
    """`seq_length` counts only if it cuts a pair."""
    longest = max(int(side.sizes.max(initial=0)) for side in (chosen, rejected))
    cut_at = seq_length if seq_length and longest > seq_length else None
    return digest(dataset_digest(chosen.prefix), dataset_digest(rejected.prefix), cut_at)


def read_record(prefix: str) -> LogProbsRecord | None:
    """None if the dataset has no record of its own."""
    path = Path(prefix + RECORD_END)
    if not path.is_file():
        return None
    content = read_json(path)
    if content.get("version") != RECORD_VERSION:
        raise UserError(f"{path} has format version {content.get('version')!r}. Upgrade Deepy to read it.")
    try:
        record = LogProbsRecord.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged. Write it again, with `text_gen_type: precompute`.") from None
    return record if record.values == dataset_digest(prefix) else None


def _reader(
    sides: list[IndexedDataset], paths: SourcePaths, located: LocatedData, seq_length: int | None
) -> Callable[[int, int], np.ndarray]:
    """Gives a side's tokens in a document, less the part of a long prompt that training cuts out."""
    description = read_description(sides[0].prefix)
    if not (description and description.holds_examples and seq_length):
        return lambda side, document: sides[side][document]
    labels = IndexedDataset(located.prefixes[str(paths.label_data)])
    return lambda side, document: take_spans(
        sides[side][document], truncate_pair(sides, labels, document, seq_length)[side]
    )


def _write_log_probs(
    job: InferenceJob, model: LanguageModel, dataset: IndexedDataset, read: Callable[[int], np.ndarray], target: str
) -> None:
    if (largest := int(dataset.tokens.max(initial=0))) >= job.tokenizer.vocab_size:
        raise out_of_vocabulary_error(dataset.prefix, largest, job.tokenizer.vocab_size)
    progress = ProgressLine("Precomputing", len(dataset), "documents")
    with IndexedWriter(target, np.float32) as writer, closing(progress):
        for start in range(0, len(dataset), job.batch_size):
            numbers = range(start, min(start + job.batch_size, len(dataset)))
            for values in _log_probs(model, [read(number) for number in numbers]):
                writer.add(values)
            progress.advance(len(numbers))


@torch.inference_mode()
def _log_probs(model: LanguageModel, documents: list[np.ndarray]) -> list[np.ndarray]:
    """Entry t is that of token t + 1, as far as the model's context reaches."""
    rows = [torch.tensor(tokens[: model.config.max_position_embeddings + 1].astype(np.int64)) for tokens in documents]
    ids = torch.nn.utils.rnn.pad_sequence([*rows, torch.zeros(2, dtype=torch.int64)], batch_first=True)[:-1]
    ids = ids.to(next(model.parameters()).device)
    validate_logits(values := model.log_probs(model.hidden_states(ids[:, :-1]), ids[:, 1:]))
    return [found[: max(len(row) - 1, 0)] for found, row in zip(values.cpu().numpy(), rows, strict=True)]
