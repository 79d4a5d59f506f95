"""Reads the checkpoints that GPT-NeoX writes. `reader` recovers the config, and `weights` finds the tensors."""
