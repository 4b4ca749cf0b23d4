"""The example of a filter on AF_XDP, between two veth pairs in a namespace of the test's own."""

import ipaddress
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from harness import EXAMPLES, MILLRACE, PATIENCE_S

FILTER = Path(MILLRACE).with_name("example_xdp_filter")
STAGE = f"custom:{EXAMPLES}/../xdp/blocklist.c,list=blocked"

# Makes the wires, hands back a socket on the far end of each, and becomes the filter. The kernel
# lets no user namespace load an XDP program, so this takes root.
HOST = """
import contextlib, os, pathlib, socket, subprocess, sys
with contextlib.suppress(FileNotFoundError):
    pathlib.Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
subprocess.run("mount -t bpf none /sys/fs/bpf".split(), check=True)
socket.socket(44, socket.SOCK_RAW).close()  # AF_XDP
ends = []
for near, far in ("in", "sender"), ("out", "receiver"):
    for words in f"add name {near} type veth peer name {far}", f"set {near} up", f"set {far} up":
        subprocess.run(["ip", "link", *words.split()], check=True)
    ends.append(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
    ends[-1].bind((far, 3 * (far == "receiver")))
while subprocess.check_output(["ip", "link"]).count(b"state UP") < 4:
    pass
socket.send_fds(socket.socket(fileno=0), [b"."], [end.fileno() for end in ends])
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def wires(backend):
    if not (FILTER.exists() and shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("libxdp, unshare or ip is not installed")
    Path("blocked").write_text("10.1.0.0/17  # a network\r\n\r\n10.1.2.3\r\n2001:db8::/33\r\n")
    ours, theirs = socket.socketpair()
    command = ["unshare", "--net", "--mount", sys.executable, "-ISc", HOST, FILTER]
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "in", "out", STAGE], text=True, **pipes) as process, ours:
        try:
            theirs.close()
            ends = [socket.socket(fileno=fd) for fd in socket.recv_fds(ours, 1, 2)[1]]
            if not ends:
                pytest.skip(f"AF_XDP cannot be used: {process.stderr.read()}")
            with ends[0], ends[1]:
                ends[1].settimeout(PATIENCE_S)
                expect(process, f"ready on {backend}", otherwise="ready on")
                yield process, *ends
        finally:
            process.kill()


def expect(process, words, otherwise=None):
    said = ""
    while words not in said:
        said += (line := process.stderr.readline())
        assert line, said
        if otherwise and otherwise in line and words not in line:
            pytest.skip("the example takes the GPU if there is one")


def frame(sender, size):
    link = b"\x02\0\0\0\0\x01\x02\0\0\0\0\x02"
    if sender.version == 4:
        header = struct.pack(">HBBHIBBH", 0x0800, 0x45, 0, 20 + size, 0, 64, 253, 0)
    else:
        header = struct.pack(">HIHBB", 0x86DD, 6 << 28, size, 253, 64)
    return link + header + sender.packed * 2 + os.urandom(size)


def check_traffic(sender, receiver, blocked, rounds):
    """Returns how many it has sent that are blocked."""
    rng, count = random.Random(rounds), 0
    networks = [ipaddress.ip_network(each) for each in blocked]
    near = [ipaddress.ip_network(each) for each in ("10.0.0.0/15", "2001:db8::/32")]
    for _ in range(rounds):
        senders = [net[rng.randrange(net.num_addresses)] for net in rng.choices(near, k=31)]
        senders.append(ipaddress.ip_address("192.0.2.1"))
        frames = [frame(address, rng.randrange(30, 1400)) for address in senders]
        for each in frames:
            sender.send(each)
        for address, each in zip(senders, frames, strict=True):
            if any(address in network for network in networks):
                count += 1
            else:
                assert receiver.recv(2048) == each
    return count


def test_the_filter_follows_its_list_and_reuses_its_frames(wires):
    process, sender, receiver = wires
    blocked = check_traffic(sender, receiver, ["10.1.0.0/17", "2001:db8::/33"], 150)
    Path("blocked").write_text("10.0.0.0/16\n10.0.0.300\n")
    process.send_signal(signal.SIGHUP)
    expect(process, "line 2 of the list is not an address")
    blocked += check_traffic(sender, receiver, ["10.1.0.0/17", "2001:db8::/33"], 4)
    Path("blocked").write_text("10.0.0.0/16\n")
    process.send_signal(signal.SIGHUP)
    expect(process, "filter: updated")
    blocked += check_traffic(sender, receiver, ["10.0.0.0/16"], 6)
    process.terminate()
    assert process.stdout.read() == f"passed {160 * 32 - blocked}, blocked {blocked}, lost 0\n"
    assert process.wait() == 0
