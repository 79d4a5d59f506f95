"""Gives the ranks on other hosts the user's environment, and keeps it off every command line.

DeepSpeed's runners paste variables into commands, where `ps` shows them and shells, srun and pdsh mangle them. No name
tells a secret from a setting. So the environment is packed into one variable, whose value travels privately: srun and
mpirun pass it on over their own connections, and for pdsh it goes to each host through ssh's standard input.
"""

import os
import re
import secrets
import shlex
import subprocess
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from megatron.files import decode_text
from megatron.launch.entry import PACKED_VARIABLE, pack
from megatron.launch.failures import REPORT_VARIABLE
from megatron.messages import UserError
from megatron.paths import AT_LAUNCH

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
_PLACES = ("/tmp", "~")  # for a host's copy of the environment: the first that can be written


class Courier:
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
        return [f"{place}/{self._name}-{number}" for place in _PLACES]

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
