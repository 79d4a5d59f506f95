"""A shuffle that needs no memory, so that any sample of any epoch can be looked up at once."""

ROUNDS = 8
_WORD = (1 << 64) - 1


def scramble(*numbers: int) -> int:
    """Hash integers to 64 bits with SplitMix64's output function. Stored data positions rely on these values."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _WORD
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _WORD
        state ^= state >> 31
    return state


def permute(index: int, length: int, key: int) -> int:
    """Where `index` goes in the permutation of range(length) that `key` picks."""
    # A Feistel network permutes a power of four. Applying it until the result is in range permutes the range.
    half_bits = ((length - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(ROUNDS):
            left, right = right, left ^ (scramble(key + right * ROUNDS + round_number) & mask)
        index = left << half_bits | right
        if index < length:
            return index
