"""Supervises a job on several hosts through the output of DeepSpeed's runner."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from megatron.config.schema.parallel import LaunchConfig
from megatron.launch.children import POLL_SECONDS, STOPPING, Children, queued_signals
from megatron.launch.failures import MESSAGE_MARK, Failure, JobFailed, first_failure
from megatron.launch.hosts import HostPlan
from megatron.launch.runner import runner_command
from megatron.launch.variables import Courier, ssh
from megatron.messages import UserError, notice, say
from megatron.signals import STOP_SIGNALS

# After a failure, the time for an earlier one's report to arrive from another host.
_SETTLING_SECONDS = 2.0
# pdsh goes on waiting for the other hosts after one has failed. These lines, its own and DeepSpeed's, tell of that.
_HOST_ENDED = re.compile(
    r"^pdsh@\S+ (?P<host>\S+): ssh exited with exit code (?P<code>\d+)|"
    r"^(?P<node>\S+): .*\[launch\.py.* exits with return code = (?P<status>-?\d+)"
)
_DEEPSPEED_CHATTER = re.compile(r"\[INFO\] \[launch\.py|\[real_accelerator\.py")


class _Output:
    """Shows the job's output, and takes the ranks' messages out of it."""

    def __init__(self, descriptor: int) -> None:
        self.failures: list[Failure] = []
        self.failed_at: float | None = None
        self.pids: dict[int, int] = {}
        """Of the ranks that have spoken."""
        self._descriptor = descriptor
        self._unfinished = b""

    def pump(self) -> bool:
        """Handles what has arrived, and says whether there was anything."""
        if not select.select([self._descriptor], [], [], POLL_SECONDS)[0]:
            return False
        if not (chunk := os.read(self._descriptor, 1 << 16)):
            time.sleep(POLL_SECONDS)
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        for line in lines:
            self._handle(line.decode(errors="replace"))
        return bool(chunk)

    def _handle(self, line: str) -> None:
        before, mark, message = line.partition(MESSAGE_MARK)
        if mark and self._accept(message):
            if before.strip() and not re.fullmatch(r"\S+: ", before):
                _relay(before)
        elif ended := _HOST_ENDED.search(line):
            host, status = ended["host"] or ended["node"], int(ended["code"] or ended["status"])
            how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            self._add(Failure(-1, f"a process on {host} {how}.", time.time(), consequence=status > 0))
        elif not _DEEPSPEED_CHATTER.search(line):
            _relay(line)

    def _accept(self, message: str) -> bool:
        try:
            fields = json.loads(message)
            if "failure" in fields:
                self._add(Failure(**fields["failure"]))
            else:
                self.pids[int(fields["rank"])] = int(fields["pid"])
        except (ValueError, TypeError, KeyError):
            return False
        return True

    def _add(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.failed_at = self.failed_at or time.monotonic()


def _relay(line: str) -> None:
    with contextlib.suppress(UserError):  # the job must outlive its terminal, in order to save
        say(line)


def launch_on_hosts(module: str, argv: Sequence[str], config: LaunchConfig, plan: HostPlan, saves: bool = True) -> int:
    """If the job `saves` when it is asked to stop, the first Ctrl-C asks it to."""
    courier = Courier(config.launcher, plan.slots)
    output = None
    try:
        with tempfile.TemporaryDirectory(prefix="deepy-") as scratch:
            command = runner_command(module, argv, config, plan, Path(scratch))
            environment = courier.send(Path(scratch, "exports"))
            with queued_signals() as received, Children() as children:
                pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                runner = children.start(command, env=environment, cwd="/", **pipes)
                assert runner.stdout
                with runner.stdout:
                    output = _Output(runner.stdout.fileno())
                    interrupted = _watch(runner, output, received, config, plan, saves)
                    _end_transport(runner)
    finally:
        if output is None or len(output.pids) < plan.world_size:
            courier.withdraw()
    if interrupted:
        return 128 + interrupted
    if not output.failures and runner.returncode == 0:
        return 0
    message = first_failure(output.failures).message if output.failures else f"{config.launcher} failed: see above."
    raise JobFailed(message)


def _watch(
    runner: subprocess.Popen[bytes],
    output: _Output,
    received: list[int],
    config: LaunchConfig,
    plan: HostPlan,
    saves: bool,
) -> int | None:
    """Returns when the job is over or has to be ended, with the signal if one is the reason."""
    interrupted = False
    while output.pump() or runner.poll() is None:
        if output.failed_at and time.monotonic() > output.failed_at + _SETTLING_SECONDS:
            break
        while received:
            number = received.pop(0)
            if number == signal.SIGINT and saves and not interrupted and 0 in output.pids:
                interrupted = True
                notice(STOPPING)
                number = signal.SIGUSR1
            if number == signal.SIGTSTP:
                notice("a job on several hosts cannot be suspended.")
            elif number not in STOP_SIGNALS or 0 not in output.pids:
                return number
            elif config.launcher == "pdsh":  # one rank is enough: they share the request
                answer = ssh(next(iter(plan.slots)), "kill", "-USR1", str(output.pids[0]))
                if answer.returncode:
                    notice(f"rank 0 could not be asked to save: {answer.stderr.strip()}")
            else:  # srun and mpirun pass SIGUSR1 on, but end the job at SIGTERM
                _signal_all(_descendants(runner, recursive=False), signal.SIGUSR1)
    # A rank that is still starting dies of the request. Any other failure is the save's, and has to be shown.
    failed_to_save = any(failure.rank >= 0 and not failure.consequence for failure in output.failures)
    return signal.SIGINT if interrupted and not failed_to_save else None


def _end_transport(runner: subprocess.Popen[bytes]) -> None:
    """Ends pdsh and its ssh clients, srun or mpirun. The ranks follow, at the latest when their output closes."""
    direct, everything = _descendants(runner, recursive=False), _descendants(runner, recursive=True)
    # Not SIGTERM, at which the runner kills by pattern on all hosts, and may hit another job.
    runner.kill()
    _signal_all(direct, signal.SIGTERM)
    psutil.wait_procs(direct, timeout=3)
    _signal_all(everything, signal.SIGKILL)


def _descendants(runner: subprocess.Popen[bytes], recursive: bool) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if runner.poll() is None:
            return psutil.Process(runner.pid).children(recursive=recursive)
    return []


def _signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
