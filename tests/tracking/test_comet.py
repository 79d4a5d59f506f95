"""Comet's real client, offline."""

import json
import os
import zipfile

import pytest

from tests.support.runs import deepy, metric, write_config


def test_comet_gets_the_metrics_and_nothing_that_was_not_asked_for(tmp_path):
    pytest.importorskip("comet_ml", reason="needs the extra `comet`")
    keys = {"use_comet": True, "comet_project": "books", "comet_tags": ["tiny"], "comet_others": {"who": "us"}}
    config = write_config(run := tmp_path / "run", train_iters=2, **keys)
    done = deepy("train", config, env=os.environ | {"COMET_START_ONLINE": "0", "HOME": str(tmp_path)})
    assert done.returncode == 0 and "Comet failed" not in done.stderr, done.stderr
    with zipfile.ZipFile(next((run / "comet").glob("*.zip"))) as archive:
        described = json.loads(archive.read("experiment.json"))
        text = archive.read("messages.json").decode()
    assert (described["project_name"], described["tags"]) == ("books", ["tiny"])
    metrics = [found for line in text.splitlines() if (found := json.loads(line)["payload"].get("metric"))]
    losses = {one["step"]: one["metricValue"] for one in metrics if one["metricName"] == "train/loss"}
    assert losses == metric(run, "train/loss")
    assert '"who"' in text and "hidden_size" in text and "git_metadata" not in text and "source_code" not in text
