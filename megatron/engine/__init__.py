"""One optimizer step, on DeepSpeed."""
