"""Requests that share a KV cache's slots, each starting and ending in its own time, get the tokens they get alone."""

import pytest
import torch

from megatron.config.custom import allow
from megatron.config.schema.model import ModelConfig
from megatron.infer.generation import BatchGenerator, SamplingParams, generate_tokens
from megatron.model import KVCache, LanguageModel
from tests.support import recurrent

VOCAB_SIZE = recurrent.ROWS
EOD_ID = 3
ROPE = {"pos_emb": "rotary"}
LONG_ROPE = {
    "rope_type": "longrope",
    "factor": 4.0,
    "original_max_position_embeddings": 10,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 5.0, 8.0],
}
MODELS = {
    "learned positions": {"pos_emb": "learned", "max_position_embeddings": 24},
    "GQA": {**ROPE, "num_kv_heads": 2},
    "MLA": {**ROPE, "latent_kv_rank": 12, "rotary_pct": 0.5},
    "sliding window": {**ROPE, "sliding_window_width": 5},
    "local blocks": {"attention_config": ["local", "global"], "sparsity_config": {"block": 3, "num_local_blocks": 3}},
    "ALiBi": {"pos_emb": "alibi"},
    "relative positions": {"pos_emb": "rpe", "rpe_num_buckets": 6, "rpe_max_distance": 11},
    "YaRN": {**ROPE, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}},
    "LongRoPE": {**ROPE, "rope_scaling": LONG_ROPE},
    "custom mixer": {"attention_config": [f"{__name__}:RunningMean", "global"]},
    **recurrent.MODELS,
}
# (prompt length, new tokens). Later prompts are shorter and longer than the rows that they join.
SIZES = [(6, 3), (3, 18), (8, 9), (14, 4), (1, 12), (5, 2), (2, 20), (9, 6)]


class RunningMean(torch.nn.Module):
    """A custom mixer, which sees every earlier token of its document."""

    def __init__(self, config, layer):
        super().__init__()
        self.linear = torch.nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden, starts):
        index = torch.arange(hidden.shape[1])
        visible = ((index >= starts[..., None]) & (index <= index[:, None])).float()
        return self.linear(visible @ hidden / visible.sum(-1, keepdim=True))


def build_model(name):
    config = ModelConfig(**{**recurrent.SIZES, "padded_vocab_size": VOCAB_SIZE, **MODELS[name]}, no_weight_tying=True)
    allow(config.custom_code)
    model = LanguageModel(config)
    initial = model.initial_weights(0)
    generator = torch.Generator().manual_seed(0)
    # With noise, so that the next token depends on all earlier ones.
    return model.materialize(
        lambda name, spec: initial(name, spec) + 0.3 * torch.randn(spec.shape, generator=generator)
    ).eval()


def random_prompts():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCAB_SIZE, (length,), generator=generator).tolist() for length, _ in SIZES]


def assert_as_if_alone(model, requests, **options):
    for request in requests:
        alone = generate_tokens(model, [request.prompt], max_new_tokens=request.max_new_tokens, **options)
        assert [request.output] == alone
        assert len(request.output) == request.max_new_tokens


def generation_options(repetition_penalty=1.0, **options):
    sampling = SamplingParams(repetition_penalty=repetition_penalty, banned_ids=(EOD_ID,))
    return {"eod_id": EOD_ID, "vocab_size": VOCAB_SIZE, "sampling": sampling, **options}


@pytest.mark.parametrize("name", MODELS)
def test_a_freed_slot_takes_a_new_prompt_while_other_rows_generate(name):
    model = build_model(name)
    cache = KVCache(num_slots=3, capacity=22)
    batch = BatchGenerator(model, cache, **generation_options())
    requests = [batch.add_request(prompt, count) for prompt, (_, count) in zip(random_prompts(), SIZES, strict=True)]

    assert [batch.step() for _ in range(3)] == [[], [], [requests[0]]]
    assert (cache.free_slots, cache.lengths) == ([0], [0, 5, 10])
    batch.step()
    assert (cache.free_slots, cache.lengths) == ([], [14, 6, 11])
    while batch.has_unfinished_requests:
        batch.step()
    assert cache.free_slots == [0, 1, 2]
    assert_as_if_alone(model, requests, **generation_options())


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("name", ["learned positions", "hybrid", "custom mixer"])
def test_requests_may_arrive_at_any_step(name, options):
    """Slots stand empty in between, and the cache reaches its capacity while a later, shorter row is running."""
    model = build_model(name)
    batch = BatchGenerator(model, KVCache(num_slots=4, capacity=22), **generation_options(**options))
    requests = []
    for prompt, (_, count) in zip(random_prompts(), SIZES, strict=True):
        requests.append(batch.add_request(prompt, count))
        for _ in range(4):
            batch.step()
    while batch.has_unfinished_requests:
        batch.step()
    assert batch.step() == []
    assert_as_if_alone(model, requests, **generation_options(**options))


def test_a_full_cache_drops_the_columns_of_finished_rows():
    model = build_model("ALiBi")
    cache = KVCache(num_slots=2, capacity=16)
    batch = BatchGenerator(model, cache, **generation_options())
    requests = [batch.add_request(list(range(14)), 2), batch.add_request([7], 15)]
    while batch.has_unfinished_requests:
        batch.step()
    assert cache.padding[1] == 0
    assert_as_if_alone(model, requests, **generation_options())


def test_the_cache_refuses_what_it_cannot_hold():
    model = build_model("mamba")
    cache = KVCache(num_slots=1, capacity=8)
    batch = BatchGenerator(model, cache, **generation_options())
    with pytest.raises(ValueError, match="9 tokens do not fit"):
        batch.add_request([5, 6, 7], 6)
    batch.add_request([5, 6, 7], 5)
    batch.step()
    with pytest.raises(ValueError, match="are free"):
        cache.insert([0], KVCache(1, 8))
    with pytest.raises(ValueError, match="cannot go back"):
        cache.truncate(2)
