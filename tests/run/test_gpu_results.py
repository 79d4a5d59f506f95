"""The file that `python -m benchmarks.gpu` writes."""

import json

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.harness import REHEARSAL


def test_a_failing_part_stops_no_other_and_results_add_up(tmp_path, monkeypatch, capsys):
    def run(*parts):
        monkeypatch.setattr("sys.argv", ["gpu", "--rehearse", "--results", str(tmp_path / "r.json"), *parts])
        return command.main()

    monkeypatch.setenv(REHEARSAL, "1")
    parts = {"broken": lambda *_: 1 / 0, "working": lambda results, _: not results.add("speed", "case", 3)}
    monkeypatch.setattr(command, "PARTS", parts | {"later": lambda *_: True})
    assert (run("broken", "working"), run("later")) == (1, 0)
    found = json.loads((tmp_path / "r.json").read_text())
    assert [part["passed"] for part in found["parts"].values()] == [False, True, True]
    assert "ZeroDivisionError" in found["errors"]["broken"] and found["speed"] == {"case": 3}
    (tmp_path / "r.json").write_text(json.dumps(found | {"machine": {"gpu": "another"}}))
    with pytest.raises(SystemExit):
        run("later")
    assert "results of another GPU" in capsys.readouterr().err
