"""The end of a pipeline that lends results where they are, on the device."""

import time
from typing import Self

from ._batch import CPU, CUDA, Batch, Form
from ._counters import Counters, count_decided
from ._errors import ClosedError, Error
from ._native import Handle
from ._reader import NOTHING_YET
from ._waiting import End, block, deadline_after, suspend
from ._watch import Watch

_ON_DEVICE = 4  # MR_READ_ON_DEVICE


class DeviceReader:
    """A sink that gives batches, from Pipeline.open_device_reader(). Iterate over it, with `for`
    or `async for`. Threads and tasks may share it."""

    def __init__(self, handle: Handle, watch: Watch, form: Form, max_messages: int) -> None:
        self._handle, self._watch = handle, watch
        self._form, self._max_messages = form, max_messages
        self._end = End(handle.open_reader(_ON_DEVICE))
        backend, _, index = handle.backend()
        self._device = (CUDA[0], index) if backend == "cuda" else CPU
        self._passed: dict[int, int] = {}  # for each source, its inputs up to the latest batch
        self._outputs = 0
        self._caught_up = 0  # inputs that were behind it when it last found nothing
        watch.last_read[self._end.name] = time.monotonic()
        watch.device_readers.append(self._end.name)

    def _inputs_lent(self) -> int:
        return sum(tuple(self._passed.values()))

    def _share(self, now: Counters) -> int:
        """A loop holds one batch while it asks for the next, so a batch must not be the whole
        ring. How many messages that is depends on the inputs, but the backlog is never more."""
        if not self._watch.has_sources and not self._watch.open_writers:
            return self._max_messages
        lent = self._inputs_lent()
        behind = count_decided(now) if len(now.sinks) == 1 else max(lent, self._caught_up)
        outputs_per_input = max(self._outputs // max(lent, 1), 1)
        return min(max((now.accepted - behind) // 2, 1) * outputs_per_input, self._max_messages)

    def _borrow(self, capacity: int, wait_ms: int) -> Batch | None:
        self._watch.begin_read(self._end.name)
        try:
            loan = self._handle.borrow(self._end.name, capacity, wait_ms)
        except Error as error:
            self._watch.read_has_raised(error)
            raise
        if loan is None:
            self._watch.reader_has_caught_up()
            return None
        count, _, _, _, source, last_sequence = loan.layout()
        self._passed[source] = last_sequence + 1
        self._outputs += count
        return Batch(loan, self._device, self._form)

    def _borrow_all(self, wait_ms: int) -> Batch | None:
        return self._borrow(self._max_messages, wait_ms)

    def _borrow_share(self, wait_ms: int) -> Batch | None:
        now = self._watch.counters()
        batch = self._borrow(self._share(now), wait_ms)
        if batch is None:
            self._caught_up = count_decided(now)
        return batch

    def _is_stalled(self) -> None:
        """A loop's one batch is no obstacle, unless filtered messages pile up behind it."""
        held = self._handle.count_loans(self._end.name)
        if held > 1 or (held and self._watch.counters().accepted > self._inputs_lent()):
            self._watch.loans_may_be_in_the_way()

    def _is_blocked(self) -> None:
        self._is_stalled()
        self._watch.reader_is_blocked()

    def read(self, timeout: float | None = None) -> Batch:
        """Gives the next batch. At the end it raises ClosedError, or the failure of the run."""
        deadline = deadline_after(timeout)
        return block(self._borrow_all, (self._end,), deadline, NOTHING_YET, self._is_blocked)

    async def read_async(self) -> Batch:
        """read() for asyncio. If it is cancelled, the messages stay for the next call."""
        return await suspend(self._borrow_all, self._end, self._is_stalled)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        deadline = deadline_after(None)
        try:
            return block(self._borrow_share, (self._end,), deadline, NOTHING_YET, self._is_blocked)
        except ClosedError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        try:
            return await suspend(self._borrow_share, self._end, self._is_stalled)
        except ClosedError:
            raise StopAsyncIteration from None
