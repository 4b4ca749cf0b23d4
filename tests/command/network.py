"""What the tests of sockets, and of io_uring and its fallbacks, share."""

import ctypes
import errno
import os
import re
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGSTOP

import pytest

from harness import PATIENCE_S

IO_URING_SETUP, IO_URING_ENTER, IO_URING_REGISTER = 425, 426, 427
libc = ctypes.CDLL(None, use_errno=True)


def forbid(call):
    """A preexec_fn that has the kernel refuse one system call, as a seccomp profile does."""
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    allow, refuse = 0x7FFF0000, 0x00050000 | errno.EPERM
    set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, call), (answer, 0, 0, refuse)]
    steps.append((answer, 0, 0, allow))

    def guard():
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        assert libc.prctl(set_no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
        assert libc.prctl(set_seccomp, ctypes.c_long(filter_mode), program) == 0

    return guard


either_way = pytest.mark.parametrize(
    "guard", [None, forbid(IO_URING_SETUP)], ids=["uring", "plain"]
)


def require_io_uring():
    """Skips unless the kernel has all that the sockets use."""
    single_issuer_and_defer_taskrun = 1 << 12 | 1 << 13
    parameters = ctypes.create_string_buffer(
        struct.pack("8xI", single_issuer_and_defer_taskrun), 120
    )
    fd = libc.syscall(IO_URING_SETUP, 1, parameters)
    if fd < 0:
        pytest.skip(f"no io_uring of Linux 6.1: {os.strerror(ctypes.get_errno())}")
    os.close(fd)


def require_ipv6():
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError as error:
        pytest.skip(f"no IPv6: {error}")


def family_of(host):
    if ":" in host:
        require_ipv6()
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def spell(address):
    """A socket's address as a spec has it."""
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def ports(millrace):
    """Those that the kernel chose for port 0: the sinks' and then the sources'."""
    return [int(port) for port in re.findall(r"listening on port (\d+)", millrace.notes)]


def ring_count(millrace):
    count = 0
    for descriptor in Path(f"/proc/{millrace.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += "[io_uring]" in os.readlink(descriptor)
    return count


def freeze(millrace):
    millrace.process.send_signal(SIGSTOP)
    os.waitid(os.P_PID, millrace.process.pid, os.WSTOPPED)


def wait_until(condition):
    """For what gives no event."""
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def own():
    """Takes a socket, whose calls then fail rather than hang, and closes it after the test."""
    sockets = []

    def own(each):
        sockets.append(each)
        each.settimeout(PATIENCE_S)
        return each

    yield own
    for each in sockets:
        each.close()
