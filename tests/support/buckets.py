"""S3 servers on loopback, behind a relay that notes each request and can make it fail."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
import s3fs

from tests.support.runs import ROOT

KEY, SECRET = "tester", "a-secret-for-tests"
CUT = "the connection drops halfway through the answer"


class Request(NamedTuple):
    method: str
    path: str
    range: str | None


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, self.path, self.headers.get("Range")))
        fault = self.server.fault(request)
        if fault and fault != CUT:
            status = fault
            headers, content = [], b"<Error><Code>InternalError</Code><Message>made to fail</Message></Error>"
            content = content if self.command != "HEAD" else b""
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = upstream.getresponse()
            status, headers, content = answer.status, answer.getheaders(), answer.read()
            upstream.close()
        headers = {name.lower(): value for name, value in headers}
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = str(len(content))
        with suppress(ConnectionError):  # a test has killed the client
            self.send_response_only(status)
            for name in headers.keys() - {"transfer-encoding", "connection"}:
                self.send_header(name, headers[name])
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == CUT else content)
            self.close_connection |= fault == CUT

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        with suppress(ConnectionError):
            super().handle()


class Bucket:
    """A new bucket. `fault` gets each of Deepy's requests, and may answer it with a status or CUT."""

    def __init__(self, kind, port, relay):
        self.kind, self._port, self._relay, self.name = kind, port, relay, f"test-{uuid.uuid4().hex[:8]}"
        self.url, self.requests = f"s3://{self.name}", relay.requests
        options = {"skip_instance_cache": True, "use_listings_cache": False}
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}", **options)
        self.files.mkdir(self.name)

    def fail(self, fault):
        self._relay.fault = fault or (lambda request: None)

    def names(self, folder):
        return {name.rpartition("/")[2] for name in self.files.ls(f"{self.url}/{folder}")}

    @contextmanager
    def checking_credentials(self):
        """moto takes any, unless it is told otherwise."""

        def tell(unchecked_requests):
            if self.kind == "moto":
                connection = http.client.HTTPConnection("127.0.0.1", self._port)
                connection.request("POST", "/moto-api/reset-auth", unchecked_requests, {"Content-Type": "text/plain"})
                assert connection.getresponse().status == 200

        tell("0")
        try:
            yield
        finally:
            tell("inf")


@contextmanager
def serving(kind, folder):
    """Yields the port of `moto` or `minio`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if kind == "minio":
        if not (program := shutil.which("minio") or shutil.which("minio", path=ROOT / "build" / "minio" / "bin")):
            pytest.skip("needs minio, which `make test-extended` installs if micromamba is there")
        command = [program, "server", str(folder), "--address", f"127.0.0.1:{port}", "--certs-dir", str(folder / ".c")]
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **quiet) as server:
        try:
            while not _is_ready(port, "/minio/health/cluster" if kind == "minio" else "/"):
                assert server.poll() is None
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


@contextmanager
def new_bucket(kind, port, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.upstream, relay.requests, relay.fault = port, [], lambda request: None
        threading.Thread(target=relay.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries that a test sees are Deepy's
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield Bucket(kind, port, relay)
        finally:
            relay.shutdown()


def _is_ready(port, path):
    with suppress(OSError):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False
