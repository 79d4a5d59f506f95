"""Every layout that Deepy advises is followed, and must pass `deepy check`."""

import json
import random
import shlex

import pytest
import torch

from megatron.config.layout import plan_batch
from megatron.messages import UserError
from megatron.plan.settings import settings_for
from megatron.plan.summary import check, model_with_vocabulary
from megatron.run.cli import main
from megatron.train.device import explain_out_of_memory

MODEL = {
    "num_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "max_position_embeddings": 16384,
    "seq_length": 16384,
    "pos_emb": "rotary",
    "precision": "bfloat16",
    "tokenizer_type": "CharLevelTokenizer",
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 4,
}
# Each rules out some layouts.
FEATURES = {
    "lora_dropout": {"lora_rank": 4, "lora_dropout": 0.1},
    "fp8": {"fp8": True, "ffn_hidden_size": 16 * 257},
    "rpe": {"pos_emb": "rpe", "seq_length": 256},
    "scores": {"eval_tasks": ["piqa"], "eval_tasks_interval": 10, "seq_length": 256},
    "frozen": {"freeze": "*", "unfreeze": "blocks.3"},
    "muon": {"optimizer": {"type": "muon"}},
    "experts": {"moe_num_experts": 4},
    "dpo": {"train_impl": "dpo"},
    "vocabulary": {"padded_vocab_size": 513},
    "curriculum": {
        "curriculum_learning": {
            "enabled": True,
            "min_difficulty": 17,
            "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 17},
        }
    },
    "offloaded": {"zero_optimization": {"stage": 2, "cpu_offload": True}},
    "pipeline": {"pipe_parallel_size": 2},
}


def valid_cases(folder, seed):
    """One feature alone, then with random others."""
    generator = random.Random(seed)
    for name in FEATURES:
        keys = MODEL | FEATURES[name]
        for other in generator.sample(sorted(FEATURES), min(seed, 2)):
            keys = FEATURES[other] | keys if other != "rpe" else keys | FEATURES[other]
        path = folder / f"{name}.yml"
        path.write_text(json.dumps(keys))
        ranks = generator.choice([2, 4])
        try:
            checked = check(settings_for("check", [str(path)]), ranks)
        except UserError:
            assert seed, name
            continue
        yield str(path), ranks, checked, generator


def followed(path, options, ranks, gib=None):
    assert set(options[::2]) <= {"--set"}
    return check(settings_for("check", [path], options[1::2]), ranks, gib).summary


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(1, 8))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_proposal_passes_check_and_fits(tmp_path, capsys, seed):
    proposals = 0
    for path, ranks, checked, generator in valid_cases(tmp_path, seed):
        gib = checked.summary["memory_gib"]["device"] * generator.uniform(0.25, 0.9)
        assert main(["check", path, f"--world-size={ranks}", f"--gpu-memory={gib}"]) == 0
        answer = capsys.readouterr().out.partition("\n\nSettings")[0]
        *_, verdict, options, _ = answer.splitlines()
        if "with the same batch size" in verdict:
            proposals += 1
            ranks = int(verdict.partition(" On ")[2].partition(",")[0] or ranks)
            found = followed(path, shlex.split(options), ranks, gib)
            assert found["fits"] and found["batch"]["global_batch"] == checked.summary["batch"]["global_batch"]
    assert proposals >= 4


@pytest.mark.parametrize("seed", SEEDS)
def test_the_advice_after_running_out_of_memory_passes_check_and_helps(tmp_path, seed):
    advised = 0
    for path, ranks, checked, _ in valid_cases(tmp_path, seed):
        config = checked.config.model_copy(update={"model": model_with_vocabulary(checked.config, [])})
        plan = plan_batch(config.training, config.parallel, ranks)
        explaining = explain_out_of_memory(settings_for("train", [path]), config, plan)
        with pytest.raises(UserError, match="out of GPU memory") as caught, explaining:
            raise torch.OutOfMemoryError
        lines = [line for line in str(caught.value).splitlines() if line.startswith("  --set")]
        advised += len(lines)
        for line in lines:
            found = followed(path, shlex.split(line), ranks)
            assert found["memory_gib"]["device"] < checked.summary["memory_gib"]["device"], line
            assert found["batch"]["global_batch"] == plan.global_batch
    assert advised >= 12


def test_a_model_with_one_trained_block_gets_a_proposal(capsys):
    words = ["pythia/6-9B", "--world-size=8", "--gpu-memory=16", '--set=freeze="*"', "--set=unfreeze=blocks.31"]
    assert main(["check", "--json", *words]) == 0
    proposal = json.loads(capsys.readouterr().out)["proposal"]
    assert proposal["world_size"] == 8 and proposal["memory_gib"]["device"] < 16
