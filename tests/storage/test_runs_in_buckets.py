"""Runs that save to a bucket, meet trouble there, and end as an unbroken run on a disk does."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from megatron import api
from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import read_shard
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.parallel.layers import ShardSpec
from megatron.run.cli import main
from megatron.storage import bucket as bucket_module
from megatron.storage.bucket import BucketError, BucketPath
from megatron.tracking.metrics_file import read_metrics
from tests.support.runs import ROOT, metric, tensors, train, train_status, write_config

pytestmark = pytest.mark.xdist_group("buckets")
KEYS = {"checkpoint_factor": 2, "eval_interval": 2}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken") / "run", **KEYS)


def assert_ends_as(unbroken, bucket, folder, tmp_path):
    for kind in ("weights", "exp_avg_sq"):
        torch.testing.assert_close(tensors(f"{bucket.url}/{folder}", kind), tensors(unbroken, kind), atol=0, rtol=0)
    bucket.files.get_file(f"{bucket.url}/{folder}/metrics.jsonl", tmp_path / "fetched.jsonl")
    (curves,) = read_metrics(tmp_path / "fetched.jsonl").runs.values()
    for name in ("train/loss", "valid/loss", "test/loss"):
        assert curves[name] == metric(unbroken, name)
    assert not [name for name in bucket.names(folder) if name.endswith(".incomplete") or "unevaluated" in name]


def is_upload(request, ending):
    return request.method == "PUT" and request.path.endswith(ending)


def test_a_run_that_is_killed_in_mid_upload_resumes_on_an_empty_disk(bucket, unbroken, tmp_path, wipe_disk, capsys):
    keys = {**KEYS, "save": f"{bucket.url}/run", "keep_last_n_checkpoints": 1}

    def kill(request):
        if is_upload(request, "global_step4/weights-00000.safetensors"):
            victim.kill()
            return 500

    bucket.fail(kill)
    with subprocess.Popen(
        [sys.executable, ROOT / "deepy.py", "train", write_config(tmp_path / "run", **keys)]
    ) as victim:
        assert victim.wait(300) == -9
    bucket.fail(None)
    assert {"global_step2", "global_step4", "global_step4.incomplete"} <= bucket.names("run")
    wipe_disk()
    train(tmp_path / "run", **keys)
    said = "".join(capsys.readouterr())
    assert f"resuming from {bucket.url}/run/global_step2" in said and "is locked" in said
    assert_ends_as(unbroken, bucket, "run", tmp_path)
    assert [name for name in bucket.names("run") if name.startswith("global_step")] == ["global_step6"]
    assert not list((tmp_path / "cache" / "uploads").iterdir())


def test_failed_uploads_are_retried_and_never_cost_the_last_checkpoint(bucket, unbroken, tmp_path, wipe_disk, capsys):
    keys, tries = {**KEYS, "save": f"{bucket.url}/run", "keep_last_n_checkpoints": 1}, Counter()

    def fault(request):
        tries[request] += 1
        for_good = ("global_step4/exp_avg-00000.safetensors", "global_step6/manifest.json")
        if is_upload(request, for_good) or (is_upload(request, (".safetensors", "latest")) and tries[request] < 3):
            return 500

    bucket.fail(fault)
    assert train_status(tmp_path / "run", **keys) == 1
    said = "".join(capsys.readouterr())
    assert f"warning: could not save {bucket.url}/run/global_step4" in said and "made to fail" in said
    assert open_model(f"{bucket.url}/run").progress.step == 2

    # A listing that fails must not pass for an empty folder.
    wipe_disk()
    bucket.fail(lambda request: 500 * ("list-type" in request.path))
    assert train_status(tmp_path / "run", **keys) == 1
    assert "cannot be listed: made to fail" in capsys.readouterr().err

    bucket.fail(None)
    train(tmp_path / "run", **keys)
    assert_ends_as(unbroken, bucket, "run", tmp_path)


def test_saving_a_step_again_keeps_a_whole_latest_throughout(bucket, unbroken, tmp_path):
    keys = {**KEYS, "save": (run := f"{bucket.url}/run"), "checkpoint_factor": 4}
    train(tmp_path / "run", **keys)
    again = {**keys, "iteration": 4, "skip_steps": [5]}
    bucket.fail(lambda request: 500 * is_upload(request, "global_step6/weights-00000.safetensors"))
    assert train_status(tmp_path / "run", **again) == 1
    torch.testing.assert_close(tensors(run), tensors(unbroken), atol=0, rtol=0)
    bucket.fail(None)
    train(tmp_path / "run", **again)
    assert open_model(run).progress.skipped_steps == 1
    torch.testing.assert_close(tensors(f"{run}/global_step6.replaced1"), tensors(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("key", ["save", "load", "s3_path", "data_path"])
def test_a_missing_bucket_and_wrong_credentials_end_the_run_before_step_1(bucket, tmp_path, monkeypatch, capsys, key):
    assert train_status(tmp_path / "run", **{key: "s3://no-such-bucket/x"}) == 1
    said = capsys.readouterr()
    assert "the bucket s3://no-such-bucket does not exist" in said.err and "step" not in said.out
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "stranger")
    type(bucket.files).clear_instance_cache()
    with bucket.checking_credentials():
        assert train_status(tmp_path / "run", **{key: f"{bucket.url}/x"}) == 1
    said = capsys.readouterr()
    assert "Check the credentials" in said.err and "step" not in said.out


def test_a_second_writer_is_kept_out_and_a_replaced_one_writes_nothing(bucket, tmp_path, monkeypatch, capsys):
    run = BucketPath(f"{bucket.url}/run")
    monkeypatch.setattr(bucket_module, "EXPIRY_SECONDS", 120)
    holder = "from megatron.storage import bucket; import sys; bucket.RENEWAL_SECONDS = 0.1\n"
    holder += "with bucket.hold_lease(bucket.BucketPath(sys.argv[1])): print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, run.url], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        assert train_status(tmp_path / "run", save=run.url) == 1
        assert f"another run (process {other.pid} on" in capsys.readouterr().err
        with pytest.raises(BucketError):
            (run / ".lock-1").create(b"mine")

    def take_over(request):
        if is_upload(request, "global_step4/weights-00000.safetensors"):
            bucket.files.pipe_file(f"{run}/.lock-9", b"process 1 on elsewhere\n")

    bucket.fail(take_over)
    assert train_status(tmp_path / "run", save=run.url, **KEYS) == 1
    said = capsys.readouterr().err
    assert "(process 1 on elsewhere) has taken over" in said and "is locked" not in said
    assert open_model(run.url).progress.step == 2 and "global_step6" not in bucket.names("run")


def test_timed_saves_leave_nothing_in_the_copy(bucket, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.train.loop.AUTOSAVE_SECONDS", (0, 0))
    train(tmp_path / "mine", **KEYS, s3_path=f"{bucket.url}/timed", checkpoint_in_background=False)
    assert any(is_upload(request, "global_step3/manifest.json") for request in bucket.requests)
    assert sorted(name for name in bucket.names("timed/mine") if "step" in name) == [
        f"global_step{n}" for n in (2, 4, 6)
    ]
    assert_ends_as(unbroken, bucket, "timed/mine", tmp_path)


def test_s3_path_keeps_a_copy_from_which_an_empty_disk_resumes(bucket, unbroken, tmp_path, wipe_disk, capsys):
    keys = {**KEYS, "s3_path": f"{bucket.url}/copies/", "keep_last_n_checkpoints": 1, "load": tmp_path / "mine"}
    train(tmp_path / "mine", **keys, exit_interval=4)
    assert {"global_step2", "global_step4"} <= bucket.names("copies/mine")
    assert [path.name for path in (tmp_path / "mine").glob("global_step*")] == ["global_step4"]
    wipe_disk()
    bucket.fail(lambda request: 500 * is_upload(request, "global_step6/manifest.json"))
    assert train_status(tmp_path / "mine", **keys) == 1
    said = capsys.readouterr().err
    assert f"{tmp_path}/mine/global_step6 is saved" in said and f"those of {bucket.url}/copies/mine" in said
    bucket.fail(None)
    train(tmp_path / "mine", **keys)
    assert_ends_as(unbroken, bucket, "copies/mine", tmp_path)


@pytest.mark.extended
def test_two_ranks_save_and_resume_and_each_fetches_only_its_pieces(bucket, unbroken, tmp_path):
    keys = {**KEYS, "save": (run := f"{bucket.url}/run"), "num_gpus": 2}
    train(tmp_path / "run", **keys, exit_interval=4)
    bucket.requests.clear()
    train(tmp_path / "run", **keys)
    torch.testing.assert_close(tensors(run), tensors(unbroken), atol=1e-4, rtol=0)
    reads = [request for request in bucket.requests if request.method == "GET" and "4/exp_avg_sq-" in request.path]
    spans = [tuple(map(int, request.range.removeprefix("bytes=").split("-"))) for request in reads]
    stored = open_model(run, 4)
    size = sum(entry.bytes for name, entry in stored.manifest.files.items() if name.startswith("exp_avg_sq-"))
    assert sum(last + 1 - first for first, last in spans) == size  # between them, each byte once

    name = next(name for name, entry in stored.manifest.tensors.items() if len(entry.pieces) == 2)
    spec, first = ShardSpec(stored.manifest.tensors[name].shape, "other"), stored.manifest.tensors[name].pieces[0]
    part = read_shard(stored, name, spec, elements=range(first.count)).flatten()
    assert part[: first.count].equal(stored.read(name).flatten()[: first.count]) and part[first.count :].isnan().all()


@pytest.mark.extended
def test_two_ranks_share_the_copy_of_each_checkpoint(bucket, unbroken, tmp_path):
    train(tmp_path / "run", **KEYS, s3_path=bucket.url, num_gpus=2, keep_last_n_checkpoints=1)
    assert [path.name for path in (tmp_path / "run").glob("global_step*")] == ["global_step6"]
    for step in (2, 4, 6):
        copied = tensors(f"{bucket.url}/run", iteration=step)
        torch.testing.assert_close(copied, tensors(unbroken, iteration=step), atol=1e-4, rtol=0)


@pytest.mark.extended
def test_commands_take_a_url_and_damage_is_found(bucket, unbroken, tmp_path, capsys):
    run = f"{bucket.url}/run"
    keys = {**KEYS, "save": run, "keep_best_checkpoint": "valid/loss", "s3_chunk_size": 5 << 20}
    assert api.train(write_config(tmp_path / "run", **keys))["valid/loss"] == metric(unbroken, "valid/loss")
    assert open_model(f"{run}/best").source == f"{run}/global_step6"
    assert main(["export", "--model", run, "--output_dir", str(tmp_path / "hf")]) == 0
    assert "valid/loss" in (tmp_path / "hf" / "README.md").read_text()
    assert main(["plot", run, "-o", str(tmp_path / "curves.png")]) == 0
    assert main(["average", run, "--last", "2", "--output", str(tmp_path / "mean")]) == 0
    assert main(["inspect", run, "--step", "3"]) == 0
    capsys.readouterr()
    assert main(["inspect", run, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["saved_steps"][-3:] == [2, 4, 6]

    for name in ("hf", "mean"):  # a model that is fetched, and a checkpoint without checksums of pieces
        bucket.files.put(str(tmp_path / name), f"{bucket.url}/{name}", recursive=True)
        torch.testing.assert_close(tensors(f"{bucket.url}/{name}"), tensors(tmp_path / name), atol=0, rtol=0)

    whole = bucket.files.cat_file(file := f"{run}/global_step6/weights-00000.safetensors")
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for content, problem in [(flipped, "checksum"), (whole[:-4], "instead of"), (b"\xff" * 8 + whole[8:], "header")]:
        bucket.files.pipe_file(file, content)
        with pytest.raises(UserError, match=f"(?s)is damaged: .*{problem}.*iteration=4"):
            tensors(run)


def test_a_gpt_neox_checkpoint_opens_from_a_bucket(bucket, neox_reference):
    run = neox_reference / "trajectory" / "checkpoints"
    bucket.files.put(str(run), f"{bucket.url}/neox", recursive=True)
    stored, local = open_model(f"{bucket.url}/neox"), open_model(run)
    assert stored.progress == local.progress and stored.source.startswith(bucket.url)
    assert all(stored.read(name).equal(local.read(name)) for name in LanguageModel(local.config).shard_specs())


@pytest.mark.extended
def test_a_finished_run_notices_that_its_load_in_a_bucket_holds_other_weights(bucket, unbroken, tmp_path, capsys):
    def upload(step):
        for file in api.export(unbroken, tmp_path / f"hf{step}", iteration=step).iterdir():
            bucket.files.put_file(str(file), f"{bucket.url}/model/{file.name}")

    keys = {"load": f"{bucket.url}/model", "finetune": True, "train_iters": 1}
    upload(2)
    run = train(tmp_path / "run", **keys)
    train(run, **keys)
    upload(4)
    assert train_status(run, **keys) == 1
    assert "is not the one that it began from" in capsys.readouterr().err


def test_a_large_file_travels_in_parts(bucket, tmp_path):
    content = torch.randint(256, (17 << 20,), dtype=torch.uint8).numpy().tobytes()
    (tmp_path / "large").write_bytes(content)
    (path := BucketPath(f"{bucket.url}/large", 5 << 20)).upload(tmp_path / "large")
    assert sum("partNumber" in request.path for request in bucket.requests) == 4
    assert path.read_range(3, len(content) - 2) == content[3:-2]
