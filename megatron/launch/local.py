"""Starts and supervises the ranks of a job on one machine.

The supervisor starts one process for each rank, and then polls. It forwards stop signals, so that the job can save,
and it ends all ranks as soon as one fails. The ranks write their errors to files, of which it shows the first.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch import hosts
from megatron.launch.failures import REPORT_VARIABLE, Failure, JobFailed, first_failure, read_failures, restore_cursor
from megatron.launch.ranks import RankInfo, slurm_allocated_hosts
from megatron.messages import UserError, notice
from megatron.signals import STOP_SIGNALS, block_signals, handle_signals

PACKAGE_PARENT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.05
STOPPING_NOTICE = "stopping after this step. Press Ctrl-C again to end at once, without saving."
# Time for interrupted ranks to close their logs. A rank inside a collective does not react, and is killed.
_GRACE_SECONDS = 3.0


def supervise(command: Sequence[str], world_size: int, variables: Mapping[str, str], saves_on_stop: bool = True) -> int:
    """Run `command` once per rank. Return 0, or 128 plus the signal that ended the job. Raise if a rank fails.

    With `saves_on_stop`, the first Ctrl-C asks the job to save and stop, and only the second ends it at once.
    """
    environment = {"OMP_NUM_THREADS": str(threads_per_rank(world_size)), **os.environ, **variables}
    is_installed = Path(sysconfig.get_path("purelib")).resolve() == PACKAGE_PARENT
    if not is_installed:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_PARENT), environment.get("PYTHONPATH")]))

    with (
        queue_signals() as signals,
        tempfile.TemporaryDirectory(prefix="deepy-") as report_folder,
        ChildProcesses() as ranks,
    ):
        for rank in range(world_size):
            rank_variables = RankInfo(rank, rank, world_size, world_size).variables()
            stdin = subprocess.DEVNULL if rank > 0 else None
            # A rank that is still importing has no logs to close, and would answer an interrupt with a traceback.
            with block_signals([signal.SIGINT]):
                ranks.start(command, env={**environment, **rank_variables, REPORT_VARIABLE: report_folder}, stdin=stdin)
        status, message = _wait_for_ranks(ranks, signals, Path(report_folder), saves_on_stop)
        ranks.signal_leaders(signal.SIGINT)
        ranks.wait(_GRACE_SECONDS)
    if status:
        restore_cursor()
    if message:
        raise JobFailed(message, status)
    return status


def python_command(module: str, argv: Sequence[str]) -> list[str]:
    """Return the command line that runs `module` in this interpreter."""
    # -P: the working directory may be a GPT-NeoX checkout, with a `megatron` of its own.
    return [sys.executable, "-P", "-m", module, *argv]


def local_variables(config: LaunchConfig, plan: hosts.HostPlan) -> dict[str, str]:
    """Return the environment variables that all ranks of a job on this machine share."""
    num_allocated = len(slurm_allocated_hosts())
    if num_allocated > 1:
        notice(f"Slurm allocated {num_allocated} nodes, but this job uses one. Start it with srun to use them all.")
    variables = {"MASTER_ADDR": config.master_addr or "127.0.0.1", "MASTER_PORT": str(_free_port(config.master_port))}
    (slots,) = plan.slots.values()
    if plan.skips_slots and hosts.gpu_count():
        # Slots count among the GPUs that this process may use, so a scheduler's choice holds.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible:
            devices = [visible.split(",")[slot] for slot in slots]
        else:
            devices = [str(slot) for slot in slots]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return variables


def threads_per_rank(num_ranks: int) -> int:
    """Divide the cores that this process may use among `num_ranks` ranks."""
    if hasattr(os, "sched_getaffinity"):
        num_cores = len(os.sched_getaffinity(0))
    else:
        num_cores = os.cpu_count() or 1
    return max(1, num_cores // num_ranks)


class ChildProcesses:
    """A context manager for child processes that never outlive this one.

    Each child leads a process group, so that its data loader's workers end with it.
    """

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "ChildProcesses":
        # The pipe closes however this process ends, by SIGKILL too. The shell then kills the groups written to it.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", 'while read -r id; do ids="$ids -$id"; done; kill -s KILL -- $ids'],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *error: object) -> None:
        self.signal_groups(signal.SIGKILL)
        self._reaper.kill()
        self._reaper.communicate()
        self.wait(10)

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a child. The `options` are those of `subprocess.Popen`."""
        process = subprocess.Popen(command, start_new_session=True, **options)
        self.processes.append(process)
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % process.pid)
        return process

    def signal_leaders(self, signum: int) -> None:
        """Send a signal to the children, and not to the processes that they have started."""
        for process in self.processes:
            process.send_signal(signum)

    def signal_groups(self, signum: int) -> None:
        """Send a signal to each child's whole process group."""
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signum)

    def wait(self, seconds: float) -> None:
        """Wait until all children have ended, or `seconds` have passed."""
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in self.processes) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def queue_signals() -> Iterator[list[int]]:
    """Collect signals in a list, so that none interrupts a launcher halfway through starting or stopping ranks."""
    signals: list[int] = []

    def enqueue(signum: int, frame: FrameType | None) -> None:
        signals.append(signum)

    with handle_signals([*STOP_SIGNALS, signal.SIGINT, signal.SIGTSTP], enqueue):
        yield signals


def _wait_for_ranks(
    ranks: ChildProcesses, signals: list[int], report_folder: Path, saves_on_stop: bool
) -> tuple[int, str | None]:
    """Act on queued signals until the job is over. Return its exit status, and the error if a rank failed."""
    forwarded: set[int] = set()
    status = 0  # set by the first Ctrl-C
    while True:
        while signals:
            signum = signals.pop(0)
            if signum == signal.SIGINT and saves_on_stop and not status:
                status = 128 + signum
                notice(STOPPING_NOTICE)
                signum = signal.SIGUSR1  # a stop request, at which the ranks save
            if signum in STOP_SIGNALS:
                forwarded.add(signum)
                ranks.signal_leaders(signum)
            elif signum == signal.SIGTSTP:
                # Ctrl-Z reaches only this process, because the ranks have sessions of their own.
                ranks.signal_groups(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                ranks.signal_groups(signal.SIGCONT)
            else:  # a second Ctrl-C, or the first if there is nothing to save
                return 128 + signum, None

        # None for a rank that is running, and -N for one that signal N ended.
        exit_codes = [process.poll() for process in ranks.processes]
        for signum in forwarded:
            if -signum in exit_codes:  # the signal came while there was nothing to save
                return status or 128 + signum, None
        if any(exit_codes):
            return _explain_failure(exit_codes, read_failures(report_folder))
        if None not in exit_codes:
            return status, None
        time.sleep(POLL_SECONDS)


def _explain_failure(exit_codes: Sequence[int | None], failures: list[Failure]) -> tuple[int, str]:
    """Return the job's exit status and error: the first reported cause, or else the rank that died unreported."""
    reported = {failure.rank for failure in failures}
    unreported = [(rank, code) for rank, code in enumerate(exit_codes) if code and rank not in reported]
    if not unreported or not all(failure.is_secondary for failure in failures):
        return 1, first_failure(failures).message
    rank, code = unreported[0]
    if code > 0:
        return code, f"rank {rank} exited with status {code}."
    signum = -code
    message = f"rank {rank} was ended by signal {signum} ({signal.strsignal(signum)})."
    if signum == signal.SIGKILL:
        message += " If nobody sent that, the machine ran out of memory."
    return 128 + signum, message


def _free_port(wanted: int | None) -> int:
    """Return `wanted` if it can be bound, or any free port if it is None."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted or 0))
        except (OSError, OverflowError) as error:
            raise UserError(f"`master_port` {wanted} cannot be used: {error}. Remove it to get a free port.") from None
        return int(probe.getsockname()[1])
