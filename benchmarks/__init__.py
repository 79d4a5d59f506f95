"""Benchmarks of Deepy's speed, memory and convergence, most of them against a baseline in the same run.

Run each from the root of a checkout, as `python -m benchmarks.<name>`. docs/performance.md has the results.
"""
