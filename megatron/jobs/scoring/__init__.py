"""A loss and an embedding for every sample of a dataset."""
