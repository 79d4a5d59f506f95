"""`--upload-nomic` with Nomic's own client, against a mock of the service on loopback."""

import io
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.support.mapped import FIXTURES, run_map
from tests.support.scored import read_scores

for library in ("embedding_atlas", "openTSNE", "matplotlib", "nomic"):
    pytest.importorskip(library)
feather = pytest.importorskip("pyarrow.feather")

SCORES = FIXTURES / "scores_v1"
ORGANIZATION = {"slug": "team", "organization_id": "o", "user_id": "u", "access_role": "OWNER"}


class Atlas(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.datasets, self.received, self.requests, self.is_full = {}, [], [], False

    def add(self, slug, is_public, samples=0):
        projection = {"id": "p"}
        index = {"id": "i", "index_name": slug, "indexed_field": None, "projections": [projection]}
        dataset = {"id": str(uuid.uuid4()), "slug": slug, "organization_slug": "team", "project_name": slug}
        dataset |= {"is_public": is_public, "total_datums_in_project": samples, "unique_id_field": "id"}
        dataset |= {
            "modality": None,
            "insert_update_delete_lock": False,
            "project_fields": [],
            "atlas_indices": [index],
        }
        self.datasets[slug] = self.datasets[dataset["id"]] = dataset
        return dataset

    def answer(self, path, body):
        self.requests.append(path)
        match path.split("/")[2:]:
            case ["user"]:
                return 200, {"sub": "u", "default_organization": "o", "organizations": [ORGANIZATION]}
            case ["organization", "team"]:
                return 200, {"id": "o"}
            case ["project", "create"]:
                dataset = self.add(json.loads(body)["project_name"], json.loads(body)["is_public"])
                return 201, {"slug": dataset["slug"], "project_id": dataset["id"]}
            case ["project", "data", "add", "arrow"] if self.is_full:
                return 400, "Adding more datums exceeds your organization limit"
            case ["project", "data", "add", "arrow"]:
                self.received.append(table := feather.read_table(io.BytesIO(body)))
                self.datasets[table.schema.metadata[b"project_id"].decode()]["total_datums_in_project"] += len(table)
                return 200, {}
            case ["project", "index", *_]:
                return 200, {"job_id": "j", "index_id": "i"}
            case ["project", *_, name] if name in self.datasets:
                return 200, self.datasets[name]
        return 404, {"detail": "not found"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, answer = self.server.answer(self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def atlas(tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(json.dumps({"token": "made-up", "tenant": "production", "expires": None}))
    monkeypatch.setattr("nomic.cli.nomic_base_path", tmp_path)
    with Atlas() as server:
        monkeypatch.setenv("ATLAS_API_PATH", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return [SCORES, "--output", tmp_path_factory.mktemp("upload")]


def test_an_upload_happens_only_when_asked_and_is_private(atlas, command, capsys):
    assert (run_map(*command), atlas.requests) == (0, [])
    assert run_map(*command, "--upload-nomic", "mine") == run_map(*command, "--upload-nomic", "ours", "--public") == 0

    assert [atlas.datasets[name]["is_public"] for name in ("mine", "ours")] == [False, True]
    sent, scores = atlas.received[0].to_pydict(), read_scores(SCORES)
    assert (sent["id"], sent["text"]) == ([str(number) for number in range(60)], scores["text"][:60])
    assert np.array_equal(atlas.received[0]["_embeddings"].to_pylist(), np.float16(scores["embedding"][:60]))
    assert atlas.requests.count("/v1/project/index/create") == 2
    printed = capsys.readouterr().out
    assert "private dataset team/mine" in printed and "PUBLIC dataset team/ours" in printed


@pytest.mark.parametrize(
    ("is_public", "samples", "flags", "words"),
    [
        (True, 0, [], "has a PUBLIC dataset team/my-data of 0 samples"),
        (False, 0, ["--public"], "has a private dataset team/my-data"),
        (False, 7, [], "of 7 samples"),
        (None, 0, [], "does not say who can see"),
    ],
)
def test_nothing_goes_into_a_dataset_that_is_not_as_asked(atlas, command, capsys, is_public, samples, flags, words):
    atlas.add("my-data", is_public, samples)

    assert run_map(*command, "--upload-nomic", "My_Data", *flags) == 1

    assert words in capsys.readouterr().err
    assert atlas.received == [] and "/v1/project/remove" not in atlas.requests


def test_samples_that_the_service_refuses_are_not_reported_as_uploaded(atlas, command, capsys):
    atlas.is_full = True

    assert run_map(*command, "--upload-nomic", "mine") == 1
    assert "Only 0 of 60 samples" in capsys.readouterr().err
