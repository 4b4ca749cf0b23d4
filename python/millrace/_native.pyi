from collections.abc import Callable
from typing import Any, Literal, final

def version() -> str: ...
def fail_at_exit() -> None:
    """Has the process exit with status 1, once the interpreter has ended."""

def flatten(buffer: object, /) -> bytes | memoryview:
    """The buffer's bytes in C order, which are a copy only if they have to be."""
@final
class Loan:
    def layout(self) -> tuple[int, int, int, int, int, int]:
        """The count, size, stride, address, source and last sequence number of the messages."""

    def column(self, which: int, /) -> tuple[int, ...]: ...
    def export(
        self,
        device: tuple[int, int],
        code_and_bits: tuple[int, int],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        stream: int,
        is_versioned: bool,
        is_copy: bool,
        /,
    ) -> object: ...

@final
class Handle:
    def __new__(cls, options: tuple[tuple[str, str], ...], notes_fd: int, /) -> Handle: ...
    def state(self) -> Literal["configuring", "started", "failed", "closed", "inherited"]: ...
    def require_own(self) -> None: ...
    def backend(self) -> tuple[str, str, int]: ...
    def add(
        self,
        role: Literal["source", "stage", "sink", "server", "branch", "tee", "dead letters"],
        spec: bytes,
        /,
    ) -> None: ...
    def open_writer(self, element: str | None, sample_rate: float, packets: bool, /) -> int:
        """Its descriptor names the end from then on."""

    def register(self, end: int, memory: memoryview, /) -> None: ...
    def check_shape(self, end: int, shape: bytes, /) -> None:
        """After the start: raises if a stage would misread such an array. A size is a uint64."""

    def writer_element(self, end: int, /) -> tuple[str, int, bool]:
        """After the start: the type that its bytes are read as, the part, and if it is a guess."""

    def open_reader(self, what: int, /) -> int:
        """The same, for a set of mr_read."""

    def open_rows(self, element: str, columns: int, /) -> int:
        """A writer and a reader in one end, for apply(). Its name is no descriptor."""

    def reader_format(self, end: int, /) -> tuple[str, int, int]:
        """The element type, and mr_format's row_elements and row_samples."""

    def start(self) -> None: ...
    def update(self, index: int, spec: bytes = ..., /) -> None: ...
    def order(
        self, order: Literal["pause", "resume", "cancel", "reopen", "drain", "abort"], /
    ) -> None: ...
    def wait(self, timeout_ms: int, /) -> bool: ...
    def counters(self) -> tuple[Any, Any, Any, Any, Any, int]:
        """Counters' fields; those of each source, sink and stage; the latency; the attached."""

    def losses(self) -> list[tuple[str, int, int, str]]: ...
    def write(
        self,
        end: int,
        messages: tuple[object, ...] | bytes | memoryview,
        first: int,
        count: int,
        tags: object,
        times_ns: object,
        check: Callable[[memoryview, int, int, int], None] | None,
        timeout_ms: int,
        /,
    ) -> int:
        """Writes some messages from `first` on. A buffer is cut into `count` of one size."""

    def close_writer(self, end: int, /) -> None: ...
    def read(
        self, end: int, append: Callable[[Any], None], is_one: bool, timeout_ms: int, /
    ) -> int:
        """Gives `append` the fields of each Message, and returns how many there were."""

    def exchange_rows(
        self, rows: object, is_last: bool, results: object, first: int, taken: int, /
    ) -> tuple[int, int, int, int]:
        """Writes rows and fills `results` for a moment. `first` is the sequence number of row 0.

        Gives an outcome, the rows ever accepted, the new `taken`, and the size of an odd output.
        """

    def discard_rows(self) -> tuple[int, int, int, int]:
        """Discards outputs for a moment, or until no row is left. It gives the same four."""

    def borrow(self, end: int, capacity: int, timeout_ms: int, /) -> Loan | None: ...
    def count_loans(self, end: int, /) -> int: ...
    def close(self) -> None: ...
