"""Results that stay on the device, as DLPack tensors."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from ._errors import InvalidError
from ._native import Loan

Shape: TypeAlias = int | Iterable[int]

CPU, CUDA = (1, 0), (2, 0)  # DLPack's device type and number
_LEGACY_STREAM = 1

# DLPack's code and bits for each name.
_TYPES = {
    f"{name}{bits}": (code, bits)
    for name, code, widths in [
        ("int", 0, (8, 16, 32, 64)),
        ("uint", 1, (8, 16, 32, 64)),
        ("float", 2, (16, 32, 64)),
        ("bfloat", 4, (16,)),
        ("complex", 5, (64, 128)),
    ]
    for bits in widths
} | {"bool": (6, 8)}


@dataclass(frozen=True)
class Form:
    """How to see each message's bytes."""

    dtype: str
    shape: tuple[int, ...]  # with at most one -1

    @property
    def item_bytes(self) -> int:
        return _TYPES[self.dtype][1] // 8

    def shape_for(self, size: int) -> tuple[int, ...]:
        known = math.prod(n for n in self.shape if n != -1) * self.item_bytes
        shape = tuple(size // known if n == -1 else n for n in self.shape)
        if math.prod(shape) * self.item_bytes != size:
            raise InvalidError(
                f"messages of {size} bytes are not {self.dtype} of shape {self.shape}; "
                "Batch.view() gives them another type or shape"
            )
        return shape


def make_form(dtype: object, shape: Shape) -> Form:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _TYPES:
        raise InvalidError(f"dtype: {name!r} is not one of {', '.join(_TYPES)}")
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if sizes.count(-1) > 1 or any(n < 1 and n != -1 for n in sizes):
        raise InvalidError(f"shape: {sizes} must have sizes from 1, and at most one -1")
    return Form(name, sizes)


class Batch:
    """Outputs of one size from one source, as an array with a row for each message's last part.

    Pass it to from_dlpack() of PyTorch, CuPy or the like. Its space in the ring is given back when
    it and every tensor made from it are gone. Until then it stays valid, even after a close.
    """

    def __init__(self, loan: Loan, device: tuple[int, int], form: Form) -> None:
        self._loan, self._device, self._form = loan, device, form
        self._count, self._size, self._stride, self._address, self._source, _ = loan.layout()

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<millrace.Batch of {self._count} messages of {self._size} bytes>"

    @property
    def dtype(self) -> str:
        return self._form.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of messages, and then the shape of each."""
        return (self._count, *self._form.shape_for(self._size))

    @property
    def source(self) -> int:
        return self._source

    @property
    def tags(self) -> tuple[int, ...]:
        return self._loan.column(0)

    @property
    def times_ns(self) -> tuple[int, ...]:
        return self._loan.column(1)

    @property
    def sequences(self) -> tuple[int, ...]:
        return self._loan.column(2)

    @property
    def words(self) -> tuple[int, ...]:
        return self._loan.column(3)

    def view(self, dtype: object = "uint8", shape: Shape = -1) -> "Batch":
        """The same messages, each seen with another type or shape."""
        return Batch(self._loan, self._device, make_form(dtype, shape))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """The bytes are complete for any stream. `stream` is the one that reuse has to wait for."""
        if dl_device is not None and tuple(dl_device) != self._device:
            raise BufferError(f"the batch is on DLPack device {self._device}, not {dl_device}")
        if copy and self._device != CPU:
            raise BufferError("a batch cannot copy itself on the GPU; copy the tensor instead")
        shape, item_bytes = self.shape, self._form.item_bytes
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if not copy:
            if self._size and (self._address % item_bytes or self._stride % item_bytes):
                raise BufferError(f"the messages are not aligned for {self.dtype}; view() as uint8")
            strides[0] = self._stride // item_bytes
        return self._loan.export(
            self._device,
            _TYPES[self.dtype],
            shape,
            tuple(strides),
            self._stream_for(stream),
            max_version is not None and max_version[0] >= 1,
            bool(copy),
        )

    def _stream_for(self, stream: int | None) -> int:
        if self._device == CPU:
            if stream not in (None, -1):
                raise InvalidError(f"a batch on the cpu takes no stream, but was given {stream}")
            return 0
        # 2 is the calling thread's default stream, and a deleter may run on any thread. The legacy
        # stream waits for all of those. With -1 the consumer has named none.
        if stream is None or stream in (-1, 1, 2):
            return _LEGACY_STREAM
        if not 2 < operator.index(stream) < 2**64:
            raise InvalidError(f"stream: {stream} is not None, -1, 1, 2 or a CUDA stream")
        return stream
