"""Rewrite docs/keys.md. Run it after changing a config key."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path.insert(0, str(root))
    from megatron.config.reference import key_reference

    (root / "docs" / "keys.md").write_text(key_reference(), encoding="utf-8")
