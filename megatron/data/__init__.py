"""From token datasets to training batches."""
