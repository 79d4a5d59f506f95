"""Rehearses `deepy train` without a GPU: a CUDA build of torch runs against a driver that does nothing.

All host code is the real one, so launches, syncs, graphs and peak memory can be counted, and a step's time estimated.
No value is computed, so nothing here checks numerics, stream races or real speed.
"""
