import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.run.cli import main
from megatron.tracking.metrics_file import MetricsWriter, read_metrics

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "metrics_v1.jsonl"


@pytest.fixture
def figures(monkeypatch):
    pytest.importorskip("matplotlib")
    from megatron.tracking import plot

    drawn, draw = [], plot.draw_curves
    monkeypatch.setattr(plot, "draw_curves", lambda *arguments: drawn.append(draw(*arguments)) or drawn[-1])
    return drawn


def test_metrics_are_read_without_numpy_or_matplotlib():
    code = "import sys, megatron.tracking.metrics_file; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_plot_draws_each_run_as_it_stands_after_restarts(tmp_path, figures, capsys):
    other = tmp_path / r"_costs $\5 or $6"
    MetricsWriter(other, "third", 0).record(10, {"train/loss": 1.5})
    assert main(["plot", str(FORMAT_1), str(other), "-o", str(tmp_path / "new" / "a.png"), "--log-y"]) == 0
    assert (tmp_path / "new" / "a.png").read_bytes().startswith(b"\x89PNG")
    panels = {panel.get_title(): [line.get_xydata().tolist() for line in panel.lines] for panel in figures[0].axes}
    assert list(panels) == ["train/loss", "valid/loss", "train/grad_norm"]
    assert panels["train/loss"] == [[[10, 5.5], [20, 4.25], [30, 3.5]], [[10, 6.0]], [[10, 1.5]]]
    assert panels["valid/loss"] == [[[30, 3.75]], [], []]
    labels = [text.get_text() for text in figures[0].legends[0].get_texts()]
    assert labels == [f"{FORMAT_1} (first)", f"{FORMAT_1} (second)", str(other)]
    shown = capsys.readouterr()
    assert "metrics_v1.jsonl:4" in shown.err
    assert "train/loss 3.5 at step 30" in shown.out


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "metrics.jsonl does not exist"),
        ("step,loss\n1,2\n", [], "holds no records"),
        ('{"step": 1, "train/loss": 2, "format": 2}', [], "metrics.jsonl:1 has format 2"),
        ('{"step": 1, "train/loss": 2}', ["--metrics", "loss"], "no run has a metric 'loss'. They have: train/loss"),
        ('{"step": 1, "train/loss": 2}', ["-o", "curves.txt"], "ends in .png"),
        ('{"step": 1, "train/loss": 2}', ["-o", "metrics.jsonl/a.png"], "cannot be written"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, figures, capsys, content, flags, message):
    monkeypatch.chdir(tmp_path)
    if content:
        Path("metrics.jsonl").write_text(content)
    assert main(["plot", ".", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("values", [[None, None], [0, -1], [None, 2.5]])
def test_a_curve_with_nothing_to_take_the_logarithm_of_is_drawn(tmp_path, values):
    lines = [json.dumps({"step": step, "train/loss": value}) for step, value in enumerate(values)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert main(["plot", str(tmp_path), "--log-y", "-o", str(tmp_path / "curves.png")]) == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 8), st.integers(1, 5), st.booleans()), max_size=6))
def test_any_history_of_restarts_reads_as_the_surviving_records(tmp_path_factory, attempts):
    folder = tmp_path_factory.mktemp("run")
    path, expected = folder / "metrics.jsonl", {}
    path.touch()
    for number, (run, start, length, torn) in enumerate(attempts):
        writer = MetricsWriter(folder, run, start)
        expected[run] = {step: value for step, value in expected.get(run, {}).items() if step <= start}
        for step in range(start + 1, start + 1 + length):
            writer.record(step, {"train/loss": number})
            expected[run][step] = number
        with path.open("a") as file:
            file.write('{"step": 1' * torn)
    assert {run: curves["train/loss"] for run, curves in read_metrics(path).runs.items()} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "metrics.jsonl"
    path.write_text(json.dumps({"step": 1, "a": 2.5, "b": None}) + "\r\n\r\n", encoding=encoding, newline="")
    metrics = read_metrics(path)
    assert metrics.runs[""]["a"] == {1: 2.5}
    assert math.isnan(metrics.runs[""]["b"][1])
    assert not metrics.unreadable_lines
