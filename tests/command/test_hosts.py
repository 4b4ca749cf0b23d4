"""One PUSH, three workers in network namespaces of the test's own, and one PULL."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from signal import SIGCONT, SIGSTOP, SIGTERM

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from harness import PATIENCE_S

HOSTS = (1, 2, 3)
WORK_PORT, RESULT_PORT = 5555, 5556
BURST = 30

# Makes a hub, and a veth pair from there to each host. Hands back two listeners in the hub, the
# user namespace and the hosts' namespaces, which all last as long as those descriptors.
BUILDER = f"""
import ctypes, os, socket, subprocess
def ip(*lines):
    subprocess.run(["ip", "-batch", "-"], input="\\n".join(lines), text=True, check=True)
def namespace(kind):
    return os.open(f"/proc/self/ns/{{kind}}", os.O_RDONLY)
libc, new_net, hub = ctypes.CDLL(None), 0x40000000, namespace("net")
listeners = [socket.create_server(("", port)) for port in ({WORK_PORT}, {RESULT_PORT})]
descriptors = [each.fileno() for each in listeners] + [namespace("user")]
for n in {HOSTS}:
    assert libc.unshare(new_net) == 0
    descriptors.append(namespace("net"))
    ip(f"link add name wire type veth peer name to{{n}} netns /proc/{{os.getpid()}}/fd/{{hub}}",
       f"address add 10.0.{{n}}.2/24 dev wire", "link set dev wire up")
    assert libc.setns(hub, new_net) == 0
    ip(f"address add 10.0.{{n}}.1/24 dev to{{n}}", f"link set dev to{{n}} up")
socket.send_fds(socket.socket(fileno=0), [b"."], descriptors)
"""


class Farm:
    """Starts and stops the workers."""

    def __init__(self, start, user, networks):
        self._start, self._user, self._networks = start, user, networks
        self.workers = {}

    def _enter(self, host):
        for namespace in (self._user, self._networks[host]):
            assert ctypes.CDLL(None).setns(namespace, 0) == 0

    def join(self, host, options=""):
        os.mkdir(str(host))
        hub = f"tcp://10.0.{host}.1"
        arguments = f"--in pull:{hub}:{WORK_PORT} --out push:{hub}:{RESULT_PORT} {options}"
        self.workers[host] = self._start(
            arguments, cwd=str(host), preexec_fn=lambda: self._enter(host)
        )

    def freeze(self, host):
        process = self.workers[host].process
        process.send_signal(SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)

    def unplug(self, host):
        command = ["ip", "link", "set", "dev", "wire", "down"]
        subprocess.run(command, preexec_fn=lambda: self._enter(host), check=True)

    def summary(self, host, status=0):
        with contextlib.chdir(str(host)):
            return self.workers[host].wait(status)

    def stop(self, host):
        self.workers[host].process.send_signal(SIGTERM)
        return self.summary(host)


class Stream:
    """The sender and the collector. Each message carries its number."""

    def __init__(self, peer, work_listener, result_listener):
        self._peer, self._deadline = peer, time.monotonic() + PATIENCE_S
        self._sender = peer(zmq.PUSH, use_fd=work_listener, bind=f"tcp://*:{WORK_PORT}")
        self._collector = peer(  # with no mark, since nobody collects while a worker stops
            zmq.PULL, use_fd=result_listener, bind=f"tcp://*:{RESULT_PORT}", rcvhwm=0
        )
        self._sender.monitor("inproc://departures", zmq.EVENT_DISCONNECTED)
        self._departures = peer(zmq.PAIR, connect="inproc://departures")
        self.count, self.missing = 0, set()
        self.results = {host: [] for host in HOSTS}

    @staticmethod
    def message(number):
        return [b"%d" % number, bytes([number % 256]) * (number % 400)]

    def send(self, count=BURST):
        numbers = range(self.count, self.count + count)
        self.count += count
        self.missing.update(numbers)
        for number in numbers:
            self._sender.send_multipart(self.message(number))
        return numbers

    def collect(self, quiet_ms=10):
        assert time.monotonic() < self._deadline, f"{len(self.missing)} are missing"
        while self._collector.poll(quiet_ms):
            frames = self._collector.recv_multipart(copy=False)
            number = int(frames[0].bytes)
            assert [each.bytes for each in frames] == self.message(number)
            self.results[int(frames[0].get("Peer-Address").split(".")[2])].append(number)
            self.missing.discard(number)

    def flow_through(self, *hosts):
        """Goes on until each has answered a new message, and so all that it was sent before."""
        first = self.count
        while any(max(self.results[host], default=-1) < first for host in hosts):
            self.send()
            self.collect()

    def pause(self, lost=frozenset()):
        while self.missing - lost:
            self.collect()

    def resend(self):
        while self.missing:
            for number in sorted(self.missing):
                self._sender.send_multipart(self.message(number))
            self.collect(quiet_ms=50)

    def await_departure(self):
        """libzmq reports it just before it acts, so wait for a later errand of the same thread."""
        recv_monitor_message(self._departures)
        errand = self._peer(zmq.PULL, bind="ipc://errand")
        self._peer(zmq.PUSH, connect="ipc://errand").send(b"")
        errand.recv()
        self._sender.get(zmq.EVENTS)

    def arrivals(self):
        return Counter(number for numbers in self.results.values() for number in numbers)


@pytest.fixture
def descriptors():
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("unshare or ip is not installed")
    ours, theirs = socket.socketpair()
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-ISc", BUILDER]
    with ours, theirs:
        done = subprocess.run(command, stdin=theirs, stderr=subprocess.PIPE, timeout=PATIENCE_S)
        if done.returncode != 0:
            pytest.skip(f"no network namespaces can be made: {done.stderr.decode()}")
        descriptors = socket.recv_fds(ours, 1, 3 + len(HOSTS))[1]
    yield descriptors
    for each in descriptors[2:]:  # libzmq closes the listeners
        os.close(each)


@pytest.fixture
def farm(start, descriptors):
    return Farm(start, descriptors[2], dict(zip(HOSTS, descriptors[3:], strict=True)))


@pytest.fixture
def stream(peer, descriptors):
    return Stream(peer, *descriptors[:2])


def gather(farm, stream, options_of_first=""):
    """The third worker joins a stream that is under way."""
    farm.join(1, options_of_first)
    farm.join(2)
    stream.flow_through(1, 2)
    stream.send()
    farm.join(3)
    stream.flow_through(1, 2, 3)


def check_delivery(stream, host, summary):
    """All that it accepted reaches the collector."""
    while len(stream.results[host]) < summary["accepted"]:
        stream.collect()
    assert summary["accepted"] == summary["sinks"][0]["sent"] == len(stream.results[host])


def check_survivors(farm, stream):
    for host in (2, 3):
        check_delivery(stream, host, farm.stop(host))


def test_a_join_loses_nothing_and_nor_does_a_leave_if_the_sender_pauses(farm, stream):
    gather(farm, stream)
    stream.pause()
    check_delivery(stream, 1, farm.stop(1))
    stream.await_departure()
    stream.flow_through(2, 3)
    stream.pause()
    check_survivors(farm, stream)
    assert stream.arrivals() == Counter(range(stream.count))
    assert all(numbers == sorted(numbers) for numbers in stream.results.values())


def test_a_leave_in_full_flow_loses_nothing_if_the_sender_resends(farm, stream):
    gather(farm, stream, "--stop-timeout 1s")
    leaver = farm.workers[1].process
    farm.freeze(1)  # so that the signal finds a backlog
    stream.send(10 * BURST)
    leaver.send_signal(SIGTERM)
    leaver.send_signal(SIGCONT)
    while leaver.poll() is None:
        stream.send(len(HOSTS))
        stream.collect(quiet_ms=2)
    stream.flow_through(2, 3)
    stream.resend()
    check_survivors(farm, stream)
    assert set(stream.arrivals()) == set(range(stream.count))
    summary = farm.summary(1, leaver.returncode)
    was_cut_off = "closed before it was quiet" in farm.workers[1].notes  # even between messages
    assert leaver.returncode == bool(was_cut_off or summary["refused"] or summary["error"])
    if not summary["error"]:  # a busy machine may miss the short deadline
        check_delivery(stream, 1, summary)


def test_a_killed_worker_loses_its_own_share_alone_and_a_resend_mends_that(farm, stream):
    gather(farm, stream)
    stream.pause()
    farm.freeze(1)
    at_risk = set(stream.send(len(HOSTS) * BURST))
    farm.workers[1].process.kill()
    stream.await_departure()
    stream.flow_through(2, 3)
    stream.pause(lost=at_risk)
    assert len(stream.missing) == BURST
    stream.resend()
    check_survivors(farm, stream)
    assert set(stream.arrivals()) == set(range(stream.count))


def test_a_worker_cannot_count_what_never_reached_it_and_a_resend_mends_that(farm, stream):
    gather(farm, stream)
    stream.pause()
    farm.unplug(1)
    at_risk = set(stream.send(len(HOSTS) * BURST))
    summary = farm.stop(1)
    assert (summary["accepted"], summary["refused"]) == (len(stream.results[1]), 0)
    stream.flow_through(2, 3)
    assert len(stream.missing & at_risk) == BURST
    stream.resend()
    check_survivors(farm, stream)
    assert set(stream.arrivals()) == set(range(stream.count))
