"""Waits for a writer or a reader, on a thread or in asyncio.

An operation is a function that makes one brief attempt, and gives None if it has to be tried again.
It is given the milliseconds that it may spend. All longer waits are here, where they hold no lock
and can be interrupted or cancelled with nothing half done.
"""

import asyncio
import math
import os
import select
import time
from collections.abc import Callable
from typing import TypeVar

from ._errors import InvalidError, TimedOutError

T = TypeVar("T")

# An attempt this long catches most answers while the library still spins for them.
BRIEF_MS = 1
# Wakes a waiter whose news another has taken, or whose signal went to another thread.
TICK_S = 0.25
# How long a wait lasts before it is suspected of being endless.
STALL_S = 1.0


class End:
    """A writer's or a reader's descriptor."""

    def __init__(self, name: int) -> None:
        self.name = name  # for the C module
        self.fd = -1
        self.fd = os.dup(name)  # ours, since the pipeline may be destroyed under a waiter

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise InvalidError(f"a time-out is None, or seconds from 0, not {timeout!r}")
    return time.monotonic() + timeout


def block(
    attempt: Callable[[int], T | None],
    ends: tuple[End, ...],
    deadline: float = math.inf,
    timeout_text: str = "",
    on_stall: Callable[[], None] = lambda: None,
) -> T:
    """Raises TimedOutError at the deadline. With none, it calls `on_stall` now and then."""
    began = time.monotonic()
    if (result := attempt(BRIEF_MS if began < deadline else 0)) is not None:
        return result
    poller = select.poll()
    for end in ends:
        poller.register(end.fd, select.POLLIN)
    while (now := time.monotonic()) < deadline:
        if deadline == math.inf and now - began >= STALL_S:
            began = now
            on_stall()
        wait_ms = math.ceil(min(deadline - now, TICK_S) * 1000)
        if ends:
            poller.poll(wait_ms)
        if (result := attempt(0 if ends else min(wait_ms, 100))) is not None:
            return result
    raise TimedOutError(timeout_text)


async def suspend(
    attempt: Callable[[int], T | None], end: End | None, on_stall: Callable[[], None] = lambda: None
) -> T:
    """Nothing is awaited after an attempt that succeeds, so a cancellation cannot lose it."""
    await asyncio.sleep(0)  # a stream that never runs dry must not starve other tasks
    began = checked = time.monotonic()
    while (result := attempt(0)) is None:
        now = time.monotonic()
        if now - checked >= STALL_S:
            checked = now
            on_stall()
        if end:
            await _until_ready(end)
        else:
            await asyncio.sleep(min(0.001 + (now - began) / 8, 0.05))
    return result


async def _until_ready(end: End) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    fd = os.dup(end.fd)  # a loop has one callback for each descriptor, and tasks may share an end
    tick = loop.call_later(TICK_S, ready.set)
    try:
        loop.add_reader(fd, ready.set)
        await ready.wait()
    finally:
        tick.cancel()
        loop.remove_reader(fd)
        os.close(fd)
