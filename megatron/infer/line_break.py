"""A model that was tuned without a chat template must be prompted as it was trained: mostly with a line break.

The data decides, since a response that begins with a space gets none, and nor do axolotl's segments.
"""

from megatron.config.paths import cache_dir
from megatron.config.root import RunConfig
from megatron.data.cutting import last_response
from megatron.data.description import read_description
from megatron.data.index_cache import IndexCache
from megatron.data.members import Source
from megatron.data.stream import Split
from megatron.tokenizer import Tokenizer

_EXAMPLES_READ = 64


def with_line_break(prompt: str) -> str:
    """As in training, a prompt that ends in white space stays as it is."""
    return prompt if not prompt or prompt[-1].isspace() else f"{prompt}\n"


def with_settled_line_break(config: RunConfig, train: Split, tokenizer: Tokenizer) -> RunConfig:
    """With `prompt_line_break` filled in, for the checkpoints. It is true if it holds for most of the training data."""
    if config.generation.prompt_line_break is not None:
        return config
    cache = IndexCache(cache_dir(config.data.data_cache_dir))
    weighted = zip(train.sources, train.plan.mixes[-1].weights, strict=True)
    share = sum(weight * _share_with_line_break(source, tokenizer, cache) for source, weight in weighted)
    generation = config.generation.model_copy(update={"prompt_line_break": share > 0.5})
    return config.model_copy(update={"generation": generation})


def _share_with_line_break(source: Source, tokenizer: Tokenizer, cache: IndexCache) -> float:
    if not (source.examples and source.labels is not None and source.documents):
        return 0.0
    description = read_description(source.tokens.prefix, cache)
    if description is None or description.layout is None or description.layout.templates:
        return 0.0
    documents = source.documents[:: max(len(source.documents) // _EXAMPLES_READ, 1)]
    found = 0
    for document in documents:
        start, _ = last_response(source.labels[document])
        if tokenizer.decode(source.tokens[document][:start].tolist()).endswith("\n"):
            found += 1
    return found / len(documents)
