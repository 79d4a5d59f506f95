"""A model's parameters, FLOPs and activation memory, computed from its config without torch."""
