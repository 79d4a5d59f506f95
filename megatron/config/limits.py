"""The largest input that is taken, so that a slip of the keyboard costs neither minutes nor all the memory.

docs/configuration.md states these limits.
"""

MAX_FILES = 256
MAX_BYTES = 4 * 2**20  # of one file
MAX_TOTAL_BYTES = 8 * 2**20
MAX_DEPTH = 16
MAX_KEY_LENGTH = 256  # with the blocks that it is in
# These two hold for all files together, and an alias counts as all that it stands for.
MAX_VALUES = 200_000
MAX_CHARACTERS = 32 * 2**20

LARGEST_NUMBER = 2**63 - 1
