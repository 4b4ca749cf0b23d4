"""Brings the library's notes to `logging`.

They come through a socket, so the library's threads never run Python code or wait for it.
"""

import atexit
import contextlib
import logging
import socket
import threading
from collections.abc import Callable

log = logging.getLogger("millrace")

_LONGEST_NOTE = 8192
_PATIENCE_S = 1.0


class NoteThread(threading.Thread):
    """Logs what is sent to `notes`, until the other end shuts down."""

    def __init__(self, notes: socket.socket) -> None:
        super().__init__(name="millrace-notes", daemon=True)
        self._notes = notes
        self.editors: list[Callable[[str], str]] = []  # each may add to a note

    def run(self) -> None:
        with self._notes:
            self._notes.setblocking(True)  # whatever socket.setdefaulttimeout() has said
            while note := self._notes.recv(_LONGEST_NOTE):
                text = note.decode(errors="backslashreplace")
                for edit in self.editors:
                    text = edit(text)
                log.warning("%s", text)

    def finish(self) -> None:
        """The wait is bounded, since the caller may hold a lock that a log handler needs."""
        if threading.current_thread() is not self:
            self.join(_PATIENCE_S)

    def cut_off(self) -> None:
        """Refuses further notes. Those that have come are still logged."""
        with contextlib.suppress(OSError):
            self._notes.shutdown(socket.SHUT_RD)


@atexit.register
def _finish_all() -> None:
    """An interpreter aborts if it ends while a daemon thread is writing to sys.stderr."""
    for thread in threading.enumerate():
        if isinstance(thread, NoteThread):
            thread.cut_off()
            thread.finish()
