"""The real W&B client against a stand-in for its server, on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatron.config.build import build_config
from megatron.tracking.reporter import Reporter

MODEL = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "max_position_embeddings": 8}


class Site(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.endswith("graphql"):
            return self.answer(503 if self.server.uploads_fail else 200, {})
        request = json.loads(body)
        variables = request.get("variables") or {}
        if "createRunFiles" in request["query"]:
            return self.answer(200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}})
        if "upsertBucket" not in request["query"]:
            return self.answer(200, {"data": {"viewer": {"id": "1", "entity": "lab", "flags": "{}"}}})
        name, project = variables.get("name"), variables.get("project")
        if name in self.server.deleted:
            message = f"run {name} was previously created and deleted; try a new run id"
            return self.answer(409, {"errors": [{"message": message}]})
        if name:
            self.server.runs.add((project, name))
        bucket = {"id": "1", "name": name, "project": {"id": "1", "name": project, "entity": {"name": "lab"}}}
        return self.answer(200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}})

    def answer(self, status, content):
        payload = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.runs, server.deleted, server.uploads_fail = set(), set(), False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "home"))
        variables |= {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
        for name, value in {**variables, "ERROR_REPORTING": "false", "MODE": "online"}.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setattr("megatron.tracking.trackers.WANDB_FINISH_SECONDS", 1.0)
        yield server
        wandb.teardown()
        server.shutdown()


def report(folder, **keys):
    config = build_config({**MODEL, "use_wandb": True, **keys})[0].logging
    with Reporter(config, log_dir=folder, run_id="one", start_step=0, total_steps=1, settings={}) as reporter:
        reporter.record(1, {"train/loss": 1.0})


def test_a_deleted_run_goes_on_under_another_id_in_the_project_that_the_user_named(site, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_PROJECT", "from-variable")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "4")  # the client repeats a refused request for that long
    site.deleted = {"one"}
    report(tmp_path)
    (fresh,) = re.findall(r"was deleted on W&B, so it goes on there as (one-\w+)", capsys.readouterr().err)
    report(tmp_path, wandb_project="neox")
    assert site.runs == {("from-variable", fresh), ("neox", fresh)}


def test_a_server_that_takes_no_uploads_does_not_hold_up_the_end(site, tmp_path, capsys):
    site.uploads_fail = True
    report(tmp_path)
    assert site.runs == {("neox", "one")}
    assert "warning: W&B failed" in capsys.readouterr().err
