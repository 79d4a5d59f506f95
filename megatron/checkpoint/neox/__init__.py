"""Reads the checkpoints that GPT-NeoX writes."""
