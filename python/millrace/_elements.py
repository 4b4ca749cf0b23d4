"""Refuses a typed buffer whose bytes the stages would take for other numbers than it holds."""

import functools
import re
import struct
from array import array
from collections.abc import Callable
from typing import TypeAlias

from ._native import Handle

# Takes a buffer, the first of its axes that lie within a message, the number of its part and the
# count of parts.
Check: TypeAlias = Callable[[memoryview, int, int, int], None]

_FIELD = re.compile(r"([@^=<>!])|(\([\d,]+\))|:[^:]*:|T\{|(Z?)([a-zA-Z?])")
_KINDS = {"i": "bhilqn", "u": "BHILQN?", "f": "efd"}
_WORDS = {"i": "int", "u": "uint", "f": "float", "cf": "complex"}
_BYTES = "Bcsx"
_SWAPPED = "big-endian "


def _element_of(order: str, complex_mark: str, code: str) -> str:
    for kind, codes in _KINDS.items():
        if code in codes:
            size = struct.calcsize(code if order in "@^" else f"={code}")
            swapped = _SWAPPED if order in ">!" and size > 1 else ""
            return f"{swapped}{'c' if complex_mark else ''}{kind}{8 * size}"
    return f"items of the format '{complex_mark}{code}'"


@functools.lru_cache(256)
def _misfit(buffer_format: str, element: str, is_guess: bool) -> str | None:
    """What the buffer holds that is neither `element` nor its halves. Bytes alone fit any type.

    Where the type is a guess, only a structure of two fields says that its numbers are halves.
    """
    fields: list[tuple[str, str, str]] = []
    order, is_array, ends_in_array = "@", False, False
    for new_order, shape, complex_mark, code in _FIELD.findall(buffer_format):
        order = new_order or order
        is_array |= bool(shape)
        if code:
            fields.append((order, complex_mark, code))
            is_array, ends_in_array = False, is_array
    if ends_in_array:  # a record of a header and its samples
        del fields[:-1]
    if all(code in _BYTES for _, _, code in fields):
        return None
    fitting = {element}
    if not is_guess or len(fields) == 2:
        fitting.add(element.removeprefix("c"))
    held = (_element_of(*field) for field in fields)
    return next((each for each in held if each not in fitting), None)


def _remedy(element: str) -> str:
    kind = element.rstrip("0123456789")
    bits = int(element.removeprefix(kind))
    if kind not in _WORDS or element == "cf16":
        return f'astype("{_WORDS[kind[1]]}{bits}") on pairs of I and Q'
    return f'astype("{_WORDS[kind]}{bits * len(kind)}")'


def make_check(handle: Handle, end: int) -> Check | None:
    """Gives None if the writer's type is unknown. It starts the pipeline, which settles that."""
    handle.start()
    element, typed_part, is_guess = handle.writer_element(end)
    if element == "untyped":
        return None

    @functools.lru_cache(256)
    def check_shape(buffer_format: str, shape: tuple[int, ...]) -> None:
        if buffer_format.startswith("T") or (buffer_format[-1] in _BYTES and element != "u8"):
            return  # its axes do not count elements
        handle.check_shape(end, array("Q", shape).tobytes())

    def check(buffer: memoryview, first_axis: int, part: int, part_count: int) -> None:
        if typed_part not in (part, part - part_count):
            return
        held = _misfit(buffer.format, element, is_guess)
        if held is None:
            if buffer.ndim - first_axis > 1 and buffer.shape:
                check_shape(buffer.format, buffer.shape[first_axis:])
            return
        if element == f"c{held}":
            raise TypeError(
                f"the array holds {held}, and by default the stage reads {element}; give "
                f'element="{held}" for real samples, or element="{element}" for pairs of I and Q'
            )
        raise TypeError(
            f"the array holds {held}, and its bytes would be read as {element}; convert it "
            f"with {_remedy(element)}, give element= if the stages can read its type, or "
            "send tobytes() if the bytes are right as they are"
        )

    return check
