import json
import math
import os
import pty
import re
import socket
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from megatron.config.schema.training import LoggingConfig
from megatron.progress import EtaEstimator
from megatron.tracking.metrics_file import read_metrics
from megatron.tracking.reporter import Reporter
from megatron.tracking.trackers import Histogram
from tests.support.browser import page  # noqa: F401


def reporter(folder, run_id="one", start_step=0, **keys):
    config = LoggingConfig(**keys)
    return Reporter(config, log_dir=folder, run_id=run_id, start_step=start_step, total_steps=10, settings={"seed": 7})


def attempt(folder, run_id, start_step, losses, **keys):
    with reporter(folder, run_id, start_step, **keys) as report:
        for step, loss in enumerate(losses, start_step + 1):
            report.advance(step)
            report.record(step, {"train/loss": loss})


def restarted_runs(folder):
    """Run `one` is killed at step 6, mid-line, and resumes from step 3. Run `two` shares its folder."""
    attempt(folder, "one", 0, [9, 8, 7, 60, 50, 40])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "train/lo')
    attempt(folder, "two", 0, [3, 2, 1])
    time.sleep(1)  # TensorBoard orders its files by the second of their creation
    attempt(folder, "one", 3, [6, 5])
    return {"one": {1: 9, 2: 8, 3: 7, 4: 6, 5: 5}, "two": {1: 3, 2: 2, 3: 1}}


def board(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def test_a_resumed_curve_is_continuous_and_runs_do_not_mix(tmp_path):
    expected = restarted_runs(tmp_path)
    metrics = read_metrics(tmp_path / "metrics.jsonl")
    assert {run: curves["train/loss"] for run, curves in metrics.runs.items()} == expected
    assert metrics.unreadable_lines == [7]
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 12  # nothing was deleted
    for run, curve in expected.items():
        events = board(tmp_path / "tensorboard" / run).Tensors("train/loss")
        assert [(event.step, make_ndarray(event.tensor_proto).item()) for event in events] == list(curve.items())


def test_tensorboard_shows_the_curves_in_a_browser(tmp_path, page):  # noqa: F811
    expected = restarted_runs(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path, "--host=127.0.0.1", f"--port={port}"]
    server = subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)})
    try:
        address = f"http://127.0.0.1:{port}"
        for run, curve in expected.items():
            url = f"{address}/data/plugin/scalars/scalars?tag=train/loss&run=tensorboard/{run}"
            assert [(step, value) for _, step, value in fetch_when_ready(url, server)] == list(curve.items())
        page.goto(f"{address}/?forceSVG=true#timeseries")
        card = page.locator("scalar-card", has_text="train/loss")
        lines = card.locator("line-chart .series-view svg path[d]")
        lines.nth(3).wait_for(state="attached")  # each run's curve, raw and smoothed
        assert sorted(line.get_attribute("d").count("L") + 1 for line in lines.all()) == [3, 3, 5, 5]
        for run, curve in expected.items():
            # The table under the chart: smoothed value, last value, last step.
            row = card.locator("tb-data-table-content-row", has_text=f"tensorboard/{run}")
            assert row.inner_text().split()[2:4] == [str(curve[max(curve)]), str(max(curve))]
        page.screenshot(path=tmp_path / "tensorboard.png")
    finally:
        server.terminate()
        server.wait()


def fetch_when_ready(url, server):
    deadline = time.monotonic() + 120
    while True:
        try:
            return json.load(build_opener(ProxyHandler({})).open(url))
        except OSError:
            if server.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def test_records_are_strict_json_and_on_disk_at_once(tmp_path):
    with reporter(tmp_path) as report:
        report.record(1, {"train/loss": math.nan, "train/grad_norm": torch.tensor(math.inf), "train/lr": np.float32(2)})
        record = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert (record["step"], record["train/loss"], record["train/grad_norm"], record["train/lr"]) == (1, None, None, 2)


def test_histograms_text_graph_and_embeddings_reach_tensorboard(tmp_path, capsys):
    from tensorboard.plugin_util import markdown_to_safe_html

    model = torch.nn.Sequential(torch.nn.Embedding(6, 4), torch.nn.Dropout(0.5), torch.nn.Linear(4, 6))
    random_state = torch.get_rng_state()
    with reporter(None, tensorboard_dir=str(tmp_path)) as report:
        report.histograms(2, {"weights/w": Histogram([-1.0, 0.0, 2.0], [3, 5], -1.0, 2.0, 1.0, 9.0, 8)})
        report.text(2, "sample", "# a\n\n*b* <img src=x>")
        report.graph(model, torch.zeros(1, 3, dtype=torch.long))
        report.embeddings(2, model[0].weight.bfloat16(), ["a", " b", "\n", "c\td", ""])
    assert "warning" not in capsys.readouterr().err
    assert model.training
    assert torch.equal(random_state, torch.get_rng_state())
    events = board(tmp_path / "one")
    buckets = make_ndarray(events.Tensors("weights/w")[0].tensor_proto)
    assert buckets[buckets[:, 2] > 0].tolist() == [[-1, 0, 3], [0, 2, 5]]
    shown = markdown_to_safe_html(make_ndarray(events.Tensors("sample/text_summary")[0].tensor_proto).item())
    assert shown == "<pre># a\n\n*b* &lt;img src=x&gt;</pre>"
    assert "aten::embedding" in {node.op for node in events.Graph().node}
    projector = tmp_path / "one" / "00002" / "tokens"
    assert (projector / "metadata.tsv").read_text().splitlines() == ["a", "␣b", "\\n", "c\\td", "(empty)"]
    assert np.loadtxt(projector / "tensors.tsv").shape == (5, 4)


def test_failing_trackers_warn_once_and_recover(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (tmp_path / "tensorboard").write_text("a file in the folder's place")
    (tmp_path / "metrics.jsonl").mkdir()
    with reporter(tmp_path, use_wandb=True) as report:
        report.record(1, {"train/loss": 3.0})
        report.record(2, {"train/loss": 2.0})
        (tmp_path / "metrics.jsonl").rmdir()
        report.record(3, {"train/loss": 1.0})
    shown = capsys.readouterr()
    assert re.findall(r"warning: (\S+) failed", shown.err) == ["TensorBoard", "W&B", "metrics.jsonl"]
    assert "pip install" in shown.err and "wandb.txt" in shown.err
    assert shown.out.count("loss") == 3
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["start_step"] == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_does_not_stop_or_block_the_run(tmp_path, capsys, monkeypatch):
    from tensorboard.summary.writer.record_writer import RecordWriter

    def full(self, data):
        raise OSError(28, "No space left on device")

    with reporter(tmp_path) as report:
        monkeypatch.setattr(RecordWriter, "write", full)
        for step in range(1, 4):
            report.record(step, {f"valid/loss/{source}": 1.0 for source in range(2000)})
    assert capsys.readouterr().err.count("TensorBoard failed") == 1
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 3


def test_one_wandb_run_across_restarts(tmp_path, monkeypatch, capsys):
    key = "0123456789abcdef" * 2 + "01234567"
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": key}.items():
        monkeypatch.setenv(name, value)
    wandb = pytest.importorskip("wandb")
    keys = {"use_wandb": True, "wandb_project": "novels", "wandb_group": "g", "wandb_run_name": "first"}
    try:
        attempt(tmp_path, "one", 0, [9.0, 8.0], **keys)
        time.sleep(1)
        with reporter(tmp_path, "one", 2, **keys) as report:
            report.record(3, {"train/loss": 7.0})
            report.histograms(3, {"weights/w": Histogram([0.0, 1.0], [4], 0.0, 1.0, 2.0, 1.0, 4)})
            report.text(3, "sample", "<b>")
    finally:
        wandb.teardown()
    assert "failed" not in capsys.readouterr().err
    records = [r for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for r in wandb_records(path)]
    runs = [(r.run.run_id, r.run.project, r.run.run_group, r.run.display_name) for r in records if r.HasField("run")]
    assert runs == [("one", "novels", "g", "first")] * 2
    rows = [{i.key or i.nested_key[0]: i.value_json for i in r.history.item} for r in records if r.HasField("history")]
    losses = [(float(row["step"]), float(row["train/loss"])) for row in rows if "train/loss" in row]
    assert losses == [(1, 9), (2, 8), (3, 7)]
    assert {"weights/w", "sample"} <= {name for row in rows for name in row}
    assert ("seed", "7") in [(item.key, item.value_json) for r in records for item in r.config.update]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def wandb_records(path):
    """A LevelDB log: after a 7-byte header, chunks that stay within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, pieces = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        length, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        pieces += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        offset += -offset % 32768 if -offset % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_a_log_gets_plain_lines_and_warnings(capsys):
    values = {"train/loss": 2.5, "train/tokens_per_second": 12345.6, "train/mfu": 0.412, "train/data_wait_share": 0.9}
    with reporter(None) as report:
        report.advance(1)
        report.advance(2)
        for _ in range(3):
            report.record(2, values)
        report.record(2, {"valid/loss": 2.75})
        report.say("[bold]\x1b[2J")
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "step 2/10 | loss 2.5000 | 12,346 tokens/s | MFU 41.2% | 0:00:00 left"
    assert lines[3].startswith("warning: the model waits for data 90% of the time")
    assert lines[4:] == ["step 2/10 | validation loss 2.7500", "[bold]\\x1b[2J"]


def test_a_terminal_gets_a_bar():
    program = """
from megatron.tracking.reporter import ConsoleDisplay
display = ConsoleDisplay(0, 10)
display.progress.advance(1), display.progress.advance(4)
display.record(4, {"train/loss": 2.5, "train/tokens_per_second": 1234567.0, "train/mfu": 0.5})
display.progress.say("[/bold] :smile:")
display.progress.close()
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"}
    process = subprocess.Popen([sys.executable, "-c", program], stdout=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"4/10 ━.* loss 2.5000  1,234,567 tokens/s  MFU 50.0% +0:00:00 left", text)
    assert "[/bold] :smile:\r\n" in text
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l")  # the cursor is back


@pytest.mark.parametrize(("total", "left"), [(1103, "0:33:20 left"), (100_103, "2d 7h left")])
def test_time_left_leaves_out_the_first_step(total, left):
    times = iter([500.0, 502.0, 504.0])
    eta = EtaEstimator(total, lambda: next(times))
    eta.advance(101)
    assert eta.time_left() == ""
    eta.advance(102)
    eta.advance(103)
    assert eta.time_left() == left
