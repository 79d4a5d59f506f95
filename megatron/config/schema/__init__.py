"""The declarations of all config keys, as frozen pydantic sections. It imports nothing from the rest of `config`.

To add a key, add a field with a docstring to a section. `base.py` describes the markers that the field can take.
"""
