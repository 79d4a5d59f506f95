"""A refusal names the key that the user wrote, and the values that it offers are accepted."""

import itertools
import re

import pytest

from megatron.config.build import build_config, unused_key_notices
from megatron.config.layout import plan_batch
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.training import TrainingConfig
from megatron.messages import UserError
from megatron.paths import expand_path

MODEL = {"num_layers": 2, "hidden_size": 96, "num_attention_heads": 12, "max_position_embeddings": 64}
MODEL |= {"seq_length": 64, "pos_emb": "rotary"}


def refusal(action, *arguments):
    with pytest.raises(UserError) as caught:
        action(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"save_interval": 2.5},
        {"zero_stage": 3, "pipe_parallel_size": 2},
        {"cpu_optimizer": True, "pipe_parallel_size": 2},
        {"label_data_paths": ["a"]},
        {"reset_attention_mask": True, "attention_backend": "flash"},
        {"slurm_comment": ["a"]},
    ],
)
def test_a_key_under_another_name_is_named_as_written(keys):
    assert f"`{next(iter(keys))}`" in refusal(build_config, MODEL | keys)


def test_an_inactive_key_is_named_as_written():
    assert build_config(MODEL | {"momentum": 0.5})[1] == ["ignored (not used by adam): momentum"]


@pytest.mark.parametrize(
    ("key", "others"),
    [
        ("model_parallel_size", {"sequence_parallel": True}),
        ("model_parallel_size", {"context_parallel_size": 2}),
        ("model_parallel_size", {"moe_num_experts": 4, "moe_expert_parallel_size": 2}),
        ("context_parallel_size", {"model_parallel_size": 2}),
    ],
)
def test_the_sizes_that_are_offered_are_those_that_work(key, others):
    offered = re.search(r"Sizes that work: ([\d, ]+)", refusal(build_config, MODEL | others | {key: 8}))[1]
    assert len(sizes := [int(size) for size in offered.split(",")]) > 1
    for size in range(1, 13):
        keys = MODEL | others | {key: size}
        assert build_config(keys) if size in sizes else refusal(build_config, keys)


@pytest.mark.parametrize(("micro", "accumulation"), list(itertools.product([None, 4, 32], [None, 2])))
def test_the_batch_and_the_ranks_that_are_offered_work(micro, accumulation):
    def plan(total, ranks):
        keys = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": accumulation}
        return plan_batch(TrainingConfig(train_batch_size=total, **keys), ParallelConfig(), ranks)

    for ranks in (3, 5, 12):
        text = refusal(plan, 64, ranks)
        plan(int(re.search(r"`train_batch_size: (\d+)`", text)[1]), ranks)
        for fewer in re.findall(r"Run on (\d+) ranks", text):
            plan(64, int(fewer))


def test_a_command_in_a_path_does_not_become_a_folders_name(tmp_path):
    assert "only $NAME" in refusal(expand_path, f"{tmp_path}/$(date +%F)/run")
    (tmp_path / "$(kept)").touch()
    assert expand_path(tmp_path / "$(kept)") == str(tmp_path / "$(kept)")


@pytest.mark.parametrize("command", ["generate", "chat", "eval"])
def test_a_fast_path_that_inference_honours_is_not_called_unused(command):
    keys = {"grouped_products": False, "chunked_recurrence": False, "recurrence_span_tokens": 64, "fused_loss": False}
    assert unused_key_notices(command, keys) == [f"ignored (not used by `deepy {command}`): fused_loss"]
