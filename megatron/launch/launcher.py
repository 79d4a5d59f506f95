"""Starts a command on all ranks: in this process, in child processes, or on several hosts."""

import os
from collections.abc import Callable

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch.hosts import plan_hosts
from megatron.launch.local import local_variables, python_command, supervise
from megatron.launch.ranks import RankInfo
from megatron.launch.remote import launch_on_hosts
from megatron.messages import UserError


def launch(
    command: str, argv: list[str], config: LaunchConfig, world_size: int, run_here: Callable[[RankInfo], int]
) -> int:
    """Run a command on every rank and return the job's exit status. A single local rank is a call of `run_here`."""
    plan = plan_hosts(config, world_size)
    if plan.world_size != world_size:
        raise UserError(
            f"this job needs {world_size} ranks, but the launch settings give {plan.world_size}.\n"
            "Change `num_gpus`, `num_nodes`, `include`, `exclude` or the hostfile."
        )
    saves_on_stop = command == "train"  # the other commands have nothing to save, so Ctrl-C ends them at once
    if plan.remote:
        return launch_on_hosts("megatron.run", [command, *argv], config, plan, saves_on_stop)
    variables = local_variables(config, plan)
    if world_size > 1:
        return supervise(python_command("megatron.run", [command, *argv]), world_size, variables, saves_on_stop)
    return _run_in_process(run_here, variables)


def _run_in_process(run_here: Callable[[RankInfo], int], job_variables: dict[str, str]) -> int:
    info = RankInfo(rank=0, local_rank=0, world_size=1, local_world_size=1)
    variables = {**job_variables, **info.variables()}
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        return run_here(info)
    finally:
        # Otherwise a later command in this process would be detected as a rank.
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
