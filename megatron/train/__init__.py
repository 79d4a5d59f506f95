"""The training loop and its wiring."""
