import pytest
import torch
from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

from megatron import api
from megatron.config.schema.data import Curriculum
from megatron.plan.resolve import build_run_splits, resolve_run
from megatron.plan.settings import settings_for
from tests.support.runs import assert_same_run, metric, tensors, train

SCHEDULES = {
    "fixed_linear": {"total_curriculum_step": 37, "difficulty_step": 8},
    "fixed_root": {"total_curriculum_step": 50, "difficulty_step": 16, "root_degree": 3},
    "fixed_discrete": {"difficulty": [16, 64, 256], "max_step": [5, 20]},
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_lengths_equal_deepspeeds(kind):
    keys = {"min_difficulty": 16, "max_difficulty": 256, "schedule_type": kind, "schedule_config": SCHEDULES[kind]}
    expected = list(map(CurriculumScheduler(keys).get_difficulty, range(1, 70)))
    assert [Curriculum(**keys).length_at(step, 512) for step in range(1, 70)] == expected
    for steps in (0, 1, 5, 21, 69):
        assert Curriculum(**keys).skipped_positions(steps, 512) == 512 * steps - sum(expected[:steps])


def test_lion_under_a_curriculum_equals_its_definition(tmp_path):
    growing = {"enabled": True, "min_difficulty": 8, "schedule_config": {"total_curriculum_step": 3}}
    keys = {"optimizer": {"type": "Lion", "params": {"lr": 1e-3}}, "curriculum_learning": growing, "train_iters": 4}
    keys |= {"lr_decay_style": "constant", "warmup": 0, "gradient_clipping": 0, "extra_save_iters": [0]}
    run = train(tmp_path / "run", **keys)
    train(tmp_path / "stopped", **keys, exit_interval=2)
    assert_same_run(train(tmp_path / "stopped", **keys), run)
    assert metric(run, "train/seq_length") == {1: 16, 2: 24, 3: 32, 4: 32}
    assert metric(run, "train/tokens")[4] == 12 * 104

    resolved, model = resolve_run(settings_for("train", [f"{run}.yml"])), api.load(run, iteration=0)[0]
    samples, weights = (
        build_run_splits(resolved.config, resolved.tokenizer, None, 12).train,
        model.canonical_parameters(),
    )
    momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for step, length in metric(run, "train/seq_length").items():
        rows = [samples[position] for position in range(12 * step - 12, 12 * step)]
        tokens, labels = (torch.stack([torch.tensor(row[part][:length]) for row in rows]) for part in (0, 1))
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten())
        assert metric(run, "train/loss")[step] == pytest.approx(loss.item(), abs=1e-4)
        for (name, weight), gradient in zip(weights.items(), torch.autograd.grad(loss, weights.values()), strict=True):
            weight.data -= 1e-3 * (
                (0.9 * momenta[name] + 0.1 * gradient).sign() + 0.1 * weight.data * (weight.dim() > 1)
            )
            momenta[name] = 0.99 * momenta[name] + 0.01 * gradient
    # A gradient that is zero but for rounding has no certain sign.
    differences = torch.cat([(value - weights[name]).flatten() for name, value in tensors(run).items()])
    assert (differences.abs() > 1e-6).float().mean() < 0.005
