"""Reading and writing stored models: Deepy's checkpoints, GPT-NeoX's, and Hugging Face's.

`opening.open_model` opens any of them as a `stored.StoredModel`, `writer` saves a run's state, and `exporting` writes
a Hugging Face folder.

Planning imports `format`, `retention`, `origin`, and `config`, `families` and `portability` in `huggingface`. These
modules must not import torch.
"""
