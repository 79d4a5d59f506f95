#!/usr/bin/env python
"""Chats to token and label datasets, with the flags that GPT-NeoX has for them."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    from megatron.run.cli import run_command

    raise SystemExit(run_command("preprocess", entry_point="neox_chat_main"))
