"""Tokenizers behind one protocol: `base` defines it, and `build` creates a tokenizer from a config or a checkpoint."""
