"""The words through which _stage.c and a compiled Python stage talk. Both have this layout."""

import enum


class Word(enum.IntEnum):
    INPUT = 0
    INPUT_BYTES = 1
    OUTPUT = 2
    OUTPUT_BYTES = 3
    CONSTANTS = 4
    LANE = 5
    WIDTH = 6
    OUTCOME = 7
    REASON = 8
    SITE = 9
    RESUME = 10
    SAVED = 11  # and all that follow


class Outcome(enum.IntEnum):
    PASSED = 1
    FILTERED = 2
    PAUSED = 3


class Reason(enum.IntEnum):
    BAD_INDEX = 1
    ZERO_DIVISOR = 2


def constant_words(dimensions: int) -> int:
    """In the table that starts the constants: an array's offset and shape, or a number itself."""
    return 1 + dimensions if dimensions else 2
