"""A job without torch, for the launcher's tests. Its arguments are FOLDER SETTINGS_JSON [ARGUMENT...].

Ranks step in lockstep until asked to stop. A file `FOLDER/do<rank>` makes that rank misbehave in the way it names.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch.failures import run_as_rank
from megatron.launch.hosts import plan_hosts
from megatron.launch.local import local_variables, python_command, supervise
from megatron.launch.ranks import current_rank
from megatron.launch.remote import launch_on_hosts
from megatron.launch.watchdog import Watchdog
from megatron.messages import UserError, tell
from megatron.paths import expand_variables
from megatron.signals import StopRequest
from megatron.transfers import transferring

FOLDER, SETTINGS = Path(sys.argv[1]), json.loads(sys.argv[2])


class FileStore:
    def _path(self, key):
        return FOLDER / key.replace("/", "_")

    def set(self, key, value):
        self._path(key + "~").write_text(value)
        self._path(key + "~").rename(self._path(key))

    def get(self, key):
        while not self._path(key).exists():
            time.sleep(0.02)
        return self._path(key).read_bytes()

    def add(self, key, amount):
        with self._path(key).open("ab", buffering=0) as file:
            file.write(b"x" * amount)
        return self._path(key).stat().st_size


def misbehave(rank):
    order = FOLDER / f"do{rank}"
    action = order.read_text() if order.exists() else None
    if action == "raise":
        raise ZeroDivisionError(f"a bug on rank {rank}")
    if action == "mistake":
        raise UserError("data.bin is missing")
    if action == "exit":
        os._exit(7)
    if action == "lose contact":
        raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1")
    if action == "download":
        with transferring():
            while order.read_text() == action:
                time.sleep(0.1)
    while action == "hang":
        time.sleep(0.1)


def work(info):
    store = FileStore()
    if SETTINGS.get("worker"):
        subprocess.Popen(["sleep", "600"])
    with StopRequest() as stop, Watchdog(info, SETTINGS.get("timeout", 600), store) as watchdog:
        facts = {"pid": os.getpid(), "argv": sys.argv[3:], "folder": os.getcwd(), "environment": dict(os.environ)}
        facts["path"] = expand_variables(SETTINGS.get("path", ""))
        for step in itertools.count(1):
            watchdog.beat(f"step {step}")
            time.sleep(0.1)
            misbehave(info.rank)
            store.set(f"vote{step}.{info.rank}", "stop" * stop.requested)
            votes = [store.get(f"vote{step}.{rank}") for rank in range(info.world_size)]
            if any(votes):
                break
            if step == 1:
                store.set(f"ready{info.rank}", json.dumps(facts))
        for _ in range(10 * SETTINGS.get("saving_seconds", 0)):
            watchdog.beat("saving")
            time.sleep(0.1)
        store.set(f"saved{info.rank}", str(step))
    time.sleep(info.rank * SETTINGS.get("lingering_seconds", 0))
    return 0


def main():
    if info := current_rank():
        return run_as_rank(info, work)
    config = LaunchConfig(**SETTINGS["launch"])
    plan = plan_hosts(config)
    if plan.remote:
        return launch_on_hosts("tests.support.stand_in_job", sys.argv[1:], config, plan)
    return supervise(
        python_command("tests.support.stand_in_job", sys.argv[1:]), plan.world_size, local_variables(config, plan)
    )


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except UserError as error:
        tell(f"error: {error}")
        raise SystemExit(error.status) from None
