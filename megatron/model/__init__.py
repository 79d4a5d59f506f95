"""The transformer."""

from megatron.model.kv_cache import KVCache
from megatron.model.language_model import LanguageModel

__all__ = ["KVCache", "LanguageModel"]
