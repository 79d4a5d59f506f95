#!/usr/bin/env python
"""The same as `deepy generate`."""

from megatron.run.cli import run_command

if __name__ == "__main__":
    raise SystemExit(run_command("generate"))
