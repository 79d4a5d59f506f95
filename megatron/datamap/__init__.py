"""Turns the output of `deepy score` into an interactive map, a report and filtered datasets.

`build.py` is the entry point. The modules need the `map` extra, so import them only when a map is made.
"""
