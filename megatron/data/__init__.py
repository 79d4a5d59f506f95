"""From files of text to training batches."""
