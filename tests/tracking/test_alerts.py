import math
import random

import pytest

from megatron.tracking.alerts import Alerts


def warnings_of(records):
    alerts = Alerts(on_gpu=True)
    return [(step, text) for step, values in enumerate(records, 1) for text in alerts.check(step, values)]


def falling(steps, noise, seed=0):
    generator = random.Random(seed)
    return [2.5 + 8 / math.sqrt(step) + generator.gauss(0, noise) for step in range(1, steps + 1)]


@pytest.mark.parametrize("noise", [0.0, 0.02, 0.3])
def test_a_healthy_run_gets_no_warning(noise):
    records = [
        {"train/loss": loss, "train/data_wait_share": 0.9 if step % 50 == 0 else 0.01, "data/masked_share": 0.6}
        | ({"valid/loss": 2.6 + 8 / math.sqrt(step + 1)} if step % 100 == 0 else {})
        for step, loss in enumerate(falling(3000, noise))
    ]
    assert warnings_of(records) == []


def test_each_spike_is_named_once():
    losses = falling(300, 0.02)
    losses[100:103] = [6.0, 5.0, math.nan]
    losses[200] += 0.6
    warnings = warnings_of({"train/loss": loss} for loss in losses)
    assert [step for step, _ in warnings] == [101, 201]
    assert "to 6.000 between steps 100 and 101" in warnings[0][1]


@pytest.mark.parametrize(
    ("train", "valid", "steps"),
    [
        ([3.0, 2.9, 2.8, 2.7, 2.6], [3.2, 3.0, 3.1, 3.2, 3.3], [4]),
        ([3.0, 2.9, 2.8, 2.7, 2.6], [3.2, 3.0, 3.1, 2.9, 3.0], []),
        ([3.0, 2.9, 3.0, 3.1, 3.2], [3.2, 3.0, 3.1, 3.2, 3.3], []),
    ],
)
def test_validation_loss_rising_while_training_loss_falls(train, valid, steps):
    warnings = warnings_of({"train/loss": t, "valid/loss": v} for t, v in zip(train, valid, strict=True))
    assert [step for step, _ in warnings] == steps
    assert all("from 3.000 at step 2 to 3.200" in text for _, text in warnings)


def test_a_slow_loader_is_reported_once_and_long_prompts_are_no_fault():
    warnings = warnings_of([{"train/data_wait_share": 0.4, "data/masked_share": 0.95}] * 4)
    assert [step for step, _ in warnings] == [3]
    assert "the GPU waits for data 40% of the time" in warnings[0][1]
