"""One optimizer step, in any parallel layout. `engine.Engine` is the entry point."""

import os

import torch

if not torch.cuda.is_available():
    # Read when DeepSpeed is imported. It would otherwise warn, or pick a device that this torch cannot use.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
