"""Builds spec strings, and gives a stage's source a file to be compiled from."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ._errors import InvalidError

Text: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Value: TypeAlias = Text | int | float | bool


def spec(
    kind: str, argument: Text | None = None, /, **options: Value | Sequence[Value] | None
) -> str:
    """Gives `KIND[:ARGUMENT][,option[=value]]...`, with commas escaped.

    True gives a bare flag, None leaves the option out, and a list repeats it.
    """
    fields = [kind if argument is None else f"{kind}:{os.fsdecode(argument)}"]
    for name, value in options.items():
        fields += _fields(name, value)
    for field in fields[:-1]:
        if field.endswith("\\"):
            raise InvalidError(f"{field!r} ends in a backslash, so it must come last in its spec")
    return ",".join(field.replace(",", "\\,") for field in fields)


def _fields(name: str, value: object) -> Iterator[str]:
    if isinstance(value, bool):
        yield name if value else f"{name}=false"
    elif isinstance(value, str | bytes | os.PathLike):
        yield f"{name}={os.fsdecode(value)}"
    elif isinstance(value, Sequence):
        for each in value:
            yield from _fields(name, each)
    elif value is not None:
        yield f"{name}={value}"


def custom(
    code: str, /, *, cuda_cpp: bool = False, **options: Value | Sequence[Value] | None
) -> str:
    """Gives the spec of a stage whose source is `code`, with options as for spec().

    The code is C, or CUDA C++ with `cuda_cpp`. It is compiled when the spec is added.
    """
    if not isinstance(code, str):
        raise TypeError(f"custom() takes source code as a str, not {type(code).__name__}")
    text = code.encode(errors="surrogateescape")
    folder = _cache_folder() or _temporary_folder(os.getpid())
    # The library's cache is keyed on the path too, so equal code must get an equal name.
    name = hashlib.sha256(text).hexdigest()[:32] + (".cu" if cuda_cpp else ".c")
    path = os.path.join(folder, name)
    descriptor, draft = tempfile.mkstemp(dir=folder)
    with open(descriptor, "wb") as file:
        file.write(text)
    os.replace(draft, path)
    return spec("custom", path, **options)


def _cache_folder() -> str | None:
    """Beside the library's own cache. It holds code, so nobody else may be able to write to it."""
    places = {"MILLRACE_CACHE": "", "XDG_CACHE_HOME": "millrace", "HOME": ".cache/millrace"}
    for variable, below in places.items():
        base = os.environ.get(variable)
        folder = os.path.realpath(os.path.join(base or "", below, "python"))
        if not base or set(folder) & set('"\\\n'):  # C cannot include such a path
            continue
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            status = os.stat(folder)
            is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if status.st_uid == os.geteuid() and not is_shared and os.access(folder, os.W_OK):
                return folder
    return None


@functools.cache
def _temporary_folder(pid: int) -> str:
    folder = tempfile.mkdtemp(prefix="millrace-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)

    return folder
