"""Starts launchers and ranks for tests, and finds whatever processes they leave behind."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 240

# Like ssh, these give the command a session of its own and pipes that close when the client is gone.
SSH = """
import subprocess, sys
words = sys.argv[1:]
while words[0] == "-o":
    del words[:2]
if words[0] == "unreachable":
    print("Permission denied (publickey).", file=sys.stderr)
    sys.exit(255)
command = "echo 127.0.0.1" if words[1:] == ["hostname", "-I"] else " ".join(words[1:])
sys.exit(subprocess.call(["/bin/sh", "-c", command]))
"""
PDSH = """
import os, subprocess, sys, threading
words = sys.argv[sys.argv.index("-w") + 1 :]
command, codes = " ".join(words[1:]), []
assert "pkill" not in command
with open(os.path.join(os.path.dirname(__file__), "pdsh.log"), "a") as log:
    print(command, file=log)

def run(number, host):
    # The shell exits at once, so that the command is no descendant of the launcher, which could then kill it.
    script = "(" + command.replace("%n", str(number)) + '; echo "status $?") &'
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "DEEPY_TEST_JOB") if name in os.environ}
    kept |= {name: f"of {host}" for name in os.environ.get("SET_BY_LOGIN", "").split()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    for line in subprocess.Popen(script, shell=True, env=kept, start_new_session=True, text=True, **pipes).stdout:
        if not line.startswith("status "):
            os.write(1, f"{host}: {line}".encode())
        elif code := int(line.split()[1]):
            codes.append(code)
            os.write(2, f"pdsh@here: {host}: ssh exited with exit code {code}\\n".encode())

threads = [threading.Thread(target=run, args=pair) for pair in enumerate(words[0].split(","))]
[thread.start() for thread in threads], [thread.join() for thread in threads]
sys.exit(max(codes, default=0))
"""


class Jobs:
    """Marks each process through its environment, so that only this test's descendants are ever looked at or killed."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._logs = {}

    def start(self, *command, cwd=None, **variables):
        environment = {**os.environ, "PYTHONPATH": ROOT, "DEEPY_TEST_JOB": self._mark, **variables}
        log = self.folder / f"job{len(self._logs)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env={name: str(value) for name, value in environment.items()},
                cwd=cwd or self.folder,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._logs[process] = log
        return process

    def output(self, *processes):
        return "".join(self._logs[process].read_text() for process in processes or self._logs)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := condition()):
            over = all(process.poll() is not None for process in self._logs) and not self.alive()
            assert (time.monotonic() < deadline and not over) or condition(), self.output()
            time.sleep(0.1)
        return result

    def finish(self, *processes, seconds=PATIENCE_SECONDS):
        """The exit statuses, once nothing is left of the job."""
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in processes) or self.alive():
            assert time.monotonic() < deadline, f"still running: {self.alive()}\n{self.output()}"
            time.sleep(0.2)
        return [process.returncode for process in processes]

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("DEEPY_TEST_JOB") == self._mark:
                    found.append(process)
        return found

    def stand_in_programs(self, **sources):
        """A PATH that begins with these Python programs."""
        folder = self.folder / "bin"
        folder.mkdir(exist_ok=True)
        for name, source in sources.items():
            (folder / name).write_text(f"#!{sys.executable} -S\n{source}")
            (folder / name).chmod(0o755)
        return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture
def jobs(tmp_path):
    if sys.platform != "linux":
        pytest.skip("these tests read other processes' environments")
    started = Jobs(tmp_path)
    yield started
    for process in started.alive():
        with contextlib.suppress(psutil.Error):
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
