"""Stages in Python: the decorator, and what it makes. numpy and Numba are imported when needed."""

import copy
import inspect
import math
import operator
import threading
from collections.abc import Callable, Mapping
from fractions import Fraction
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any

from ._errors import InvalidError
from ._stage_source import Source

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._stage_numba import Compiled

_MOST_RATIO = 4096
_MOST_OUTPUT_BYTES = 2**31 - 1


def stage(
    dtype: "DTypeLike",
    *,
    output: "DTypeLike | None" = None,
    ratio: float | Fraction | None = None,
    length: int | None = None,
    constants: "Mapping[str, ArrayLike] | None" = None,
    part: int | None = None,
) -> Callable[[Callable[..., Any]], "Stage"]:
    """Makes a stage of `def f(x, out)`, which fills `out`, or of `def f(x)`, which only filters.

    `x` is the message, as an array of `dtype`. `out` is an array of zeros, of the type `output`
    or else `dtype`. It has `length` elements, or else `ratio` for each one of `x`, or else as many.
    A function that returns False filters the message. Its other parameters are named in
    `constants`, whose values are arrays or numbers. `part` picks a part other than the last.
    """
    if isinstance(dtype, FunctionType):
        raise TypeError('stage() takes the type of the elements, as in @millrace.stage("float32")')
    try:
        import numba  # noqa: F401
    except ImportError as error:
        raise InvalidError(f"a stage in Python needs millrace[numba] ({error})") from error
    return lambda function: Stage(function, dtype, output, ratio, length, constants or {}, part)


class Stage:
    """What stage() makes, for add_stage(), add_branch() and update_stage() of any pipeline.

    It is compiled when it is first added. Calling it runs the function as plain Python.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        dtype: "DTypeLike",
        output: "DTypeLike | None",
        ratio: float | Fraction | None,
        length: int | None,
        constants: "Mapping[str, ArrayLike]",
        part: int | None,
    ) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"stage() decorates a function, not {type(function).__name__}")
        self.source = Source(function)
        self.parameters = tuple(inspect.signature(function, follow_wrapped=False).parameters)
        self.input_name, self.output_name = self._name_arrays(constants)
        if not self.output_name and any(each is not None for each in (output, ratio, length)):
            raise InvalidError(f"{self.source.name}() has no output for output=, ratio= or length=")
        self.dtype = _stream_type(dtype)
        self.output_dtype = self.dtype if output is None else _stream_type(output)
        self.ratio, self.length = _output_size(ratio, length, self.output_dtype.itemsize)
        self.constants = MappingProxyType({k: _constant(k, v) for k, v in constants.items()})
        self.part = part
        self._compiled: dict[str, Compiled] = {}
        self._compiling = threading.Lock()

    def _name_arrays(self, constants: Mapping[str, object]) -> tuple[str, str | None]:
        name = self.source.name
        if unknown := [each for each in constants if each not in self.parameters]:
            raise InvalidError(f"constants= has {unknown[0]!r}, which is no parameter of {name}()")
        arrays = [each for each in self.parameters if each not in constants]
        if len(arrays) not in (1, 2):
            raise InvalidError(
                f"{name}() must take a message, perhaps an output, and then only what constants= "
                f"names; beside those it takes ({', '.join(arrays)})"
            )
        return arrays[0], arrays[1] if len(arrays) == 2 else None

    def __call__(self, *arrays: Any) -> Any:
        """Runs the function uncompiled on `x` and perhaps `out`, with its constants."""
        names = [name for name in (self.input_name, self.output_name) if name]
        if len(arrays) != len(names):
            raise TypeError(f"{self.source.name}() takes ({', '.join(names)})")
        values = {name: array[()] for name, array in self.constants.items()}
        values.update(zip(names, arrays, strict=True))
        ordered = [values[name] for name in self.parameters]
        count = self.source.function.__code__.co_argcount
        named = dict(zip(self.parameters[count:], ordered[count:], strict=True))
        return self.source.function(*ordered[:count], **named)

    def __repr__(self) -> str:
        return f"<millrace.Stage {self.source.name} of {self.dtype}>"

    def with_constants(self, /, **constants: "ArrayLike") -> "Stage":
        """Gives the same stage with other values. Each keeps its type and number of dimensions."""
        if unknown := [name for name in constants if name not in self.constants]:
            raise InvalidError(f"{self.source.name}() has no constant {unknown[0]!r}")
        changed = {k: _constant_like(k, v, self.constants[k]) for k, v in constants.items()}
        other = copy.copy(self)  # which shares the compiled code
        other.constants = MappingProxyType({**self.constants, **changed})
        return other

    def _compile(self, backend: str) -> "Compiled":
        from ._stage_numba import compile_stage

        with self._compiling:
            if backend not in self._compiled:
                self._compiled[backend] = compile_stage(self, backend)
            return self._compiled[backend]


def _is_number_type(dtype: "np.dtype[Any]") -> bool:
    return dtype.kind in "iu" or dtype.name in ("float32", "float64", "complex64", "complex128")


def _stream_type(given: "DTypeLike") -> "np.dtype[Any]":
    import numpy as np

    remedy = 'give a type of integers, floats of 32 or 64 bits or complex numbers, as "float32"'
    if isinstance(given, str) and given in ("i8", "u8"):
        raise InvalidError(f"{given!r} has 8 bytes to numpy and 8 bits to Millrace; {remedy}")
    try:
        dtype = np.dtype(given)
    except TypeError:
        raise InvalidError(f"{given!r} is not one of numpy's types; {remedy}") from None
    if given is None or not _is_number_type(dtype) or not dtype.isnative:
        raise InvalidError(f"a stage in Python cannot take {given!r}; {remedy}")
    return dtype


def _output_size(
    ratio: float | Fraction | None, length: int | None, element_bytes: int
) -> tuple[Fraction, int]:
    if length is not None:
        most = _MOST_OUTPUT_BYTES // element_bytes
        if ratio is not None:
            raise InvalidError("give ratio= or length=, not both")
        if not 1 <= operator.index(length) <= most:
            raise InvalidError(f"length: {length} is outside 1 to {most}")
        return Fraction(0), operator.index(length)
    if ratio is None:
        return Fraction(1), 0
    if not 1 / _MOST_RATIO <= ratio <= _MOST_RATIO:
        raise InvalidError(f"ratio: {ratio} is outside 1/{_MOST_RATIO} to {_MOST_RATIO}")
    exact = Fraction(float(ratio)).limit_denominator(_MOST_RATIO)
    if not math.isclose(exact, ratio, rel_tol=1e-12):
        raise InvalidError(f"ratio: {ratio} is no fraction with a denominator up to {_MOST_RATIO}")
    return exact, 0


def _constant(name: str, value: "ArrayLike") -> "NDArray[Any]":
    import numpy as np

    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise InvalidError(f"the constant {name} has masked values; fill them first")
    if not _is_number_type(array.dtype) and array.dtype != bool:
        raise InvalidError(f"the constant {name} holds {array.dtype}, which a stage cannot read")
    array = np.array(array, array.dtype.newbyteorder("="), order="C")
    array.flags.writeable = False
    return array


def _constant_like(name: str, value: "ArrayLike", old: "NDArray[Any]") -> "NDArray[Any]":
    """A float may be rounded to the old type. Nothing else may change its value."""
    import numpy as np

    given = _constant(name, value)
    if given.ndim != old.ndim:
        raise InvalidError(f"the constant {name} has {old.ndim} dimensions, not {given.ndim}")
    if given.dtype.kind != "c" or old.dtype.kind == "c":
        with np.errstate(all="ignore"):
            new = given.astype(old.dtype)
        is_kept = np.isinf(new) == np.isinf(given) if old.dtype.kind in "fc" else new == given
        if np.all(is_kept):
            return _constant(name, new)
    raise InvalidError(f"the constant {name} holds {old.dtype}, which these values do not fit")
