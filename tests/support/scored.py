"""A small model to score with, and `transformers` on one sample at a time as the oracle."""

import json
import shutil

import numpy as np
import torch

from megatron.run.cli import main
from tests.support.hf_models import random_model
from tests.support.runs import AUSTEN

CONTEXT = 64


def save_model(folder, model_type="llama"):
    """With the sample tokenizer. Returns `transformers`' model."""
    from tokenizers import Tokenizer

    rows = Tokenizer.from_file(str(AUSTEN.with_name("tokenizer.json"))).get_vocab_size()
    model = random_model(model_type, vocab_size=rows)
    model.save_pretrained(folder)
    shutil.copy(AUSTEN.with_name("tokenizer.json"), folder)
    return model


def paragraphs(count):
    return [" ".join(part.split()) for part in AUSTEN.read_text().split("\n\n")[100:] if part.strip()][:count]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def score_arguments(model, inputs, output, *flags):
    inputs = inputs if isinstance(inputs, list) else [inputs]
    return list(map(str, ["score", "--model", model, "--input", *inputs, "--output", output, *flags]))


def score(model, inputs, output, *flags):
    assert main(score_arguments(model, inputs, output, *flags)) == 0
    return read_scores(output)


def read_scores(folder):
    """As a user would: the folder as one Parquet table."""
    from pyarrow import parquet

    return parquet.read_table(folder).to_pydict()


@torch.no_grad()
def one_at_a_time(model, documents, labels=None):
    """Losses (NaN without a counted token), and embeddings by pooling."""
    losses, zeros = [], np.zeros(model.config.hidden_size)
    embeddings = {"last": [], "mean": []}
    for tokens, given in zip(documents, labels or documents, strict=True):
        loss, last, mean = np.nan, zeros, zeros
        if len(tokens):
            ids, given = (torch.tensor(np.array([values], np.int64)) for values in (tokens, given))
            output = model(ids, labels=given, output_hidden_states=True)
            loss, last, mean = output.loss.item(), output.hidden_states[-1][0, -1], output.hidden_states[-1][0].mean(0)
        losses.append(loss), embeddings["last"].append(last), embeddings["mean"].append(mean)
    return np.array(losses), {pooling: np.stack(vectors) for pooling, vectors in embeddings.items()}


def assert_matches(found, expected, pooling="last"):
    losses, embeddings = expected
    assert found["id"] == list(range(len(losses)))
    assert [loss is None for loss in found["loss"]] == np.isnan(losses).tolist()
    np.testing.assert_allclose(np.array(found["loss"], float), losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose(found["embedding"], embeddings[pooling], atol=1e-4, rtol=0)
