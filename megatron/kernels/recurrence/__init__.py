"""The recurrences of Mamba, the gated delta net and RWKV, in chunks and token by token."""
