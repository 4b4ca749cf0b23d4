"""A pipeline: setting it up, steering it and ending it."""

import contextlib
import math
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Literal, Self

from ._batch import Shape, make_form
from ._counters import Counters
from ._device_reader import DeviceReader
from ._errors import ClosedError, Error, InvalidError, StateError
from ._map import Mapper
from ._native import Handle
from ._notes import NoteThread, log
from ._reader import Message, Reader
from ._waiting import block, deadline_after, suspend
from ._watch import Watch
from ._writer import Inputs, Numbers, Writer, bursts

_OUTPUTS, _VERDICTS, _DEAD_LETTERS = 1, 2, 8  # of mr_read
_MOST_IN_A_BATCH = 1 << 20


def _time(value: float | str | None) -> str | None:
    return value if value is None or isinstance(value, str) else f"{value}s"


def _cpus(value: str | Iterable[int] | None) -> str | None:
    return value if value is None or isinstance(value, str) else ",".join(map(str, value))


def _device(value: int | str | Iterable[int | str] | None) -> int | str | None:
    return value if value is None or isinstance(value, int | str) else ",".join(map(str, value))


class Pipeline:
    """Sources and writers, then stages, then sinks and readers. Use it in `with` or `async with`.

    The options are the command's flags. A time is seconds or text such as "10ms" or "off", and a
    size is bytes or text such as "64MiB". Set a pipeline up from one thread. After that, any thread
    may call anything.
    """

    def __init__(
        self,
        *,
        backend: Literal["auto", "cuda", "cpu"] | None = None,
        lease: float | str | None = None,
        idle: float | str | None = None,
        stop_timeout: float | str | None = None,
        blocks: int | Literal["all"] | None = None,
        ring: int | str | None = None,
        max_message: int | str | None = None,
        memory: int | str | None = None,
        cpus: str | Iterable[int] | None = None,
        cpu_width: int | None = None,
        device: int | str | Iterable[int | str] | None = None,
        attach: str | None = None,
    ) -> None:
        options = {
            "backend": backend,
            "lease": _time(lease),
            "idle": _time(idle),
            "stop-timeout": _time(stop_timeout),
            "blocks": blocks,
            "ring": ring,
            "max-message": max_message,
            "memory": memory,
            "cpus": _cpus(cpus),
            "cpu-width": cpu_width,
            "device": _device(device),
            "attach": attach,
        }
        given = tuple((name, str(value)) for name, value in options.items() if value is not None)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._notes = NoteThread(ours)
        self._notes.start()
        with theirs:
            self._handle = Handle(given, theirs.fileno())
        self._backend, self._backend_detail, _ = self._handle.backend()
        self._watch = Watch(self._handle)
        self._readers: list[Reader | DeviceReader] = []
        self._has_branches = self._is_draining = False
        self._mapper: Mapper | None = None

    @property
    def backend(self) -> str:
        """The back end in use: "cuda" or "cpu"."""
        return self._backend

    @property
    def backend_detail(self) -> str:
        """A phrase that names the device, or says why there is none."""
        return self._backend_detail

    def counters(self) -> Counters:
        """The counts now, or the last ones after a close."""
        return self._watch.counters()

    # ---- Setting up ----

    def add_source(self, spec: str) -> None:
        """Adds a source, such as "pull:tcp://127.0.0.1:5555,bind". Sources merge."""
        self._handle.add("source", os.fsencode(spec))
        self._watch.has_sources = True

    def add_stage(self, spec: str) -> None:
        """Adds a stage, such as "match:patterns.txt" or one from custom(). Stages run in order."""
        self._handle.add("stage", os.fsencode(spec))

    def add_sink(self, spec: str) -> None:
        """Adds a sink, such as "lines:out.txt". Every sink gets every result."""
        self._handle.add("sink", os.fsencode(spec))
        self._watch.has_sinks = True

    def add_dead_letter_sink(self, spec: str) -> None:
        """Adds a sink for the messages that fail or are dropped, as they were written."""
        self._handle.add("dead letters", os.fsencode(spec))
        self._watch.has_sinks = True

    def add_server(self, spec: str) -> None:
        """Adds a server, such as "router:tcp://127.0.0.1:5555,bind", which answers its askers."""
        self._handle.add("server", os.fsencode(spec))
        self._watch.has_sources = self._watch.has_sinks = True

    def add_branch(self, test: str) -> None:
        """Begins a branch, to which the stages, sinks and readers that follow belong.

        `test` is a stage's spec. A message takes the first branch whose test passes it.
        """
        self._handle.add("branch", os.fsencode(test))
        self._has_branches = True

    def open_writer(self) -> Writer:
        """Adds a source that the program feeds."""
        return Writer(self._handle, self._watch)

    def open_reader(self, *, outputs: bool = True, verdicts: bool = False) -> Reader:
        """Adds a sink that the program drains. One that is not read holds the sources back.

        With `verdicts` it gets one for each accepted input, after that input's outputs.
        """
        if not outputs and not verdicts:
            raise InvalidError("a reader needs outputs, verdicts or both")
        what = (_OUTPUTS if outputs else 0) | (_VERDICTS if verdicts else 0)
        reader = Reader(self._handle, self._watch, what)
        self._readers.append(reader)
        return reader

    def open_dead_letter_reader(self) -> Reader:
        """Adds a reader of the messages that fail or are dropped, as they were written."""
        reader = Reader(self._handle, self._watch, _DEAD_LETTERS)
        self._readers.append(reader)
        return reader

    def open_device_reader(
        self, dtype: object = "uint8", shape: Shape = -1, *, max_messages: int = 1024
    ) -> DeviceReader:
        """Adds a sink whose outputs stay on the device, in batches of up to `max_messages`.

        Each message is seen as `shape` of `dtype`, which is a name or numpy's or PyTorch's dtype.
        """
        if not 1 <= max_messages <= _MOST_IN_A_BATCH:
            raise InvalidError(f"max_messages: {max_messages} is outside 1 to {_MOST_IN_A_BATCH}")
        reader = DeviceReader(self._handle, self._watch, make_form(dtype, shape), max_messages)
        self._readers.append(reader)
        return reader

    def start(self) -> None:
        """Launches the kernels, unless that is done. The first write, read or wait does so too."""
        self._handle.start()

    # ---- Streaming ----

    def map(
        self, messages: Inputs, *, tags: Numbers = None, close: bool = False
    ) -> Iterator[Message]:
        """Writes `messages`, as Writer.write() does, and yields their outputs meanwhile.

        It brings its own writer and reader, and may be called again. With `close` it ends the
        stream, and also yields what the stages flush then.
        """
        if self._mapper is None:
            if self._readers or self._has_branches or self.counters().sources:
                raise StateError(
                    "map() needs a pipeline with no source, writer, reader or branch; "
                    "with those, use a writer and a reader"
                )
            self._mapper = Mapper(self.open_writer(), self.open_reader(verdicts=True))
        return self._mapper.run(bursts(self._mapper.writer, messages, tags, None), close)

    def update_stage(self, index: int, spec: str | None = None) -> None:
        """Gives a stage a new spec while it streams, or has it reread its files.

        Stages and branches' tests count from 0. After a failure the old version stays in force.
        """
        if not 0 <= index < 2**32:
            raise InvalidError(f"there is no stage {index}")
        if spec is None:
            self._handle.update(index)
        else:
            self._handle.update(index, os.fsencode(spec))

    def cancel(self) -> None:
        """Drops the messages accepted so far that a stage has not finished, and goes on."""
        self._handle.order("cancel")

    def pause(self) -> None:
        """Takes the kernels off the device until resume(). Nothing is lost."""
        self._handle.order("pause")

    def resume(self) -> None:
        """Ends a pause."""
        self._handle.order("resume")

    # ---- Ending ----

    def stop(self, *, abort: bool = False) -> None:
        """Asks for the end, and returns at once. All that was accepted is finished, unless `abort`
        has it counted as dropped."""
        self._watch.is_stopping = True
        with contextlib.suppress(ClosedError):
            self._handle.order("abort" if abort else "drain")

    def _has_ended(self, wait_ms: int) -> bool | None:
        try:
            return self._handle.wait(wait_ms) or None
        except ClosedError:
            return True
        except Error as error:
            self._watch.has_raised(error)
            raise

    def wait(self, timeout: float | None = None) -> None:
        """Waits until every source has ended or a stop is done, and raises the run's first failure.

        It waits for sinks but not for readers, which may collect what is left afterwards.
        """
        excuse = "the pipeline is still running"
        block(self._has_ended, (), deadline_after(timeout), excuse, self._watch.end_is_awaited)

    async def wait_async(self) -> None:
        """wait() for asyncio."""
        await suspend(self._has_ended, None, lambda: None)

    def close(self, *, abort: bool = False) -> None:
        """Stops the pipeline, waits for its sinks, and frees it. Readers get no more.

        It raises the run's failure, unless that has been raised already or `abort` is given.
        """
        with self._closing(abort) as must_wait:
            if must_wait:
                block(self._has_settled, (), math.inf, "", lambda: None)

    async def close_async(self, *, abort: bool = False) -> None:
        """close() for asyncio."""
        with self._closing(abort) as must_wait:
            if must_wait:
                await suspend(self._has_settled, None, lambda: None)

    @contextlib.contextmanager
    def _closing(self, abort: bool) -> Iterator[bool]:
        state = self._handle.state()
        if state == "inherited":
            yield False
            return
        is_quiet = abort or self._watch.has_told_failure
        try:
            self._watch.is_closing = True
            # With no sink, nothing is left to finish the messages for.
            self._is_draining = self._watch.has_sinks and not abort
            if state == "started":
                self.stop(abort=not self._is_draining)
            yield state == "started"
        except Error:
            if not is_quiet:
                raise
        finally:
            self._watch.keep_counters()
            self._handle.close()
            self._notes.finish()

    def _has_settled(self, wait_ms: int) -> bool | None:
        """A drain cannot finish behind a reader that nobody reads any more."""
        readers = self._readers if self._is_draining else []
        for reader in readers:
            with contextlib.suppress(Error):
                while reader._discard():
                    wait_ms = 0
        return self._has_ended(min(wait_ms, 1) if readers else wait_ms)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with _yielding_to(kind):
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with _yielding_to(kind):
            await self.close_async()


@contextlib.contextmanager
def _yielding_to(kind: type[BaseException] | None) -> Iterator[None]:
    """Logs a failure to close, where raising it would hide the exception that is on its way."""
    try:
        yield
    except Error as error:
        if kind is None:
            raise
        log.error("%s", error)
