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
    STATUS = 7  # a site() while it runs, to which a check adds its Outcome; then only an Outcome
    RESUMED_LOOP = 8
    PAUSED_LOOP = 9
    RESTORED = 10  # and every second word from here
    SAVED = 11  # likewise


class Outcome(enum.IntEnum):
    EXCEPTION = 0
    BAD_INDEX = 1
    ZERO_DIVISOR = 2
    PASSED = 3
    FILTERED = 4
    PAUSED = 5


def site(function: int, line: int) -> int:
    """The status if that line raises an exception."""
    return function << 32 | line << 3 | Outcome.EXCEPTION


def constant_words(dimensions: int) -> int:
    """In the table that starts the constants: an array's offset and shape, or a number itself."""
    return 1 + dimensions if dimensions else 2
