"""Checks and measures Deepy on one GPU, and writes one file of results."""
