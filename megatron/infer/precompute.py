"""Writes a model's log-probabilities beside the datasets of a DPO run, which then needs no reference in memory."""

from contextlib import closing

import numpy as np
import torch

from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.data.locating import locate
from megatron.data.samples import beyond_vocabulary
from megatron.infer.generation import require_finite
from megatron.infer.one_device import InferenceJob
from megatron.infer.progress import ProgressLine
from megatron.messages import UserError, say
from megatron.model import LanguageModel


def precompute(job: InferenceJob) -> None:
    data = job.config.data
    if data.dataset_impl != "pairwise" or not data.precompute_model_name:
        raise UserError("`text_gen_type: precompute` needs the config of a DPO run that has `precompute_model_name`.")
    located, model = locate(data), job.load()
    paths = (path for split in located.paths.values() for paths in split for path in (paths.data, paths.neg_data))
    for dataset in [IndexedDataset(located.prefixes[path]) for path in dict.fromkeys(paths) if path]:
        if (largest := int(dataset.tokens.max(initial=0))) >= job.tokenizer.vocab_size:
            raise beyond_vocabulary(dataset.prefix, largest, job.tokenizer.vocab_size)
        target = f"{dataset.prefix}_{data.precompute_model_name}"
        progress = ProgressLine("Precomputing", len(dataset), "documents")
        with IndexedWriter(target, np.float32) as writer, closing(progress):
            for start in range(0, len(dataset), job.batch_size):
                numbers = range(start, min(start + job.batch_size, len(dataset)))
                for values in _log_probs(model, [dataset[number] for number in numbers]):
                    writer.add(values)
                progress.advance(len(numbers))
        say(f"wrote {target}: the log-probabilities of {job.stored.source}")


@torch.inference_mode()
def _log_probs(model: LanguageModel, documents: list[np.ndarray]) -> list[np.ndarray]:
    """Entry t is that of token t + 1, as far as the model's context reaches."""
    rows = [torch.tensor(tokens[: model.config.max_position_embeddings + 1].astype(np.int64)) for tokens in documents]
    ids = torch.nn.utils.rnn.pad_sequence([*rows, torch.zeros(2, dtype=torch.int64)], batch_first=True)[:-1]
    ids = ids.to(next(model.parameters()).device)
    require_finite(values := model.log_probs(model.hidden_states(ids[:, :-1]), ids[:, 1:]))
    return [found[: max(len(row) - 1, 0)] for found, row in zip(values.cpu().numpy(), rows, strict=True)]
