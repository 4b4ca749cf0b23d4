"""What a pipeline's ends know of each other, which explains waits that would never end."""

import contextlib
import sys
import threading
import time
from dataclasses import dataclass, field

from ._counters import Counters, count_decided, take_counters
from ._errors import ClosedError, Error, StateError
from ._native import Handle
from ._notes import NoteThread, log
from ._waiting import STALL_S

_UNREAD = (
    "the pipeline is full of results that nothing reads. Use Pipeline.map(), which writes and "
    "reads together, or read on another thread or task"
)
_HELD = (
    "batches or their tensors are still held, and the ring cannot be reused past the oldest. "
    "Delete them before waiting for more, and copy what must be kept"
)
_UNCLOSED = (
    "every message is done, but a writer is still open, and no other thread is there to write "
    "or to close it. Call Writer.close() to end the stream"
)


def _is_only_thread() -> bool:
    """The frames also show threads that `threading` did not start."""
    ours = {each.ident for each in threading.enumerate() if isinstance(each, NoteThread)}
    return sys._current_frames().keys() <= {threading.get_ident(), *ours}


@dataclass
class Watch:
    """What a pipeline is made of. Ends go by their names, so that this keeps none alive."""

    handle: Handle
    has_sources: bool = False
    has_sinks: bool = False
    is_stopping: bool = False
    is_closing: bool = False
    has_told_failure: bool = False
    open_writers: set[int] = field(default_factory=set)
    last_read: dict[int, float] = field(default_factory=dict)  # for each reader of either kind
    device_readers: list[int] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)
    _last_counters: Counters | None = None

    def counters(self) -> Counters:
        try:
            return take_counters(self.handle)
        except ClosedError:
            if self._last_counters is None:
                raise
            return self._last_counters

    def keep_counters(self) -> None:
        with contextlib.suppress(Error):
            self._last_counters = take_counters(self.handle)

    def begin_read(self, name: int) -> None:
        """A close discards results, so a reader that went on would see gaps."""
        if self.is_closing:
            raise ClosedError("the pipeline is closed")
        self.last_read[name] = time.monotonic()

    def has_raised(self, error: Error) -> None:
        self.has_told_failure |= not isinstance(error, ClosedError)

    # ---- Long waits ----

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)

    def _idle_readers(self) -> int:
        now = time.monotonic()
        return sum(now - then >= STALL_S for then in tuple(self.last_read.values()))

    def writer_is_stalled(self) -> None:
        if any(self.handle.count_loans(name) for name in self.device_readers):
            self._say(f"a write is waiting: {_HELD}")
        elif self._idle_readers():
            self._say(f"a write is waiting: {_UNREAD}")

    def writer_is_blocked(self) -> None:
        """Raises only where it is certain: nothing but a read by this thread could make space."""
        is_up_to_us = not self.has_sinks and not self.device_readers and _is_only_thread()
        if is_up_to_us and self._idle_readers() == len(self.last_read):
            raise StateError(f"this write would wait for ever: {_UNREAD}")
        self.writer_is_stalled()

    def reader_is_blocked(self) -> None:
        is_fed_by_us = self.open_writers and not self.has_sources and not self.is_stopping
        now = self.counters()
        if is_fed_by_us and _is_only_thread() and count_decided(now) == now.accepted:
            self._say(_UNCLOSED)

    def loans_may_be_in_the_way(self) -> None:
        self._say(f"no batch has come for a while, perhaps because {_HELD}")

    def end_is_awaited(self) -> None:
        if self.has_sources and self._idle_readers() and _is_only_thread():
            self._say("wait() does not read, and a reader that is not read holds the sources back")
        self.reader_is_blocked()
