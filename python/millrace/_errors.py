"""An exception for each of the library's MR_E* codes. Each carries the library's message."""


class Error(Exception):
    """The base of all of Millrace's exceptions."""


class InvalidError(Error, ValueError):
    """A wrong argument, spec or file."""


class OutOfMemoryError(Error, MemoryError):
    """Out of host or GPU memory."""


class TimedOutError(Error, TimeoutError):
    """The time-out passed."""


class ClosedError(Error):
    """The writer takes no more, the stream has ended, or the pipeline is closed."""


class TooBigError(Error, ValueError):
    """The message is past a limit; it was refused and counted."""


class StateError(Error, RuntimeError):
    """The call is out of order, or is made in a forked child."""


class TransportError(Error, OSError):
    """A file, a socket or a system call failed."""


class DeviceError(Error, RuntimeError):
    """The GPU is missing or has failed."""


class DeadlineError(Error):
    """A stop or a pause did not finish by its deadline."""


class LostError(Error):
    """The run lost something, or cut it short. Counters.losses has the list."""


class FailedError(LostError):
    """A message failed in a stage, and the program reads neither verdicts nor dead letters."""


_TYPES: dict[int, type[Error]] = {
    -1: InvalidError,
    -2: OutOfMemoryError,
    -3: TimedOutError,
    -4: ClosedError,
    -5: TooBigError,
    -6: StateError,
    -7: TransportError,
    -8: DeviceError,
    -9: DeadlineError,
    -10: LostError,
}


def type_for(code: int) -> type[Error]:
    """Called by the C module."""
    return _TYPES.get(code, Error)
