"""Hugging Face's format, in and out. Both directions read the tables in `families`."""
