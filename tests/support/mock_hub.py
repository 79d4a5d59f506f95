"""A Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/model"


class Hub:
    def __init__(self):
        self.commits, self.branches, self.requests = {}, {}, []
        self.failing = {}
        """The status to answer with, by the end of a request's path."""
        self.on_request = lambda path: None

    def push(self, folder, branch="main"):
        self.newest = self.branches[branch] = f"{len(self.commits) + 1:040x}"
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.commits[self.newest] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def answer(self, path):
        self.requests.append(path)
        self.on_request(path)
        for end, status in self.failing.items():
            if path.endswith(end):
                return status, {}, b""
        if f"/{NAME}" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, file = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = revision if revision in self.commits else self.branches.get(revision, self.newest)
        files = self.commits[commit]
        if action == "tree":
            listed = [{"type": "file", "path": n, "size": len(data), "oid": _hash(data)} for n, data in files.items()]
            return 200, {}, json.dumps(listed).encode()
        if action != "resolve":
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[file])}"'}, files[file]


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(cache, monkeypatch):
    """Points the hub's client at a new hub, with an empty cache and no pause between its tries."""
    from huggingface_hub import constants, hf_api

    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
