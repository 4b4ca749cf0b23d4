"""Streams messages through GPU kernels that are already running.

with millrace.Pipeline() as pipeline:
    pipeline.add_stage("match:patterns.txt")
    for result in pipeline.map([b"disk ERROR", b"all is well"]):
        print(result.data)
"""

from . import _native
from ._batch import Batch
from ._counters import Counters, Loss, SinkCounters, SourceCounters, StageCounters
from ._device_reader import DeviceReader
from ._errors import (
    ClosedError,
    DeadlineError,
    DeviceError,
    Error,
    FailedError,
    InvalidError,
    LostError,
    OutOfMemoryError,
    StateError,
    TimedOutError,
    TooBigError,
    TransportError,
)
from ._pipeline import Pipeline
from ._reader import Message, Reader, Status
from ._specs import custom, spec
from ._stage import Stage, stage
from ._writer import Writer

__version__: str = _native.version()

__all__ = [
    "Batch",
    "ClosedError",
    "Counters",
    "DeadlineError",
    "DeviceError",
    "DeviceReader",
    "Error",
    "FailedError",
    "InvalidError",
    "Loss",
    "LostError",
    "Message",
    "OutOfMemoryError",
    "Pipeline",
    "Reader",
    "SinkCounters",
    "SourceCounters",
    "Stage",
    "StageCounters",
    "StateError",
    "Status",
    "TimedOutError",
    "TooBigError",
    "TransportError",
    "Writer",
    "custom",
    "spec",
    "stage",
]

# Tracebacks and pickles then use the public names, which are the ones that are kept.
for _name in __all__:
    globals()[_name].__module__ = __name__
