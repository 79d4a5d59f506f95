"""A general sentence embedding, which knows nothing of the scored model."""

from contextlib import closing

import numpy as np

from megatron.datamap.samples import Samples
from megatron.infer.progress import ProgressLine
from megatron.messages import UserError, import_extra, tell

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS = 128  # the length that the default model was trained at
_CHARACTERS = 12 * _TOKENS
_TEXTS_AT_ONCE = 1024


def embed_sentences(samples: Samples, name: str) -> list[np.ndarray]:
    """Of the start of each text, in blocks."""
    if not any(samples.texts(1)):
        raise UserError(f"{samples.scores.path} holds no text to embed. Score again with --vocab-file.")
    library = import_extra("sentence_transformers", "map", "The sentence layout")
    try:
        model = library.SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise UserError(
            f"The sentence model {name} cannot be loaded: {str(error).strip().partition(chr(10))[0]}\n"
            "Give --sentence-model a folder or a hub id, or use --layout model, which needs no download."
        ) from None
    model.max_seq_length = min(model.max_seq_length or _TOKENS, _TOKENS)
    tell(f"Embedding the texts with {name}")
    blocks = []
    with closing(ProgressLine("Embedding", len(samples), "samples")) as progress:
        for texts in samples.full_texts(_CHARACTERS):
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                blocks.append(model.encode(texts[start : start + _TEXTS_AT_ONCE], show_progress_bar=False))
                progress.advance(len(blocks[-1]))
    return blocks
