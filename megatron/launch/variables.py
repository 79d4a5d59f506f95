"""Which environment variables the hosts of a job get, and by which way.

DeepSpeed's runners mangle values: they add quotes that only a shell would remove, srun cuts at commas, and pdsh
expands `%`. So variables travel in the encoded job. Either way they show in `ps`, so none may be a secret.
"""

import os
import re
from pathlib import Path

from megatron.messages import notice

_PREFIXES = ("NCCL", "TORCH_NCCL", "GLOO", "UCX", "MV2")
_NAMES = (
    *("DEEPY_CACHE", "HF_HOME", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"),
    *(f"WANDB_{name}" for name in ("MODE", "PROJECT", "ENTITY", "NAME", "RUN_GROUP", "RUN_ID", "DIR", "BASE_URL")),
)
# Azure's AISC sets these on each node, and DeepSpeed leaves them alone there.
_PER_NODE = ("NCCL_IB_HCA", "UCX_NET_DEVICES")
_SECRETS = ("WANDB_API_KEY", "HF_TOKEN")
_PLAIN = re.compile(r"[\w@+=:./-]*")


def divide_variables(launcher: str, exports_file: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Those for the encoded job, and the runner's own environment. Writes the file of exports that this names."""
    listed = _listed_variables(launcher)
    held_back = {*listed, *(_PER_NODE if "AISC_JOB_NAME" in os.environ else ())}
    job = {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_PREFIXES) or name in _NAMES) and name not in held_back
    }
    # What the runner can carry, it does, since LD_LIBRARY_PATH must be there before Python starts.
    # Under pdsh a shell reads these, so that `$PATH` in one means the host's.
    exports = {name: value for name, value in listed.items() if launcher == "pdsh" or _PLAIN.fullmatch(value)}
    job |= {name: value for name, value in listed.items() if name not in exports}
    exports_file.write_text("".join(f"{name}={value}\n" for name, value in exports.items()), "utf-8")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return job, {**environment, "DS_ENV_FILE": str(exports_file)}


def _listed_variables(launcher: str) -> dict[str, str]:
    file_name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    files = [path for path in (Path.home() / file_name, Path(file_name)) if path.is_file()]
    lines = [line.strip() for path in files for line in path.read_text("utf-8-sig", "replace").splitlines()]
    pairs = [line.removeprefix("export ").partition("=") for line in lines if "=" in line and line[0] != "#"]
    listed = {name.strip(): re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip()) for name, _, value in pairs}
    for secret in _SECRETS:
        if listed.pop(secret, None) is not None or (secret in os.environ and launcher != "slurm"):
            notice(f"{secret} is not sent to the hosts, where `ps` would show it. Log in on them instead.")
    return listed
