"""Reads and writes gpu-results.json: sections of named entries, and a description of the machine they came from."""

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
    """The results file, which is rewritten atomically after every entry."""

    def __init__(self, path: Path, machine: dict[str, Any] | None) -> None:
        """Create the file, or extend one from the same GPU and software. Without `machine`, it must exist."""
        self._path = path
        self._content = {"version": VERSION, "machine": machine}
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
        section = self._content.setdefault(name, {})
        assert isinstance(section, dict)
        return section

    def add(self, section: str, name: str, entry: object) -> None:
        self.section(section)[name] = entry
        self._write()

    def _write(self) -> None:
        partial_path = self._path.with_name(f"{self._path.name}.partial")
        partial_path.write_text(json.dumps(self._content, indent=1) + "\n")
        partial_path.replace(self._path)


def describe_machine(rehearsing: bool) -> dict[str, Any]:
    """Return the GPU, the host and the installed versions of `PACKAGES`."""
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
