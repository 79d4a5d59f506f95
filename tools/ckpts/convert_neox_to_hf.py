#!/usr/bin/env python
"""`deepy export` with GPT-NeoX's default, which is to write for `transformers` whatever llama.cpp makes of it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from megatron.run.cli import run_command

    raise SystemExit(run_command("export", ["--transformers_only", *sys.argv[1:]]))
