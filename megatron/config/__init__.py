"""Typed settings, read from GPT-NeoX's flat YAML."""
