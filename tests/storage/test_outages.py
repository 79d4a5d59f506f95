"""Whatever a run asks of its bucket outlasts an outage, and an outage that is too long loses nothing in silence."""

import json
import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from unittest import mock

import pytest
import s3fs

from megatron import api, transfers
from megatron.checkpoint.format import describe_file
from megatron.messages import UserError
from megatron.storage import bucket as bucket_module
from megatron.storage.bucket import BucketError, BucketPath
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import read_metrics
from megatron.train.loop import Trainer
from tests.support.buckets import CUT
from tests.support.runs import metric, train, train_status

pytestmark = pytest.mark.xdist_group("buckets")
KEYS = {"checkpoint_factor": 2, "eval_interval": 2, "keep_best_checkpoint": "valid/loss", "train_iters": 4}
PART = 1000


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken") / "run", **KEYS)


@pytest.fixture(autouse=True)
def no_retries_in_s3fs(monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)


def assert_has_results_of(unbroken, bucket, folder, tmp_path):
    bucket.files.get_file(f"{bucket.url}/{folder}/metrics.jsonl", tmp_path / "fetched.jsonl")
    (curves,) = read_metrics(tmp_path / "fetched.jsonl").runs.values()
    for name in ("train/loss", "valid/loss", "test/loss"):
        assert curves[name] == metric(unbroken, name)
    best = json.loads(bucket.files.cat_file(f"{bucket.url}/{folder}/best.json"))
    expected = json.loads((unbroken / "best.json").read_text())
    assert all(best[field] == expected[field] for field in ("step", "metric", "value"))
    assert not [name for name in bucket.names(folder) if "unevaluated" in name]


@pytest.fixture
def large(bucket, monkeypatch):
    monkeypatch.setattr(bucket_module, "RANGE_BYTES", PART)
    monkeypatch.setattr(bucket_module, "PARALLEL_RANGES", 2)
    content = random.Random(0).randbytes(6 * PART + 7)
    bucket.files.pipe_file(f"{bucket.url}/large", content)
    return BucketPath(f"{bucket.url}/large"), content


def starts_asked(bucket):
    return Counter(int(request.range[6:].partition("-")[0]) for request in bucket.requests if request.range)


def test_a_dropped_connection_costs_only_its_part(bucket, large):
    remote, content = large
    cuts = iter([CUT, CUT])
    bucket.fail(lambda request: request.range == f"bytes={3 * PART}-{4 * PART - 1}" and next(cuts, None))
    assert fetch_file(remote).read_bytes() == content
    assert starts_asked(bucket) == dict.fromkeys(range(0, len(content), PART), 1) | {3 * PART: 3}


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_failed_fetch_resumes_where_it_stopped_unless_the_object_changed(bucket, large, rewritten):
    remote, content = large
    bucket.fail(lambda request: 503 * (request.range or "").startswith(f"bytes={5 * PART}"))
    with pytest.raises(BucketError, match="made to fail"):
        fetch_file(remote)
    if rewritten:
        content = content[::-1]
        bucket.files.pipe_file(remote.url, content)
    bucket.fail(None)
    bucket.requests.clear()
    assert fetch_file(remote).read_bytes() == content
    assert min(starts_asked(bucket)) == (0 if rewritten else 5 * PART)


def test_an_open_file_reads_as_on_a_disk(bucket, large, tmp_path):
    remote, content = large
    (tmp_path / "large").write_bytes(content)
    assert describe_file(remote) == describe_file(tmp_path / "large")
    with remote.open("rb", buffering=0) as file:
        assert (file.read(5), file.seek(-9, os.SEEK_END), file.read()) == (content[:5], len(content) - 9, content[-9:])


@pytest.mark.extended
def test_every_kind_of_request_of_a_run_is_retried(bucket, unbroken, tmp_path):
    seen = set()

    def fail_once(request):
        name = request.path.partition("?")[0].rpartition("/")[2]
        kind = (request.method, name.partition("-")[0], "list-type" in request.path, bool(request.range))
        if kind not in seen and ".safetensors" not in name.replace("weights-00000.safetensors", ""):
            seen.add(kind)
            return 503

    keys = {**KEYS, "save": f"{bucket.url}/run", "keep_last_n_checkpoints": 1}
    bucket.fail(fail_once)
    train(tmp_path / "run", **keys, exit_interval=2)
    train(tmp_path / "run", **keys)
    assert {("PUT", "best.json"), ("GET", "weights"), ("DELETE", ".unevaluated")} <= {kind[:2] for kind in seen}
    assert_has_results_of(unbroken, bucket, "run", tmp_path)


@pytest.mark.parametrize("key", ["save", pytest.param("s3_path", marks=pytest.mark.extended)])
def test_results_that_a_long_outage_holds_back_are_an_error_and_arrive_later(
    bucket, unbroken, tmp_path, wipe_disk, capsys, key
):
    keys = {**KEYS, key: f"{bucket.url}/run" if key == "save" else bucket.url}
    away = []

    def fail_after_last_save(request):
        if away:
            return 503
        if request.method == "PUT" and request.path.endswith("/latest") and "global_step4" in bucket.names("run"):
            away.append(True)

    bucket.fail(fail_after_last_save)
    assert train_status(tmp_path / "run", **keys) == 1
    assert "The same command delivers them" in capsys.readouterr().err
    bucket.fail(None)
    wipe_disk()
    train(tmp_path / "run", **keys)
    assert_has_results_of(unbroken, bucket, "run", tmp_path)


def test_training_does_not_wait_for_small_files_and_spares_the_best_meanwhile(bucket, unbroken, tmp_path):
    keys = {**KEYS, "save": f"{bucket.url}/run", "keep_last_n_checkpoints": 1}
    bucket.fail(lambda request: 503 * (request.method == "PUT" and request.path.endswith("best.json")))
    threads = set()
    write = BucketPath.write_bytes

    def noting(path, data):
        if path.name in ("metrics.jsonl", "best.json"):
            threads.add(threading.current_thread())
        write(path, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BucketPath, "write_bytes", noting)
        assert train_status(tmp_path / "run", **keys) == 1
    assert threads and threading.main_thread() not in threads
    assert {"global_step2", "global_step4"} <= bucket.names("run")


@pytest.mark.parametrize("background", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_stop_saves_to_the_disk_while_the_copy_hangs(bucket, tmp_path, background):
    run = tmp_path / "run"
    keys = {**KEYS, "s3_path": bucket.url, "checkpoint_in_background": background}
    # In the foreground, training waits for the copy of step 2. It must have saved that step before it asks anything.
    stopped_at = 3 if background else 2
    in_time = []
    train_step = Trainer._train_step

    def hang(request):
        if "/.lock" in request.path:
            return
        deadline = time.monotonic() + 30
        while not in_time and not (run / f"global_step{stopped_at}").is_dir() and time.monotonic() < deadline:
            time.sleep(0.02)
        in_time.append((run / f"global_step{stopped_at}").is_dir())

    def step_and_stop(trainer, data):
        bucket.fail(hang)
        train_step(trainer, data)
        if trainer.step == stopped_at:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(Trainer, "_train_step", step_and_stop):
        train(run, **keys)
    assert in_time[0]
    assert {"global_step2", f"global_step{stopped_at}"} <= bucket.names("run")


@pytest.mark.extended
def test_a_copy_names_no_best_checkpoint_that_it_lacks(bucket, tmp_path):
    bucket.fail(lambda request: 503 * (request.method == "PUT" and "global_step4/" in request.path))
    assert train_status(tmp_path / "run", **KEYS | {"train_iters": 5}, s3_path=bucket.url, exit_interval=4) == 1
    assert json.loads((tmp_path / "run" / "best.json").read_text())["step"] == 4
    assert json.loads(bucket.files.cat_file(f"{bucket.url}/run/best.json"))["step"] == 2


def test_an_outage_does_not_hand_a_live_runs_lock_to_another(bucket, monkeypatch):
    monkeypatch.setattr(transfers, "RETRY_SECONDS", 30)
    monkeypatch.setattr(transfers, "MAX_BACKOFF_SECONDS", 0.3)
    run = BucketPath(f"{bucket.url}/run")
    bucket.files.pipe_file(f"{run}/.lock-1", b"process 1 on elsewhere\n0")
    reads = []

    def fault(request):
        if request.method == "GET" and request.path.endswith(".lock-1"):
            reads.append(time.monotonic())
            if len(reads) > 1 and reads[-1] < reads[1] + 1.5 * bucket_module.EXPIRY_SECONDS:
                return 503
            if len(reads) > 2 and reads[-2] >= reads[1] + 1.5 * bucket_module.EXPIRY_SECONDS:
                bucket.files.pipe_file(f"{run}/.lock-1", b"process 1 on elsewhere\n1")

    bucket.fail(fault)
    with pytest.raises(UserError, match="another run"), bucket_module.hold_lease(run):
        pass


def test_only_a_transient_failure_is_retried(bucket, monkeypatch):
    path = BucketPath(f"{bucket.url}/file")
    for status, tries in [(403, 1), (400, 1), (429, 3), (502, 3)]:
        bucket.requests.clear()
        bucket.fail(lambda request, status=status: status)
        with pytest.raises(BucketError):
            path.touch()
        assert len(bucket.requests) == tries, status

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(transfers.Outage, match="Check the network"):
            path.touch()
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(BucketError, match="Check the credentials"):
            path.touch()


def test_check_does_not_wait_for_a_bucket_behind_a_firewall(bucket, monkeypatch):
    monkeypatch.setattr(transfers, "RETRY_SECONDS", 300)
    monkeypatch.setattr(transfers, "_pause", lambda seconds: pytest.fail("a request was repeated"))
    monkeypatch.setattr(bucket_module, "FIRST_CONTACT_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        notes = api.check("tiny", data_path=f"{bucket.url}/data")["notes"]
    assert any("was not looked for" in note and "no answer" in note for note in notes)
    assert not any("no dataset or file" in note for note in notes)


def test_credentials_that_have_worked_are_waited_for(bucket, monkeypatch):
    path = BucketPath(f"{bucket.url}/file")
    path.touch()
    key = os.environ["AWS_ACCESS_KEY_ID"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    s3fs.S3FileSystem.clear_instance_cache()
    monkeypatch.setattr(transfers, "_pause", lambda seconds: monkeypatch.setenv("AWS_ACCESS_KEY_ID", key))
    assert path.is_file()


def test_the_retry_time_is_spent_once_for_an_outage_and_ctrl_c_ends_it(monkeypatch):
    monkeypatch.setattr(transfers, "RETRY_SECONDS", 600)
    tries = []

    def failing():
        tries.append(time.monotonic())
        raise transfers.Outage("away")

    def count_tries(server):
        tries.clear()
        with pytest.raises(transfers.Outage):
            transfers.with_retries(server, failing)
        return len(tries)

    assert [count_tries("new"), count_tries("new")] == [3, 1]
    transfers.with_retries("known", lambda: None)
    tries.clear()
    waiting = threading.Thread(target=count_tries, args=["known"], daemon=True)
    waiting.start()
    while len(tries) < 10:
        assert waiting.is_alive()
        time.sleep(0.01)
    with pytest.raises(KeyboardInterrupt), transfers.stop_retries_on_interrupt():
        raise KeyboardInterrupt
    waiting.join(30)
    assert not waiting.is_alive()


def test_an_upload_has_no_more_parts_than_s3_allows(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_module, "MAX_PARTS", 2)
    (tmp_path / "large").write_bytes(bytes(15 << 20))
    BucketPath(f"{bucket.url}/large", 5 << 20).upload(tmp_path / "large")
    assert sum("partNumber" in request.path for request in bucket.requests) == 2
    assert bucket.files.size(f"{bucket.url}/large") == 15 << 20
