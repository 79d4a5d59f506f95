"""Experiments that take several runs: hyperparameter sweeps, and muP's coordinate check."""
