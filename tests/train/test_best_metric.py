"""Whether `keep_best_checkpoint` maximises or minimises its metric."""

from unittest import mock

import pytest

from megatron.config.schema.training import CheckpointConfig
from megatron.parallel.mesh import HostGroup
from megatron.train.checkpointing import BestCheckpointTracker


@pytest.mark.parametrize(
    ("metric", "is_maximised"),
    [
        ("valid/loss", False),
        ("valid/margin", True),
        ("valid/loss/accuracy", False),  # the loss of a source with that name
        ("valid/loss/margin", False),
        ("eval/task/perplexity", False),
        ("eval/task/accuracy", True),
        ("eval/task/margin", True),
        ("eval/task/chosen_reward", True),
    ],
)
def test_the_direction_of_a_metric(tmp_path, metric, is_maximised):
    config = CheckpointConfig(save=str(tmp_path), keep_best_checkpoint=metric)
    tracker = BestCheckpointTracker(config, None, "digest", HostGroup())
    tracker.record(1, {metric: 1.0}, None, mock.Mock())
    declared = {"valid/margin"}
    assert tracker.is_new_best({metric: 2.0}, declared) == is_maximised
    assert tracker.is_new_best({metric: 0.5}, declared) != is_maximised
