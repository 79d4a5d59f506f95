"""Runs several training jobs in one launch of the ranks, since starting them costs more than a tiny job does."""

import json
import os
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch.hosts import plan_hosts
from megatron.launch.local import local_variables, supervise
from megatron.run.cli import main
from megatron.train import startup
from tests.support import planted
from tests.support.runs import poisoning, release_process_groups

FAULTS = {"wrong": planted.wrong_weight_gradient, "failing": planted.failing_matmuls}


def train_in_turn(ranks, configs):
    """In a job whose name contains "poisoned", the last rank's gradient is NaN at step 7.

    In one whose name contains a key of FAULTS, the last rank has that fault.
    """
    config = LaunchConfig(num_gpus=ranks)
    variables = local_variables(config, plan_hosts(config, ranks))
    assert supervise([sys.executable, __file__, *map(str, configs)], ranks, variables) == 0


def fast_paths_of(config, rank=0):
    """What the job's start-up check found: each path's problem, or None."""
    return json.loads(Path(f"{config}.paths-{rank}").read_text())


@contextmanager
def keeping_findings(config, rank):
    verify = startup.verify_fast_paths

    def verify_and_keep(*arguments):
        compute, findings = verify(*arguments)
        Path(f"{config}.paths-{rank}").write_text(json.dumps({finding.path: finding.problem for finding in findings}))
        return compute, findings

    with mock.patch.object(startup, "verify_fast_paths", verify_and_keep):
        yield


if __name__ == "__main__":
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for path in sys.argv[1:]:
        if rank == 0:
            print(f"--- {path}", flush=True)
        name = Path(path).name if rank == ranks - 1 else ""
        fault = next((fault for word, fault in FAULTS.items() if word in name), nullcontext)
        with poisoning([7] if "poisoned" in name else []), fault(), keeping_findings(path, rank):
            if status := main(["train", path]):
                sys.exit(status)
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.cancel()  # it would end a rank that outlives its job
        release_process_groups()
