"""Gives the ranks on other hosts the user's environment, and keeps it off every command line.

DeepSpeed's runners paste variables into commands, where `ps` shows them and shells, srun and pdsh mangle them. No name
tells a secret from a setting. So the environment is packed into one variable, whose value travels privately: srun and
mpirun pass it on over their own connections, and for pdsh it goes to each host through ssh's standard input.

Builds the call of DeepSpeed's runner for a job on several hosts.

The runner pastes the working directory and the arguments into a remote shell command unquoted. So it runs in the root
folder, and both travel in one encoded argument.

Supervises a job on several hosts through the output of DeepSpeed's runner.
"""

import base64
import contextlib
import json
import os
import re
import secrets
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from megatron.config.schema.parallel import LaunchConfig
from megatron.files import decode_text
from megatron.launch import ranks
from megatron.launch.entry import PACKED_VARIABLE, pack
from megatron.launch.failures import MESSAGE_MARK, REPORT_VARIABLE, Failure, JobFailed, first_failure
from megatron.launch.hosts import HostPlan
from megatron.launch.local import POLL_SECONDS, STOPPING_NOTICE, Children, queued_signals
from megatron.launch.ranks import DEFAULT_PORT
from megatron.messages import UserError, notice, say
from megatron.paths import AT_LAUNCH
from megatron.signals import STOP_SIGNALS

# These describe a machine, a login or a process's place in a job. Each host has its own.
_NOT_SENT = re.compile(
    r"HOST(NAME)?|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|_|MAIL|TERM|DISPLAY|XAUTHORITY|STY|TMUX(_PANE)?|KRB5CCNAME|"
    r"(SSH|DBUS|XDG_SESSION|XDG_RUNTIME|KUBERNETES|AWS_CONTAINER)_.*|"
    r"(SLURM|SLURMD|OMPI|PMI|PMIX|MV2_COMM_WORLD|TORCHELASTIC)_.*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|"
    rf"(LOCAL_|NODE_|GROUP_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)|{REPORT_VARIABLE}|{PACKED_VARIABLE}"
)
# Settings of the job, which all ranks must share. Any other variable that a host sets itself may be true of it alone.
_JOB_SETTINGS = (
    *("NCCL", "GLOO", "UCX", "MV2", "FI_", "OMP_", "MKL_", "PYTHON", "TORCH_", "PYTORCH_", "DEEPY_"),
    *("AWS_", "GOOGLE_", "FSSPEC_", "HF_", "HUGGING", "TRANSFORMERS_", "WANDB_", "COMET_", "MLFLOW"),
)
# Azure's AISC sets these on each node, and DeepSpeed leaves them alone there.
_PER_NODE = ("NCCL_IB_HCA", "UCX_NET_DEVICES")
# DeepSpeed's runner would put the variables that begin with these on a command line.
_PASTED_BY_RUNNER = ("NCCL", "UCX", "MV2", "MLFLOW", "PYTHON")
# Python may not start on a host without these, so they alone are pasted. They hold only folders.
_PYTHON_FOLDERS = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_START_FOLDERS = (*_PYTHON_FOLDERS, "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_PLAIN = re.compile(r"[\w@+=:./-]*")
_LOGINS_AT_ONCE = 32
_SSH_FAILED = 255
_SCRIPT_FOLDERS = ("/tmp", "~")  # for a host's copy of the environment: the first that can be written


class EnvironmentSender:
    """Takes the environment to the hosts of one job."""

    def __init__(self, launcher: str, hosts: Iterable[str]) -> None:
        self._is_pdsh = launcher == "pdsh"
        self._hosts = list(hosts)
        self._name = f"deepy-{secrets.token_hex(8)}"
        self._visited: set[int] = set()

    def send(self, exports_file: Path) -> dict[str, str]:
        """Returns the environment for DeepSpeed's runner, and writes the file of exports that this names."""
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _PYTHON_FOLDERS or not name.startswith(_PASTED_BY_RUNNER)
        }
        if paths := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        listed = _listed_variables()
        imposed, offered = _users_variables(listed)
        if self._is_pdsh:
            self._deposit(_as_script({**listed, PACKED_VARIABLE: pack(imposed, offered)}))
            exports = self._collection()
        else:
            pasted = [name for name in listed if name in _START_FOLDERS and _PLAIN.fullmatch(listed[name])]
            exports = "".join(f"{name}={listed.pop(name)}\n" for name in pasted)
            environment[PACKED_VARIABLE] = pack(imposed | listed, offered)
        exports_file.write_text(exports, "utf-8")
        return {**environment, "DS_ENV_FILE": str(exports_file)}

    def withdraw(self) -> None:
        """For a job that may not have started on every host. A host that has started has deleted its copy."""
        with ThreadPoolExecutor(_LOGINS_AT_ONCE) as threads:
            for number in self._visited:
                threads.submit(ssh, self._hosts[number], "rm", "-rf", *self._folders(number))

    def _folders(self, number: int | str) -> list[str]:
        return [f"{place}/{self._name}-{number}" for place in _SCRIPT_FOLDERS]

    def _collection(self) -> str:
        """The line of exports at which a host's shell runs its script, and deletes it."""
        folders = self._folders("%n")  # pdsh fills in the host's number
        # The home folder comes first: where /tmp was passed over, another user may have taken the name there since.
        read = " || ".join(f"cat {folder}/environment 2>/dev/null" for folder in reversed(folders))
        # The runner writes `export NAME="value";`, so the first quote ends that and the last one is the runner's.
        return f'{PACKED_VARIABLE}="; eval "$({read}; rm -rf {" ".join(folders)})\n'

    def _deposit(self, script: str) -> None:
        def visit(number: int) -> subprocess.CompletedProcess[str]:
            for folder in self._folders(number):
                # mkdir fails if another user has taken the name.
                answer = ssh(self._hosts[number], f"mkdir -m 700 {folder} && cat > {folder}/environment", text=script)
                if answer.returncode != _SSH_FAILED:
                    self._visited.add(number)
                if answer.returncode in (0, _SSH_FAILED):
                    break
            return answer

        with ThreadPoolExecutor(_LOGINS_AT_ONCE) as threads:
            answers = list(threads.map(visit, range(len(self._hosts))))
        for host, answer in zip(self._hosts, answers, strict=True):
            require_login(host, answer)
            if answer.returncode:
                raise UserError(
                    f"the job's environment can be left neither in /tmp nor in the home folder on {host}: "
                    f"{answer.stderr.strip()}\nMake room there, or start `deepy train` under srun or mpirun."
                )


def _users_variables(listed: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Those that replace a host's own, and those that fill its gaps. `listed` are left to `.deepspeed_env`."""
    held_back = {*_PYTHON_FOLDERS, *(_PER_NODE if "AISC_JOB_NAME" in os.environ else ())}
    imposed = {}
    offered = {}
    for name, value in os.environ.items():
        if name in listed or name in held_back:
            continue
        is_sent = not _NOT_SENT.fullmatch(name)
        if is_sent and name.startswith(_JOB_SETTINGS):
            imposed[name] = value
            continue
        imposed[AT_LAUNCH + name] = value
        if is_sent:
            offered[name] = value
    return imposed, offered


def _as_script(variables: Mapping[str, str]) -> str:
    """The host's shell fills in a `$NAME`, as it does in DeepSpeed's own jobs."""
    lines = []
    for name, value in variables.items():
        quoted = f'"{value}"' if "$" in value or "`" in value else shlex.quote(value)
        lines.append(f"export {name}={quoted}\n")
    return "".join(lines)


def _listed_variables() -> dict[str, str]:
    file_name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [path for path in (Path.home() / file_name, Path(file_name)) if path.is_file()]
    lines = [line.strip() for path in files for line in decode_text(path.read_bytes(), "replace").splitlines()]
    pairs = [line.removeprefix("export ").partition("=") for line in lines if "=" in line and line[0] not in "#="]
    return {name.strip(): re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()) for name, _, value in pairs}


def ssh(host: str, *words: str, text: str = "") -> subprocess.CompletedProcess[str]:
    """With the options that the user has given to pdsh's ssh. `text` is the command's standard input."""
    given = " ".join(os.environ.get(name, "") for name in ("PDSH_SSH_ARGS", "PDSH_SSH_ARGS_APPEND"))
    # Left out: pdsh's places for the user and the host, and the flags under which `text` would not arrive or not end.
    options = re.sub(r"(^|\s)(-l\s*%u|%h|-n|-t+)(?=\s|$)", "", given).split()
    command = ["ssh", "-o", "RequestTTY=no", *options, "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", host, *words]
    return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")


def require_login(host: str, answer: subprocess.CompletedProcess[str]) -> None:
    if answer.returncode == _SSH_FAILED:
        raise UserError(
            f"ssh cannot log in to {host} without a password: {answer.stderr.strip()}\n"
            "Set up a key for it, or start `deepy train` under srun or `torchrun --no-python`, which need no ssh."
        )


_ENTRY = str(Path(__file__).resolve().with_name("entry.py"))
_PROGRAMS = {
    "pdsh": ("pdsh", "ssh"),
    "openmpi": ("mpirun", "ompi_info"),
    "mvapich": ("mpirun", "mpiname"),
    "slurm": ("srun", "sinfo"),
}


def runner_command(module: str, argv: Sequence[str], config: LaunchConfig, plan: HostPlan, scratch: Path) -> list[str]:
    _check(config, plan)
    hostfile = scratch / "hostfile"
    hostfile.write_text("".join(f"{host} slots={max(slots) + 1}\n" for host, slots in plan.slots.items()))
    address, port = _master_address(config, next(iter(plan.slots))), config.master_port or DEFAULT_PORT
    variables = {}
    # Slurm orders the nodes itself, so its tasks work out the address and a port from its variables.
    if config.launcher != "slurm" or config.master_addr:
        variables["MASTER_ADDR"] = address
    if config.launcher != "slurm" or config.master_port:
        variables["MASTER_PORT"] = str(port)
    job = {"folder": os.getcwd(), "module": module, "argv": argv, "variables": variables, "world_size": plan.world_size}
    options = [f"--hostfile={hostfile}", f"--launcher={config.launcher}", f"--master_addr={address}"]
    options += [f"--master_port={port}", "--force_multi", "--no_ssh_check", "--no_local_rank", "--quiet"]
    encoded = base64.urlsafe_b64encode(json.dumps(job).encode()).decode()
    options += _placement(config, plan)
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, _ENTRY, encoded]


def _check(config: LaunchConfig, plan: HostPlan) -> None:
    for program in _PROGRAMS[config.launcher]:
        if not shutil.which(program):
            raise UserError(
                f"`launcher: {config.launcher}` needs the program {program}, which is not on PATH.\n"
                "Install it, choose another `launcher`, or start `deepy train` under srun or `torchrun --no-python`."
            )
    if config.launcher == "pdsh":
        for path in (sys.executable, _ENTRY):
            if shlex.quote(path) != path or "%" in path:
                raise UserError(f"pdsh cannot start {path!r}. Install Deepy under a path of plain letters and digits.")
        return
    if any(slots != list(range(len(slots))) for slots in plan.slots.values()):
        raise UserError(f"`launcher: {config.launcher}` cannot pick single GPUs. Name whole hosts, or use pdsh.")
    if config.launcher != "openmpi" and len({len(slots) for slots in plan.slots.values()}) > 1:
        raise UserError(f"`launcher: {config.launcher}` needs as many slots on each host. Set `num_gpus`, or use pdsh.")


def _master_address(config: LaunchConfig, first_host: str) -> str:
    own_name = first_host.rpartition("@")[2]
    if config.launcher == "slurm" or config.no_ssh_check:
        address = config.master_addr or own_name
    else:
        # A hostfile may name ssh aliases, which the other hosts cannot resolve.
        answer = ssh(first_host, "hostname", "-I")
        require_login(first_host, answer)
        last_line = answer.stdout.strip().rpartition("\n")[2] if answer.returncode == 0 else ""
        address = config.master_addr or next(iter(last_line.split()), own_name)
    if shlex.quote(address) != address:
        raise UserError(f"{address!r} is not a host's name or address. Set `master_addr` to that of the first host.")
    return address


def _placement(config: LaunchConfig, plan: HostPlan) -> list[str]:
    gaps = any(slots != list(range(len(slots))) for slots in plan.slots.values())
    include = "--include=" + "@".join(f"{host}:{','.join(map(str, slots))}" for host, slots in plan.slots.items())
    if config.launcher == "openmpi":
        # mpirun would otherwise keep a rank, with its threads and loader processes, on one core or socket.
        return [f"--launcher_args=--bind-to none -x {PACKED_VARIABLE}"]
    if config.launcher != "slurm":
        return [include] if gaps else []
    per_node = plan.world_size // len(plan.slots)
    words = [f"--ntasks-per-node={per_node}", "--kill-on-bad-exit=1"]
    if not ranks.slurm_allocated_hosts():  # srun then makes the allocation, which has no GPUs unless it asks
        words.append(f"--gpus-per-node={per_node}")
    words += [f"--{key}={value}" for key, value in (("comment", config.comment), ("account", config.account)) if value]
    return [include, f"--launcher_args={shlex.join(words)}"]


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
    courier = EnvironmentSender(config.launcher, plan.slots)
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
                notice(STOPPING_NOTICE)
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
