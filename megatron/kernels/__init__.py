"""Fast operations, each beside its reference implementation in plain torch, which is usually named `plain_*`."""
