#!/usr/bin/env python
"""`deepy preprocess`, with GPT-NeoX's defaults."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from megatron.run.cli import run_command

    raise SystemExit(run_command("preprocess", entry_point="neox_main"))
