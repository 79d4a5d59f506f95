"""The file of results: sections of named entries, and the machine that they are from."""

import json
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from megatron.messages import UserError

VERSION = 1
PACKAGES = ("torch", "triton", "nvidia-cudnn-cu13", "deepspeed", "transformers", "liger-kernel", "torchtitan")


class Results:
    def __init__(self, path: Path, machine: dict[str, Any] | None) -> None:
        """A file that exists is added to, if it is of the same GPU and software. With no `machine`, it must exist."""
        self._path, self._content = path, {"version": VERSION, "machine": machine}
        if path.exists() or machine is None:
            self._content = {}
            with suppress(ValueError, TypeError):
                self._content = dict(json.loads(path.read_bytes()))
            if self._content.get("version") != VERSION:
                raise UserError(f"{path} is not a file of this command's results. Name another with --results.")
            if machine and any(self.section("machine").get(key) != machine[key] for key in ("gpu", "versions")):
                raise UserError(f"{path} holds results of another GPU or software. Name another with --results.")
        self._write()

    def section(self, name: str) -> dict[str, Any]:
        found = self._content.setdefault(name, {})
        assert isinstance(found, dict)
        return found

    def add(self, section: str, name: str, entry: object) -> None:
        self.section(section)[name] = entry
        self._write()

    def _write(self) -> None:
        draft = self._path.with_name(f"{self._path.name}.partial")
        draft.write_text(json.dumps(self._content, indent=1) + "\n")
        draft.replace(self._path)


def describe_machine(rehearsing: bool) -> dict[str, Any]:
    import torch

    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "gpu": "none: a rehearsal" if rehearsing else torch.cuda.get_device_name(),
        "cores": len(os.sched_getaffinity(0)),
        "host_gib": round(psutil.virtual_memory().total / 2**30),
        "versions": versions,
    }
