"""Which implementation of ZeRO a config gets, and what that tells the forward pass."""

import pytest

from megatron.config.build import build_config
from megatron.engine.sharding import DeepSpeedSharding, NativeSharding, build_sharding
from megatron.model import LanguageModel
from megatron.parallel.mesh import Axis, Mesh
from tests.support.runs import TINY


@pytest.mark.parametrize(
    ("zero", "kind", "fuses", "averaged"),
    [
        ({"stage": 0}, NativeSharding, True, 1),
        ({"stage": 1}, NativeSharding, True, 1),
        ({"stage": 2}, NativeSharding, False, 1),
        ({"stage": 2, "cpu_offload": True}, DeepSpeedSharding, False, 4),
        ({"stage": 3}, DeepSpeedSharding, False, 4),
    ],
)
def test_the_config_chooses_the_implementation(zero, kind, fuses, averaged):
    config = build_config({**TINY, "padded_vocab_size": 64, "zero_optimization": zero})[0]
    model = LanguageModel(config.model, config.compute, Mesh(replicas=Axis(4)))
    sharding = build_sharding(model, config.parallel)
    assert type(sharding) is kind
    assert sharding.loss_is_final == (kind is NativeSharding)
    assert sharding.averaged_replicas == averaged
    assert {sharding.fuses_gradient_accumulation(spec) for spec in model.trainable_specs().values()} == {fuses}
    assert all(parameter.is_meta for parameter in model.parameters())
