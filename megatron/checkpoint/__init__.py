"""Stored models: Deepy's own, GPT-NeoX's and Hugging Face's."""

from megatron.checkpoint.opening import open_model
from megatron.checkpoint.stored import Progress, StoredModel, load_model

__all__ = ["Progress", "StoredModel", "load_model", "open_model"]
