"""A drain that begins while a message is still in the kernel's buffer."""

import shutil
import socket
import subprocess
from pathlib import Path
from signal import SIGTERM

import pytest

from harness import MILLRACE, PATIENCE_S
from network import wait_until

LATE_READER = """#define _GNU_SOURCE
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t recv(int fd, void *to, size_t size, int flags)
{
    char name[16];
    prctl(PR_GET_NAME, name);
    if (strncmp(name, "ZMQbg/IO", 8) == 0)
        usleep(60000);
    return syscall(SYS_recvfrom, fd, to, size, flags, NULL, NULL);
}
"""


def shake_hands(client, kind):
    """In ZMTP 3.1, with no security."""
    ready = b"\5READY\13Socket-Type" + len(kind).to_bytes(4, "big") + kind
    greeting = b"\xff" + bytes(8) + b"\x7f\3\1" + b"NULL".ljust(52, b"\0")
    client.sendall(greeting + bytes([4, len(ready)]) + ready)
    assert b"READY" in client.recv(len(greeting) + len(b"\4\0\5READY"), socket.MSG_WAITALL)


@pytest.mark.parametrize(
    ("end", "kind"), [("--in pull", b"PUSH"), ("--serve router", b"DEALER")], ids=["pull", "router"]
)
def test_a_drain_waits_for_the_thread_of_libzmq(start, end, kind):
    if not shutil.which("cc") or b"san_init" in Path(MILLRACE).read_bytes():
        pytest.skip("this needs a compiler, and a build with no sanitizer")
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "late.so"]
    subprocess.run(build, input=LATE_READER, text=True, check=True, timeout=PATIENCE_S)
    millrace = start(f"{end}:ipc://in,bind --out lines:-", env={"LD_PRELOAD": "./late.so"})
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("in")
        shake_hands(client, kind)
        client.sendall(b"\0\5first")
        wait_until(lambda: millrace.output == b"first\n")
        client.sendall(b"\0\4last")
        millrace.process.send_signal(SIGTERM)
        while client.recv(4096):  # a router waits for its replies to be read
            continue
    assert millrace.wait()["passed"] == 2
    assert millrace.output == b"first\nlast\n"
