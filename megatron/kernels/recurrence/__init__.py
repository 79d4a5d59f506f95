"""The linear recurrences of Mamba, Gated DeltaNet and RWKV-6, in chunked form and token by token.

`rule` defines the interface, and `selective_scan`, `delta_rule` and `wkv` implement it. `spans` runs one along a
sequence. A span is the tokens that are worked on at once, which bounds memory; a chunk is a part of a span whose
tokens interact through matmuls.
"""
