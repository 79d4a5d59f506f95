"""The training loop knows its data only as a `BatchSource` and an `EvalSource`."""

import pytest
import torch

from megatron.checkpoint.opening import open_model
from megatron.config.layout import BatchPlan
from megatron.data.batch import Batch, RunData, StepData
from megatron.data.loader import EvalLoader, StepLoader
from tests.support.runs import assert_same_run, metric, train
from tests.support.sample_data import make_splits, numbered_dataset

SEQ_LENGTH = 32
BATCH_SIZE = 2
PLAN = BatchPlan(global_batch=4, micro_batch=2, accumulation=2, data_parallel=1)


def random_step(seed):
    ids = torch.randint(1, 100, (BATCH_SIZE, SEQ_LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    zeros = torch.zeros(BATCH_SIZE, dtype=torch.int64)
    weights = torch.ones(BATCH_SIZE, SEQ_LENGTH)
    batch = Batch(ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), weights, None, None, zeros, zeros)
    return StepData([batch], {"tokens": BATCH_SIZE * SEQ_LENGTH})


class InMemorySource:
    """Serves each batch for two steps, as RL does with its rollouts. It resumes from its own key of the position."""

    seq_length = SEQ_LENGTH

    def __init__(self, steps, position):
        self.steps = steps
        self.updates = position["updates"] if position else 0

    def __iter__(self):
        return self

    def __next__(self):
        self.updates += 1
        return self.steps[(self.updates - 1) // 2]

    def position_after(self, samples_consumed):
        return {"samples_consumed": samples_consumed, "updates": samples_consumed // BATCH_SIZE}

    def reread(self, end, num_steps):
        return []


class InMemoryEvalSource:
    seq_length = SEQ_LENGTH
    num_steps = 1
    is_fixed = True
    source_names = ("memory",)
    sample_weights = (1.0,)

    def read(self, window):
        return iter([random_step(100)])


def test_a_run_from_batches_in_memory_resumes_from_its_position_and_equals_an_unbroken_one(tmp_path, monkeypatch):
    sources = []

    def open_data(stack, config, run, plan, splits, rank, device):
        position = run.progress.data_position if run.progress else None
        sources.append(InMemorySource([random_step(seed) for seed in range(3)], position))
        return RunData(sources[-1], InMemoryEvalSource(), None, splits.train_iters, splits.validation_fingerprint)

    monkeypatch.setattr("megatron.train.worker.open_data", open_data)
    keys = {"train_batch_size": BATCH_SIZE, "train_iters": 6, "eval_interval": 2}
    unbroken = train(tmp_path / "unbroken", **keys)
    resumed = train(tmp_path / "resumed", **keys, exit_interval=3)
    assert open_model(str(resumed)).progress.data_position == {"samples_consumed": 6, "updates": 3}
    train(resumed, **keys)

    assert [source.updates for source in sources] == [6, 3, 6]
    assert_same_run(resumed, unbroken)
    assert list(metric(unbroken, "valid/loss")) == [2, 4, 6]
    assert metric(resumed, "valid/loss") == metric(unbroken, "valid/loss")


@pytest.fixture
def path(tmp_path):
    return numbered_dataset(tmp_path / "d", [9] * 40)


def sample_ids(batches):
    return torch.cat([batch.sample_ids for batch in batches]).tolist()


def test_the_loader_rereads_earlier_steps_without_moving(path):
    stream = make_splits(data_path=path, split="1", train_iters=5).train
    with StepLoader(stream, 8, PLAN, 0, num_workers=0, pin_memory=False) as loader:
        assert [sample_ids(step) for step in loader.reread(8, 2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert sample_ids(next(loader).batches) == [8, 9, 10, 11]
        assert loader.position_after(8) == stream.position_after(8).to_json()


@pytest.mark.parametrize(("moving", "first"), [(False, 0), (True, 8)])
def test_only_a_moving_window_changes_the_samples_of_an_evaluation(path, moving, first):
    valid = make_splits(data_path=path, split="1,1", train_iters=5, eval_iters=2, eval_moving_window=moving).valid
    loader = EvalLoader(valid, PLAN, 0, eval_iters=2)
    assert loader.is_fixed != moving
    assert [sample_ids(step.batches)[0] for step in loader.read(1)] == [first, first + 4]
