"""Runs `deepy map`, and reads and serves what it wrote."""

import json
import threading
from contextlib import contextmanager
from pathlib import Path

from megatron.run.cli import main

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def run_map(*arguments):
    return main(["map", *map(str, arguments)])


def map_of(scores):
    return Path(f"{scores}-map")


def section(folder, title):
    """The rows of the first table under a heading, or else its text."""
    text = (folder / "report.md").read_text().partition(f"## {title}")[2].partition("\n#")[0]
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")][2:] or text


@contextmanager
def served(site):
    from megatron.datamap.viewers import open_server

    with open_server(site, 0) as server:
        assert server.server_address[0] == "127.0.0.1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
