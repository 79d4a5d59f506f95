import itertools
import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch

from megatron.config.layout import BatchPlan
from megatron.data.forking import PARENT_SIGNALS
from megatron.data.loader import StepLoader
from megatron.messages import UserError
from tests.support.sample_data import IdTokenizer, make_splits, numbered_dataset, write_dataset

ONE_RANK = BatchPlan(global_batch=12, micro_batch=3, accumulation=4, data_parallel=1)


@pytest.fixture
def train(tmp_path):
    paths = [numbered_dataset(tmp_path / "a", [3, 5, 12] * 9), numbered_dataset(tmp_path / "b", [4, 2] * 9, 500)]
    keys = {"pack_impl": "pack_until_overflow", "document_masking": True}
    return make_splits(12, train_data_paths=paths, train_iters=3, **keys).train


def rows(step):
    names = ("sample_ids", "source_ids", "tokens", "labels", "loss_weights", "positions", "segment_ids")
    return [row for batch in step.batches for row in zip(*(getattr(batch, n).tolist() for n in names), strict=True)]


def have_ended(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(alive, pids))


def test_a_step_holds_the_same_samples_under_any_layout_and_leaves_the_global_generator_alone(train):
    state = torch.get_rng_state()
    with StepLoader(train, 5, ONE_RANK, 0, num_workers=2, pin_memory=True) as loader:
        whole = list(itertools.islice(loader, 5))
    ranks = [StepLoader(train, 5, BatchPlan(12, 2, 2, 3), rank, num_workers=0, pin_memory=False) for rank in range(3)]
    for number in range(5):
        step, shares = whole[number], [next(rank) for rank in ranks]
        assert [row[0] for row in rows(step)] == list(range(5 + 12 * number, 17 + 12 * number))
        assert sorted(row for share in shares for row in rows(share)) == rows(step)
        assert step.counts == {key: sum(share.counts[key] for share in shares) for key in step.counts}
        counted = sum(batch.loss_weights.sum().item() for batch in step.batches)
        assert step.counts["tokens"] == 96 == counted + step.counts["masked"] + step.counts["padded"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_bad_id_in_a_worker_is_a_plain_user_error(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.splits.check_datasets", lambda *_: None)
    path = write_dataset(tmp_path / "d", [[1] * 20, [1, 77, 1]])
    train = make_splits(data_path=path, split="1", train_iters=3, tokenizer=IdTokenizer(50)).train
    with (
        StepLoader(train, 0, ONE_RANK, 0, num_workers=1, pin_memory=False) as loader,
        pytest.raises(UserError) as raised,
    ):
        next(loader)
    assert str(raised.value).startswith(f"Document 1 of {path} holds token id 77")


@pytest.mark.parametrize("way", ["closed", "dropped"])
def test_workers_end_with_their_loader(train, way):
    before = set(multiprocessing.active_children())
    loader = StepLoader(train, 0, ONE_RANK, 0, num_workers=2, pin_memory=False)
    workers = set(multiprocessing.active_children()) - before
    next(loader)
    if way == "closed":
        loader.close()
    else:
        del loader
    assert len(workers) == 2 and have_ended([worker.pid for worker in workers])


def trainer(train, pipe, kept):
    """Signals its own new process group at once, reads on, and then waits to be told to leave."""
    os.setsid()
    received = []
    for number in PARENT_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    kept.append(StepLoader(train, 0, ONE_RANK, 0, num_workers=2, pin_memory=False))
    for number in 2 * PARENT_SIGNALS:
        os.killpg(os.getpid(), number)
        last = list(itertools.islice(kept[0], 5))[-1]
    pipe.send((len(received), rows(last)[-1][0], [worker.pid for worker in multiprocessing.active_children()]))
    pipe.recv()


@pytest.mark.parametrize("end", ["killed", "exits with the loader open"])
def test_workers_survive_the_trainers_signals_but_not_the_trainer(train, end):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=trainer, args=(train, theirs, []))
    process.start()
    try:
        assert ours.poll(60)
        signals, last_sample, workers = ours.recv()
        assert (signals, last_sample, len(workers)) == (10, 50 * 12 - 1, 2)
        if end == "killed":
            process.kill()
        else:
            ours.send(None)
        assert have_ended([process.pid, *workers])
        process.join()
        assert process.exitcode == (-signal.SIGKILL if end == "killed" else 0)
    finally:
        process.kill()
