"""Rewrite docs/keys.md and docs/commands.md. Run it after changing a config key or a command's flags."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path.insert(0, str(root))
    from megatron.config.reference import key_reference
    from megatron.run.reference import command_reference

    (root / "docs" / "keys.md").write_text(key_reference(), encoding="utf-8")
    (root / "docs" / "commands.md").write_text(command_reference(), encoding="utf-8")
