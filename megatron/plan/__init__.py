"""Resolve a config against the checkpoints and data on disk, and estimate whether it fits. No torch at import."""
