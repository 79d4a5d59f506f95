"""Gives the ranks on other hosts the user's environment, and keeps it off every command line.

DeepSpeed's runners paste variables into commands, where `ps` shows them and shells, srun and pdsh mangle them. No name
tells a secret from a setting. So the environment is packed into one variable, whose value travels privately: srun and
mpirun pass it on over their own connections, and for pdsh it goes to each host through ssh's standard input.
"""

import os
import re
import secrets
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from megatron.files import decode_text
from megatron.launch.entry import PACKED_VARIABLE, pack
from megatron.launch.failures import REPORT_VARIABLE
from megatron.messages import UserError

# These describe a machine, a login or a process's place in a job. Each host has its own.
_NOT_SENT = re.compile(
    r"HOST(NAME)?|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|_|MAIL|TERM|DISPLAY|XAUTHORITY|STY|TMUX(_PANE)?|KRB5CCNAME|"
    r"(SSH|DBUS|XDG_SESSION|XDG_RUNTIME|KUBERNETES|AWS_CONTAINER)_.*|"
    r"(SLURM|SLURMD|OMPI|PMI|PMIX|MV2_COMM_WORLD|TORCHELASTIC)_.*|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|"
    rf"(LOCAL_|NODE_|GROUP_|CROSS_)?(RANK|WORLD_SIZE|SIZE)|MASTER_(ADDR|PORT)|{REPORT_VARIABLE}|{PACKED_VARIABLE}"
)
# Azure's AISC sets these on each node, and DeepSpeed leaves them alone there.
_PER_NODE = ("NCCL_IB_HCA", "UCX_NET_DEVICES")
# DeepSpeed's runner would put the variables that begin with these on a command line.
_PASTED_BY_RUNNER = ("NCCL", "UCX", "MV2", "MLFLOW", "PYTHON")
# Python may not start on a host without these, so they alone are pasted. They hold only folders.
_PYTHON_FOLDERS = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_SYSTEM_FOLDERS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_PLAIN = re.compile(r"[\w@+=:./-]*")
_LOGINS_AT_ONCE = 32
_SSH_FAILED = 255


class Courier:
    """Takes the environment to the hosts of one job."""

    def __init__(self, launcher: str, hosts: Iterable[str]) -> None:
        self._is_pdsh = launcher == "pdsh"
        self._hosts = list(hosts)
        self._folder = f"/tmp/deepy-{secrets.token_hex(8)}"
        self._visited: list[int] = []

    def send(self, exports_file: Path) -> dict[str, str]:
        """Returns the environment for DeepSpeed's runner, and writes the file of exports that this names."""
        listed = _listed_variables()
        exports = {name: listed.pop(name) for name in list(listed) if self._can_paste(name, listed[name])}
        held_back = {*exports, *_PYTHON_FOLDERS, *(_PER_NODE if "AISC_JOB_NAME" in os.environ else ())}
        own = {
            name: value for name, value in os.environ.items() if not (name in held_back or _NOT_SENT.fullmatch(name))
        }
        packed = pack(own, listed, expand=self._is_pdsh)

        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _PYTHON_FOLDERS or not name.startswith(_PASTED_BY_RUNNER)
        }
        if paths := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        if self._is_pdsh:
            self._deposit(packed)
            folder = f"{self._folder}-%n"  # pdsh fills in the host's number
            exports[PACKED_VARIABLE] = f"$(cat {folder}/environment && rm -r {folder})"
        else:
            environment[PACKED_VARIABLE] = packed
        exports_file.write_text("".join(f"{name}={value}\n" for name, value in exports.items()), "utf-8")
        return {**environment, "DS_ENV_FILE": str(exports_file)}

    def withdraw(self) -> None:
        """For a job that may not have started on every host. A host that has started has deleted its copy."""
        with ThreadPoolExecutor(_LOGINS_AT_ONCE) as threads:
            for number in self._visited:
                threads.submit(ssh, self._hosts[number], f"rm -rf {self._folder}-{number}")

    def _can_paste(self, name: str, value: str) -> bool:
        return name in _SYSTEM_FOLDERS + _PYTHON_FOLDERS and (self._is_pdsh or bool(_PLAIN.fullmatch(value)))

    def _deposit(self, packed: str) -> None:
        def visit(number: int) -> subprocess.CompletedProcess[str]:
            folder = f"{self._folder}-{number}"
            # mkdir fails if another user has taken the name.
            answer = ssh(self._hosts[number], f"mkdir -m 700 {folder} && cat > {folder}/environment", text=packed)
            if answer.returncode != _SSH_FAILED:
                self._visited.append(number)
            return answer

        with ThreadPoolExecutor(_LOGINS_AT_ONCE) as threads:
            answers = list(threads.map(visit, range(len(self._hosts))))
        for host, answer in zip(self._hosts, answers, strict=True):
            require_login(host, answer)
            if answer.returncode:
                raise UserError(f"the job's environment cannot be left in /tmp on {host}: {answer.stderr.strip()}")


def _listed_variables() -> dict[str, str]:
    file_name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [path for path in (Path.home() / file_name, Path(file_name)) if path.is_file()]
    lines = [line.strip() for path in files for line in decode_text(path.read_bytes(), "replace").splitlines()]
    pairs = [line.removeprefix("export ").partition("=") for line in lines if "=" in line and line[0] not in "#="]
    return {name.strip(): re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()) for name, _, value in pairs}


def ssh(host: str, *words: str, text: str = "") -> subprocess.CompletedProcess[str]:
    """With the options that the user has given to pdsh's ssh. `text` is the command's standard input."""
    given = " ".join(os.environ.get(name, "") for name in ("PDSH_SSH_ARGS", "PDSH_SSH_ARGS_APPEND"))
    options = re.sub(r"(^|\s)(-l\s*%u|%h)(?=\s|$)", "", given).split()  # pdsh's places for the user and the host
    command = ["ssh", *options, "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", host, *words]
    return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")


def require_login(host: str, answer: subprocess.CompletedProcess[str]) -> None:
    if answer.returncode == _SSH_FAILED:
        raise UserError(
            f"ssh cannot log in to {host} without a password: {answer.stderr.strip()}\n"
            "Set up a key for it, or start `deepy train` under srun or `torchrun --no-python`, which need no ssh."
        )
