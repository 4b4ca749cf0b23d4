"""What the tests of tcp:HOST:PORT share."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from harness import join, numbered
from network import family_of

LOOPBACK = "127.0.0.1"
BOUND = f"tcp:{LOOPBACK}:0,bind"
KEEP_ALIVE_TIMER, WINDOW_PROBE_TIMER = 2, 4


def u32be(messages):
    return b"".join(struct.pack(">I", len(message)) + message for message in messages)


def octet_counted(messages):
    return b"".join(b"%d %s" % (len(message), message) for message in messages)


FRAMINGS = {"lines": join, "u32be": u32be, "syslog": octet_counted}
each_framing = pytest.mark.parametrize("frame", FRAMINGS)


@pytest.fixture
def client(own):
    """With `is_narrow`, the kernel takes little on its behalf."""

    def client(port, host=LOOPBACK, *, is_narrow=False):
        each = own(socket.socket(family_of(host)))
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if is_narrow:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        each.connect((host, port))
        return each

    return client


@pytest.fixture
def server(own):
    """It has its port, but refuses connections until listen()."""
    server = own(socket.socket())
    server.bind((LOOPBACK, 0))
    return server


def receive(connection, size):
    data = bytearray()
    while len(data) < size and (more := connection.recv(min(size - len(data), 1 << 20))):
        data += more
    return bytes(data)


def receive_all(connection):
    return receive(connection, 1 << 40)


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def timer(near, far):
    """The kind of timer that runs at one end of a connection, and the seconds left on it."""
    for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
        if (row[1][-5:], row[2][-5:]) == (f":{near:04X}", f":{far:04X}"):
            kind, ticks = (int(word, 16) for word in row[5].split(":"))
            return kind, ticks / os.sysconf("SC_CLK_TCK")
    return 0, 0


def far_timer(connection):
    return timer(connection.getpeername()[1], connection.getsockname()[1])


def is_window_closed(connection):
    return far_timer(connection)[0] == WINDOW_PROBE_TIMER


def fill(connection, text):
    """Sends `text` again and again, until the receiver has stopped taking it."""
    connection.setblocking(False)
    near, far, sent = connection.getsockname()[1], connection.getpeername()[1], 0
    while timer(near, far)[0] != WINDOW_PROBE_TIMER:
        with suppress(BlockingIOError):
            sent += connection.send(text[sent % len(text) :])
    return sent


def large_text():
    """More than the kernel's buffers hold."""
    Path("text").write_bytes(text := join(numbered(1600, 9999)))
    return text
