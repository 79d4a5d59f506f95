from unittest import mock

import torch

from megatron.config.schema.model import ModelConfig
from megatron.model import LanguageModel
from megatron.model.init import with_prefetch


def test_weights_drawn_in_threads_are_those_drawn_in_turn():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "max_position_embeddings": 4, "padded_vocab_size": 16}
    model = LanguageModel(ModelConfig(num_layers=3, **sizes))
    draw, specs = model.initial_weights(seed=3), model.shard_specs()
    with mock.patch("torch.get_num_threads", return_value=4):
        ahead = with_prefetch(draw, specs)
    assert all(torch.equal(ahead(name, spec), draw(name, spec)) for name, spec in specs.items())
