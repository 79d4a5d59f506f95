"""Starts and supervises a job on several hosts, through DeepSpeed's runner for pdsh, mpirun or srun.

The runner starts `entry.py` once for each rank. Three things need care:

- It pastes the working directory and the arguments into a remote shell command unquoted. So it runs in the root folder,
  and both travel in one encoded argument.
- It pastes environment variables into commands too, where `ps` shows them, and shells, srun and pdsh mangle them. No
  name tells a secret from a setting. So `EnvironmentSender` packs the environment into one variable, whose value
  travels privately: srun and mpirun pass it on over their own connections, and for pdsh it goes through ssh's stdin.
- ssh passes on no signals. So the ranks print their process ids and failures as marked lines, which `_OutputRelay`
  takes out of the job's output.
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
from megatron.launch.entry import PACKED_VARIABLE, pack_environment
from megatron.launch.failures import MESSAGE_MARK, REPORT_VARIABLE, Failure, JobFailed, first_failure
from megatron.launch.hosts import HostPlan, format_slots
from megatron.launch.local import POLL_SECONDS, STOPPING_NOTICE, ChildProcesses, queue_signals
from megatron.launch.ranks import DEFAULT_PORT, slurm_allocated_hosts
from megatron.messages import UserError, notice, say
from megatron.paths import AT_LAUNCH
from megatron.signals import STOP_SIGNALS

_ENTRY_SCRIPT = str(Path(__file__).resolve().with_name("entry.py"))
_REQUIRED_PROGRAMS = {
    "pdsh": ("pdsh", "ssh"),
    "openmpi": ("mpirun", "ompi_info"),
    "mvapich": ("mpirun", "mpiname"),
    "slurm": ("srun", "sinfo"),
}

# After a failure, the time for an earlier one's report to arrive from another host.
_REPORT_WAIT_SECONDS = 2.0
# pdsh goes on waiting for the other hosts after one has failed. These lines, its own and DeepSpeed's, show the failure.
_HOST_EXIT_LINE = re.compile(
    r"^pdsh@\S+ (?P<host>\S+): ssh exited with exit code (?P<code>\d+)|"
    r"^(?P<node>\S+): .*\[launch\.py.* exits with return code = (?P<status>-?\d+)"
)
_UNKNOWN_RANK = -1  # those lines name only a host
_DEEPSPEED_LOG_LINE = re.compile(r"\[INFO\] \[launch\.py|\[real_accelerator\.py")

# These variables describe a machine, a login or a process's rank. Each host has its own, so they are not sent.
_HOST_VARIABLE = re.compile(
    r"HOST(NAME)?|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|_|MAIL|TERM|DISPLAY|XAUTHORITY|STY|TMUX(_PANE)?|KRB5CCNAME|"
    r"(SSH|DBUS|XDG_SESSION|XDG_RUNTIME|KUBERNETES|AWS_CONTAINER)_.*|"
    r"(SLURM|SLURMD|OMPI|PMI|PMIX|MV2_COMM_WORLD|TORCHELASTIC)_.*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|"
    rf"(LOCAL_|NODE_|GROUP_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)|{REPORT_VARIABLE}|{PACKED_VARIABLE}"
)
# Settings of the job, which all ranks must share. For any other variable, a host's own value wins.
_JOB_SETTING_PREFIXES = (
    *("NCCL", "GLOO", "UCX", "MV2", "FI_", "OMP_", "MKL_", "PYTHON", "TORCH_", "PYTORCH_", "DEEPY_"),
    *("AWS_", "GOOGLE_", "FSSPEC_", "HF_", "HUGGING", "TRANSFORMERS_", "WANDB_", "COMET_", "MLFLOW"),
)
# Azure's AISC sets these on each node, and DeepSpeed leaves them alone there.
_AISC_NODE_VARIABLES = ("NCCL_IB_HCA", "UCX_NET_DEVICES")
# DeepSpeed's runner would put the variables that begin with these on a command line.
_RUNNER_EXPORT_PREFIXES = ("NCCL", "UCX", "MV2", "MLFLOW", "PYTHON")
# Python may not start on a host without these, so they alone go on the command line. They hold only paths.
_PYTHON_PATH_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_STARTUP_PATH_VARIABLES = (*_PYTHON_PATH_VARIABLES, "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_SHELL_SAFE = re.compile(r"[\w@+=:./-]*")

_MAX_PARALLEL_LOGINS = 32
_SSH_FAILED = 255  # ssh's own exit status, as opposed to the remote command's
_SCRIPT_FOLDERS = ("/tmp", "~")  # for a host's copy of the environment: the first that can be written


def launch_on_hosts(
    module: str, argv: Sequence[str], config: LaunchConfig, plan: HostPlan, saves_on_stop: bool = True
) -> int:
    """Run `module` on every slot of `plan`. Return 0, or 128 plus the signal that ended the job. Raise if it fails.

    With `saves_on_stop`, the first Ctrl-C asks the job to save and stop, and only the second ends it at once.
    """
    sender = EnvironmentSender(config.launcher, plan.slots)
    output = None
    try:
        with tempfile.TemporaryDirectory(prefix="deepy-") as scratch:
            command = _build_runner_command(module, argv, config, plan, Path(scratch))
            environment = sender.send(Path(scratch, "exports"))
            with queue_signals() as signals, ChildProcesses() as children:
                pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                runner = children.start(command, env=environment, cwd="/", **pipes)
                assert runner.stdout
                with runner.stdout:
                    output = _OutputRelay(runner.stdout.fileno())
                    ending_signal = _wait_for_job(runner, output, signals, config, plan, saves_on_stop)
                    _stop_runner(runner)
    finally:
        if output is None or len(output.pids) < plan.world_size:  # some rank never started
            sender.clean_up()
    if ending_signal:
        return 128 + ending_signal
    if output.failures:
        raise JobFailed(first_failure(output.failures).message)
    if runner.returncode != 0:
        raise JobFailed(f"{config.launcher} failed: see above.")
    return 0


# The runner's command line.


def _build_runner_command(
    module: str, argv: Sequence[str], config: LaunchConfig, plan: HostPlan, scratch: Path
) -> list[str]:
    """Write a hostfile into `scratch`, and return the command that starts DeepSpeed's runner."""
    _validate_launcher(config, plan)
    hostfile = scratch / "hostfile"
    hostfile.write_text("".join(f"{host} slots={max(slots) + 1}\n" for host, slots in plan.slots.items()))
    address = _resolve_master_address(config, plan.first_host)
    port = config.master_port or DEFAULT_PORT
    variables = {}
    # Slurm orders the nodes itself, so its tasks work out the address and a port from its variables.
    if config.launcher != "slurm" or config.master_addr:
        variables["MASTER_ADDR"] = address
    if config.launcher != "slurm" or config.master_port:
        variables["MASTER_PORT"] = str(port)
    job = {"folder": os.getcwd(), "module": module, "argv": argv, "variables": variables, "world_size": plan.world_size}
    encoded_job = base64.urlsafe_b64encode(json.dumps(job).encode()).decode()
    options = [f"--hostfile={hostfile}", f"--launcher={config.launcher}", f"--master_addr={address}"]
    options += [f"--master_port={port}", "--force_multi", "--no_ssh_check", "--no_local_rank", "--quiet"]
    options += _placement_options(config, plan)
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, _ENTRY_SCRIPT, encoded_job]


def _validate_launcher(config: LaunchConfig, plan: HostPlan) -> None:
    for program in _REQUIRED_PROGRAMS[config.launcher]:
        if not shutil.which(program):
            raise UserError(
                f"`launcher: {config.launcher}` needs the program {program}, which is not on PATH.\n"
                "Install it, choose another `launcher`, or start `deepy train` under srun or `torchrun --no-python`."
            )
    if config.launcher == "pdsh":
        for path in (sys.executable, _ENTRY_SCRIPT):
            if shlex.quote(path) != path or "%" in path:
                raise UserError(f"pdsh cannot start {path!r}. Install Deepy under a path of plain letters and digits.")
        return
    if plan.skips_slots:
        raise UserError(f"`launcher: {config.launcher}` cannot pick single GPUs. Name whole hosts, or use pdsh.")
    if config.launcher != "openmpi" and len({len(slots) for slots in plan.slots.values()}) > 1:
        raise UserError(f"`launcher: {config.launcher}` needs as many slots on each host. Set `num_gpus`, or use pdsh.")


def _resolve_master_address(config: LaunchConfig, first_host: str) -> str:
    address = first_host.rpartition("@")[2]  # without a user name
    if config.launcher != "slurm" and not config.no_ssh_check:
        # A hostfile may name ssh aliases, which the other hosts cannot resolve. So the host is asked for its address.
        result = _ssh(first_host, "hostname", "-I")
        _require_login(first_host, result)
        addresses = result.stdout.strip().rpartition("\n")[2].split()
        if result.returncode == 0 and addresses:
            address = addresses[0]
    address = config.master_addr or address
    if shlex.quote(address) != address:
        raise UserError(f"{address!r} is not a host's name or address. Set `master_addr` to that of the first host.")
    return address


def _placement_options(config: LaunchConfig, plan: HostPlan) -> list[str]:
    """Return the runner's options that put the ranks on the plan's slots."""
    if config.launcher == "openmpi":
        # mpirun would otherwise keep a rank, with its threads and loader processes, on one core or socket.
        return [f"--launcher_args=--bind-to none -x {PACKED_VARIABLE}"]
    include = "--include=" + "@".join(format_slots(plan.slots))
    if config.launcher != "slurm":
        return [include] if plan.skips_slots else []
    ranks_per_node = plan.world_size // len(plan.slots)
    srun_options = [f"--ntasks-per-node={ranks_per_node}", "--kill-on-bad-exit=1"]
    if not slurm_allocated_hosts():  # srun then makes the allocation, which has no GPUs unless it asks
        srun_options.append(f"--gpus-per-node={ranks_per_node}")
    if config.comment:
        srun_options.append(f"--comment={config.comment}")
    if config.account:
        srun_options.append(f"--account={config.account}")
    return [include, f"--launcher_args={shlex.join(srun_options)}"]


# Supervising the job.


class _OutputRelay:
    """Prints the job's output, and takes the ranks' messages to the launcher out of it."""

    def __init__(self, descriptor: int) -> None:
        self.failures: list[Failure] = []
        self.failed_at: float | None = None
        self.pids: dict[int, int] = {}
        """The process id of each rank that has started."""
        self._descriptor = descriptor
        self._partial_line = b""

    def poll(self) -> bool:
        """Handle the output that arrives within POLL_SECONDS, and return whether there was any."""
        if not select.select([self._descriptor], [], [], POLL_SECONDS)[0]:
            return False
        chunk = os.read(self._descriptor, 1 << 16)
        if not chunk:  # the pipe is closed, so `select` no longer waits
            time.sleep(POLL_SECONDS)
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in lines:
            self._handle_line(line.decode(errors="replace"))
        return bool(chunk)

    def _handle_line(self, line: str) -> None:
        before, mark, message = line.partition(MESSAGE_MARK)
        if mark and self._handle_message(message):
            is_host_prefix = re.fullmatch(r"\S+: ", before)
            if before.strip() and not is_host_prefix:
                _print_line(before)
            return
        host_exit = _HOST_EXIT_LINE.search(line)
        if host_exit:
            host = host_exit["host"] or host_exit["node"]
            status = int(host_exit["code"] or host_exit["status"])
            outcome = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
            # An error status is secondary, because the rank's own report, if there is one, says more.
            failure = Failure(_UNKNOWN_RANK, f"a process on {host} {outcome}.", time.time(), is_secondary=status > 0)
            self._add_failure(failure)
        elif not _DEEPSPEED_LOG_LINE.search(line):
            _print_line(line)

    def _handle_message(self, message: str) -> bool:
        """Record a rank's failure or process id. Return False if the text is neither."""
        try:
            fields = json.loads(message)
            if "failure" in fields:
                self._add_failure(Failure(**fields["failure"]))
            else:
                self.pids[int(fields["rank"])] = int(fields["pid"])
        except (ValueError, TypeError, KeyError):
            return False
        return True

    def _add_failure(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.failed_at = self.failed_at or time.monotonic()


def _print_line(line: str) -> None:
    with contextlib.suppress(UserError):  # the job must outlive its terminal, in order to save
        say(line)


def _wait_for_job(
    runner: subprocess.Popen[bytes],
    output: _OutputRelay,
    signals: list[int],
    config: LaunchConfig,
    plan: HostPlan,
    saves_on_stop: bool,
) -> int | None:
    """Act on queued signals until the job is over or has to be ended. Return the signal, if one is the reason."""
    interrupted = False
    while output.poll() or runner.poll() is None:
        if output.failed_at and time.monotonic() > output.failed_at + _REPORT_WAIT_SECONDS:
            break
        while signals:
            signum = signals.pop(0)
            rank_0_started = 0 in output.pids
            if signum == signal.SIGINT and saves_on_stop and not interrupted and rank_0_started:
                interrupted = True
                notice(STOPPING_NOTICE)
                signum = signal.SIGUSR1
            if signum == signal.SIGTSTP:
                notice("a job on several hosts cannot be suspended.")
            elif signum not in STOP_SIGNALS or not rank_0_started:
                return signum
            elif config.launcher == "pdsh":  # one rank is enough: they share the request
                result = _ssh(plan.first_host, "kill", "-USR1", str(output.pids[0]))
                if result.returncode:
                    notice(f"rank 0 could not be asked to save: {result.stderr.strip()}")
            else:  # srun and mpirun pass SIGUSR1 on, but end the job at SIGTERM
                _signal_all(_child_processes(runner, recursive=False), signal.SIGUSR1)
    # A rank that is still starting dies of the request. Any other failure is the save's, and has to be shown.
    failed_to_save = any(failure.rank != _UNKNOWN_RANK and not failure.is_secondary for failure in output.failures)
    if interrupted and not failed_to_save:
        return signal.SIGINT
    return None


def _stop_runner(runner: subprocess.Popen[bytes]) -> None:
    """End the runner, and its pdsh, srun or mpirun. The ranks follow, at the latest when their output closes."""
    children = _child_processes(runner, recursive=False)
    descendants = _child_processes(runner, recursive=True)
    # Not SIGTERM, at which the runner kills by pattern on all hosts, and may hit another job.
    runner.kill()
    _signal_all(children, signal.SIGTERM)
    psutil.wait_procs(children, timeout=3)
    _signal_all(descendants, signal.SIGKILL)


def _child_processes(runner: subprocess.Popen[bytes], recursive: bool) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        if runner.poll() is None:
            return psutil.Process(runner.pid).children(recursive=recursive)
    return []


def _signal_all(processes: list[psutil.Process], signum: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signum)


# Sending the environment.


class EnvironmentSender:
    """Gives the ranks of one job the user's environment, and keeps it off every command line."""

    def __init__(self, launcher: str, hosts: Iterable[str]) -> None:
        self._is_pdsh = launcher == "pdsh"
        self._hosts = list(hosts)
        self._folder_prefix = f"deepy-{secrets.token_hex(8)}"
        self._reached_hosts: set[int] = set()  # indices into `_hosts`

    def send(self, exports_file: Path) -> dict[str, str]:
        """Return the environment for DeepSpeed's runner, and write the file of exports that it names.

        Under pdsh, this also uploads a script that sets the variables to every host.
        """
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _PYTHON_PATH_VARIABLES or not name.startswith(_RUNNER_EXPORT_PREFIXES)
        }
        python_path = environment.get("PYTHONPATH")
        if python_path:  # the runner starts in another folder
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, python_path.split(os.pathsep)))

        listed = _read_deepspeed_env()
        overrides, defaults = _split_environment(listed)
        if self._is_pdsh:
            self._upload_script(_export_script({**listed, PACKED_VARIABLE: pack_environment(overrides, defaults)}))
            exports = self._export_that_runs_script()
        else:
            exports = ""  # only the paths that Python needs in order to start go on the command line
            for name in list(listed):
                if name in _STARTUP_PATH_VARIABLES and _SHELL_SAFE.fullmatch(listed[name]):
                    exports += f"{name}={listed.pop(name)}\n"
            environment[PACKED_VARIABLE] = pack_environment(overrides | listed, defaults)
        exports_file.write_text(exports, "utf-8")
        return {**environment, "DS_ENV_FILE": str(exports_file)}

    def clean_up(self) -> None:
        """Delete the uploaded scripts, if the job may not have started everywhere. A started host deletes its own."""
        with ThreadPoolExecutor(_MAX_PARALLEL_LOGINS) as threads:
            for index in self._reached_hosts:
                threads.submit(_ssh, self._hosts[index], "rm", "-rf", *self._script_folders(index))

    def _script_folders(self, host_index: int | str) -> list[str]:
        return [f"{parent}/{self._folder_prefix}-{host_index}" for parent in _SCRIPT_FOLDERS]

    def _export_that_runs_script(self) -> str:
        """Return the line of the exports file that makes a host's shell run its script, and delete it."""
        folders = self._script_folders("%n")  # pdsh fills in the host's index
        # The home folder comes first: where /tmp was passed over, another user may have taken the name there since.
        read = " || ".join(f"cat {folder}/environment 2>/dev/null" for folder in reversed(folders))
        # The runner writes `export NAME="value";`, so the first quote ends that and the last one is the runner's.
        return f'{PACKED_VARIABLE}="; eval "$({read}; rm -rf {" ".join(folders)})\n'

    def _upload_script(self, script: str) -> None:
        def upload(index: int) -> subprocess.CompletedProcess[str]:
            for folder in self._script_folders(index):
                # mkdir fails if another user has taken the name.
                result = _ssh(self._hosts[index], f"mkdir -m 700 {folder} && cat > {folder}/environment", stdin=script)
                if result.returncode != _SSH_FAILED:
                    self._reached_hosts.add(index)
                if result.returncode in (0, _SSH_FAILED):
                    break
            return result

        with ThreadPoolExecutor(_MAX_PARALLEL_LOGINS) as threads:
            results = list(threads.map(upload, range(len(self._hosts))))
        for host, result in zip(self._hosts, results, strict=True):
            _require_login(host, result)
            if result.returncode:
                raise UserError(
                    f"the job's environment can be left neither in /tmp nor in the home folder on {host}: "
                    f"{result.stderr.strip()}\nMake room there, or start `deepy train` under srun or mpirun."
                )


def _split_environment(listed: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables that override a host's own, and those that apply only where it has none.

    The names in `listed` are left out, because `.deepspeed_env` sets them.
    """
    excluded = {*listed, *_PYTHON_PATH_VARIABLES}
    if "AISC_JOB_NAME" in os.environ:
        excluded.update(_AISC_NODE_VARIABLES)
    overrides = {}
    defaults = {}
    for name, value in os.environ.items():
        if name in excluded:
            continue
        is_sent = not _HOST_VARIABLE.fullmatch(name)
        if is_sent and name.startswith(_JOB_SETTING_PREFIXES):
            overrides[name] = value
            continue
        # A `$NAME` in a config's paths expands to this copy, so that it is the same on all hosts.
        overrides[AT_LAUNCH + name] = value
        if is_sent:
            defaults[name] = value
    return overrides, defaults


def _export_script(variables: Mapping[str, str]) -> str:
    """Return a shell script that exports `variables`. The host's shell expands a `$NAME`, as in DeepSpeed's jobs."""
    lines = []
    for name, value in variables.items():
        if "$" in value or "`" in value:
            lines.append(f'export {name}="{value}"\n')
        else:
            lines.append(f"export {name}={shlex.quote(value)}\n")
    return "".join(lines)


def _read_deepspeed_env() -> dict[str, str]:
    """Read the `NAME=value` lines of `.deepspeed_env`, first in the home folder and then in the working directory."""
    file_name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    variables = {}
    for path in (Path.home() / file_name, Path(file_name)):
        if not path.is_file():
            continue
        for line in map(str.strip, decode_text(path.read_bytes(), "replace").splitlines()):
            if "=" not in line or line[0] in "#=":
                continue
            name, _, value = line.removeprefix("export ").partition("=")
            variables[name.strip()] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())  # without its quotes
    return variables


def _ssh(host: str, *words: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Run a command on `host`, with the ssh options that the user has given to pdsh."""
    pdsh_options = " ".join(os.environ.get(name, "") for name in ("PDSH_SSH_ARGS", "PDSH_SSH_ARGS_APPEND"))
    # Left out: pdsh's placeholders for user and host, and the flags under which `stdin` would not arrive or not end.
    options = re.sub(r"(^|\s)(-l\s*%u|%h|-n|-t+)(?=\s|$)", "", pdsh_options).split()
    command = ["ssh", "-o", "RequestTTY=no", *options, "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", host, *words]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")


def _require_login(host: str, result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode == _SSH_FAILED:
        raise UserError(
            f"ssh cannot log in to {host} without a password: {result.stderr.strip()}\n"
            "Set up a key for it, or start `deepy train` under srun or `torchrun --no-python`, which need no ssh."
        )
