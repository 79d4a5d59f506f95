"""Import from and export to Hugging Face's format.

Both directions are driven by one table for each architecture, in `families`. `config` translates config.json and
`weights` translates tensors. `reader` and `writer` build on those, as `peft_reader` and `peft_writer` do for adapters.
"""
