"""Turns GPT-NeoX's flat YAML into a typed, validated `RunConfig`. Nothing here imports torch.

`schema/` declares the keys. `loading` reads and merges the files and the `--set` options. `build.build_config` takes
the result through `translation`, `parsing` and `validate`.
"""
