"""Child processes that never outlive their parent, and the signals that a launcher acts on.

Starts and supervises the ranks of a job on one machine.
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
from megatron.launch import hosts, ranks
from megatron.launch.failures import REPORT_VARIABLE, Failure, JobFailed, first_failure, read_failures, restore_cursor
from megatron.launch.ranks import RankInfo
from megatron.messages import UserError, notice
from megatron.signals import STOP_SIGNALS, block_signals, handle_signals

POLL_SECONDS = 0.05
STOPPING_NOTICE = "stopping after this step. Press Ctrl-C again to end at once, without saving."


class Children:
    """Each child leads a process group, so that its loader workers end with it."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "Children":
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
        process = subprocess.Popen(command, start_new_session=True, **options)
        self.processes.append(process)
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % process.pid)
        return process

    def signal_leaders(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)

    def signal_groups(self, number: int) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in self.processes) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def queued_signals() -> Iterator[list[int]]:
    """Collects signals in a list, so that none interrupts a launcher halfway through starting or stopping ranks."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)

    with handle_signals([*STOP_SIGNALS, signal.SIGINT, signal.SIGTSTP], note):
        yield received


PACKAGE_PARENT = Path(__file__).resolve().parents[2]
# Time for interrupted ranks to close their logs. A rank inside a collective does not react, and is killed.
_CLOSING_SECONDS = 3.0


def python_command(module: str, argv: Sequence[str]) -> list[str]:
    # -P: the working directory may be a GPT-NeoX checkout, with a `megatron` of its own.
    return [sys.executable, "-P", "-m", module, *argv]


def local_variables(config: LaunchConfig, plan: hosts.HostPlan) -> dict[str, str]:
    """What all ranks of a job on this machine have in their environment."""
    if len(allocated := ranks.slurm_allocated_hosts()) > 1:
        notice(f"Slurm allocated {len(allocated)} nodes, but this job uses one. Start it with srun to use them all.")
    variables = {"MASTER_ADDR": config.master_addr or "127.0.0.1", "MASTER_PORT": str(_port(config.master_port))}
    (slots,) = plan.slots.values()
    if slots != list(range(len(slots))) and hosts.gpu_count():
        # Slots count among the GPUs that this process may use, so a scheduler's choice holds.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[s] if visible else str(s) for s in slots)
    return variables


def threads_per_rank(ranks: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // ranks)


def supervise(command: Sequence[str], world_size: int, variables: Mapping[str, str], saves: bool = True) -> int:
    """Run `command` once per rank until one fails, which raises. Returns 0, or the status for a signal.

    If the job `saves` when it is asked to stop, the first Ctrl-C asks it to.
    """
    shared = {"OMP_NUM_THREADS": str(threads_per_rank(world_size)), **os.environ, **variables}
    if Path(sysconfig.get_path("purelib")).resolve() != PACKAGE_PARENT:
        shared["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_PARENT), shared.get("PYTHONPATH")]))
    with queued_signals() as received, tempfile.TemporaryDirectory(prefix="deepy-") as reports, Children() as ranks:
        for rank in range(world_size):
            own = RankInfo(rank, rank, world_size, world_size).variables()
            stdin = subprocess.DEVNULL if rank else None
            # A rank that is still importing has no logs to close, and would answer an interrupt with a traceback.
            with block_signals([signal.SIGINT]):
                ranks.start(command, env={**shared, **own, REPORT_VARIABLE: reports}, stdin=stdin)
        status, message = _watch(ranks, received, Path(reports), saves)
        ranks.signal_leaders(signal.SIGINT)
        ranks.wait(_CLOSING_SECONDS)
    if status:
        restore_cursor()
    if message:
        raise JobFailed(message, status)
    return status


def _watch(ranks: Children, received: list[int], reports: Path, saves: bool) -> tuple[int, str | None]:
    forwarded: set[int] = set()
    status = 0
    while True:
        while received:
            number = received.pop(0)
            if number == signal.SIGINT and saves and not status:
                status = 128 + number
                notice(STOPPING_NOTICE)
                number = signal.SIGUSR1
            if number in STOP_SIGNALS:
                forwarded.add(number)
                ranks.signal_leaders(number)
            elif number == signal.SIGTSTP:
                ranks.signal_groups(signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                ranks.signal_groups(signal.SIGCONT)
            else:
                return 128 + number, None
        codes = [process.poll() for process in ranks.processes]
        if stopped := [number for number in forwarded if -number in codes]:
            return status or 128 + stopped[0], None  # the signal came while there was nothing to save
        if any(codes):
            return _explain(codes, read_failures(reports))
        if None not in codes:
            return status, None
        time.sleep(POLL_SECONDS)


def _explain(codes: Sequence[int | None], failures: list[Failure]) -> tuple[int, str]:
    reported = {failure.rank for failure in failures}
    unexplained = [(rank, code) for rank, code in enumerate(codes) if code and rank not in reported]
    if not unexplained or not all(failure.consequence for failure in failures):
        return 1, first_failure(failures).message
    rank, code = unexplained[0]
    if code > 0:
        return code, f"rank {rank} exited with status {code}."
    hint = " If nobody sent that, the machine ran out of memory." if -code == signal.SIGKILL else ""
    return 128 - code, f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"


def _port(wanted: int | None) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted or 0))
        except (OSError, OverflowError) as error:
            raise UserError(f"`master_port` {wanted} cannot be used: {error}. Remove it to get a free port.") from None
        return int(probe.getsockname()[1])
