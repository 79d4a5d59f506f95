"""Commands, the launcher and the training loop."""
