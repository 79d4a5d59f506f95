"""The markers on the fields, the table of attention backends, and `check_layout` as the one home of layout rules."""

from typing import Annotated, get_args, get_origin

import pytest

from megatron.config.architecture import architecture_of
from megatron.config.build import build_config
from megatron.config.errors import Report
from megatron.config.layout import check_layout
from megatron.config.schema import base
from megatron.config.schema.base import ActiveWhen, Affects, Limit
from megatron.config.schema.compute import ATTENTION_BACKENDS, ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import DOTTED_KEYS, KEYS, PATH_KEYS, SECTION_OF, keys_with, markers_of_type
from megatron.config.validate import validate_config

TINY = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 128}


def nested_metadata(annotation):
    if get_origin(annotation) is Annotated:
        yield from annotation.__metadata__
    for argument in get_args(annotation):
        yield from nested_metadata(argument)


def test_no_marker_is_hidden_inside_a_union():
    for key, field in DOTTED_KEYS.items():
        for marker in nested_metadata(field.annotation):
            assert not isinstance(marker, str) and type(marker).__module__ != base.__name__, key


def test_a_key_that_is_named_like_a_path_is_marked_as_one():
    named = {key for key in KEYS if key.endswith(("_path", "_paths", "_file", "_dir"))}
    assert named - PATH_KEYS == {"verify_fast_paths"}


def test_each_condition_and_reason_can_be_evaluated():
    """They are lambdas in annotations, which mypy does not check."""
    config, _ = build_config(TINY)
    for key in DOTTED_KEYS:
        for marker in markers_of_type(key, ActiveWhen):
            section = getattr(config, marker.section or SECTION_OF[key])
            marker.condition(section)
            assert marker.explain(section), key


def test_shared_markers_cover_only_the_keys_of_their_own_class():
    assert keys_with(Affects.NOTHING) >= ParallelConfig.model_fields.keys()
    assert markers_of_type("moe_top_k", ActiveWhen)
    assert not markers_of_type("num_layers", ActiveWhen)
    assert markers_of_type("num_layers", Limit) == [Limit(10_000)]


def test_a_new_key_is_left_out_of_the_architecture_while_it_is_inactive():
    class Extended(ModelConfig):
        gate_cap: Annotated[float, ActiveWhen(lambda model: model.gated, "the MLP has no gate")] = 7.0

    assert "gate_cap" not in architecture_of(Extended(**TINY))
    assert architecture_of(Extended(**TINY, activation="swiglu"))["gate_cap"] == 7


def test_the_table_has_every_attention_backend():
    assert get_args(ComputeConfig.model_fields["attention_backend"].annotation) == ("auto", *ATTENTION_BACKENDS)


MODELS = [
    {"pos_emb": "rpe", "lora_rank": 2, "lora_dropout": 0.1, "seq_length": 30},
    {"moe_num_experts": 6, "optimizer": {"type": "muon"}, "eval_tasks": ["piqa"], "eval_tasks_interval": 5},
    {"attention_config": ["mamba", "local"], "mamba_inner_size": 30, "train_impl": "dpo"},
    {"mlp_config": ["mine:FeedForward"], "document_masking": True},
]


@pytest.mark.parametrize("keys", MODELS)
def test_check_layout_finds_all_problems_that_another_layout_causes(keys):
    """The layout search relies on this, because it runs no other check on its candidates."""
    parallel = ParallelConfig(
        model_parallel_size=4,
        context_parallel_size=2,
        pipe_parallel_size=3,
        moe_expert_parallel_size=4,
        zero_optimization={"stage": 3},
    )
    compute = ComputeConfig(fp8=True, attention_backend="flash", mlp_tile_tokens=20)
    config = build_config(TINY | keys)[0].model_copy(update={"parallel": parallel, "compute": compute})
    layout_report = Report()
    check_layout(config, layout_report)
    full_report = Report()
    validate_config(config, full_report)
    assert len(layout_report.problems) > 5
    assert layout_report.problems == full_report.problems
