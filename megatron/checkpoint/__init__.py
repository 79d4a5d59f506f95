"""Stored models: Deepy's own, GPT-NeoX's and Hugging Face's."""
