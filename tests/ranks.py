"""Runs several training jobs in one launch of the ranks, since starting them costs more than a tiny job does."""

import os
import sys
import threading
from pathlib import Path

from runs import poisoning, release_process_groups

from megatron.config.parallel import LaunchConfig
from megatron.run.cli import main
from megatron.run.launch.hosts import plan_hosts
from megatron.run.launch.local import local_variables, supervise


def train_in_turn(ranks, configs):
    """In a job whose name contains "poisoned", the last rank's gradient is NaN at step 7."""
    config = LaunchConfig(num_gpus=ranks)
    variables = local_variables(config, plan_hosts(config, ranks))
    assert supervise([sys.executable, __file__, *map(str, configs)], ranks, variables) == 0


if __name__ == "__main__":
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for path in sys.argv[1:]:
        if rank == 0:
            print(f"--- {path}", flush=True)
        with poisoning([7] if "poisoned" in Path(path).name and rank == ranks - 1 else []):
            if status := main(["train", path]):
                sys.exit(status)
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.cancel()  # it would end a rank that outlives its job
        release_process_groups()
