"""How many tokens a recurrence works on at once. The kernels follow this, and so does the memory estimate."""

# The fp32 numbers that a span's backward pass may hold. Longer spans need fewer launches, which cost a GPU the most.
GPU_SPAN_NUMBERS, CPU_SPAN_NUMBERS = 2**28, 2**24
FEWEST_SPAN_TOKENS, WKV_CHUNK = 32, 32
GPU_DELTA_CHUNK, CPU_DELTA_CHUNK = 64, 32
PLAIN_SPAN = 64


def span_tokens(most_numbers: int, numbers_per_token: float) -> int:
    """A power of two, so that it holds whole chunks."""
    return max(FEWEST_SPAN_TOKENS, 1 << max(int(most_numbers / numbers_per_token).bit_length() - 1, 0))


def scan_numbers(state_size: int) -> float:
    """What the backward pass holds for one token of one of Mamba's channels."""
    return 4 * state_size + 8


def delta_numbers(key_width: int, v_head_dim: int, chunk: int) -> float:
    """The same for a value head of the gated delta net: vectors, rows of scores, and a share of the chunk's state."""
    return 7 * v_head_dim + 11 * key_width + 9 * chunk + 2 * key_width * v_head_dim / chunk


def wkv_numbers(width: int) -> float:
    """The same for a head of RWKV."""
    return 20 * width + 2 * WKV_CHUNK + 2 * width * width / WKV_CHUNK
