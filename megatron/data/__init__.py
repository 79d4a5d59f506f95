"""From `.bin/.idx` token datasets to training batches.

`splits.py` lays out the steps. Only `batch.py` and `loader.py` import torch, so preprocessing and planning start fast.
"""
