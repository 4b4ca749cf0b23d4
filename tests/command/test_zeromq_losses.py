"""What the ZeroMQ sources and sinks hold, and what they say of what they could not deliver."""

import socket
import struct
import subprocess
import time
from pathlib import Path
from signal import SIGCONT, SIGINT

import pytest
import zmq

from harness import PATIENCE_S, free_endpoints, join, numbered
from network import freeze, wait_until
from tcp_kit import receive
from watching import METRICS, await_peers, await_status, feed_through

MIB = 1 << 20

# Until its peer comes, this sink takes nothing, and the pipeline soon takes nothing either.
GATED = "--out push:ipc://gate --ring 64KiB --max-message 2MiB --memory 8MiB"


@pytest.fixture(params=["ipc", "tcp"])
def endpoint(request):
    return "ipc://link" if request.param == "ipc" else free_endpoints(1)[0]


def send_until_held(sender, size, most, stalling=None):
    """Returns how many the sender's socket took. Each begins with its number.

    A pause may be only a slow machine's, so it goes on until the run `stalling` has said so.
    """
    assert sender.poll(PATIENCE_S * 1000, zmq.POLLOUT)
    for count in range(most):
        if stalling and not sender.poll(500, zmq.POLLOUT):
            stalling.expect("stalled")
        if not sender.poll(500, zmq.POLLOUT):
            return count
        sender.send((b"%d" % count).ljust(size))
    pytest.fail("the sender was never held back")


def test_pub_waits_for_a_subscriber_and_goes_at_the_pace_of_the_slowest(start, peer):
    lines = numbered(3000, 1000)
    Path("in").write_bytes(join(lines))
    millrace = start(f"--in lines:in --out pub:ipc://out,bind,hwm=10 {METRICS}")
    subscriber = peer(zmq.SUB, connect="ipc://out", rcvhwm=1)
    assert await_peers(millrace, "sinks", 1)["sent"] == 0
    subscriber.subscribe(b"")
    assert [subscriber.recv() for _ in lines] == lines
    assert millrace.wait()["sinks"][0]["sent"] == len(lines)


def test_pub_fails_if_nobody_ever_subscribes(start):
    millrace = start(f"--out pub:ipc://out,bind --stop-timeout 300ms {METRICS}")
    feed_through(millrace, numbered(10))
    (sink,) = millrace.finish(status=1)["sinks"]
    assert (sink["sent"], sink["lost"]) == (0, 10)


@pytest.mark.parametrize("option", ["lossy", "full=drop"])
def test_a_pub_that_may_drop_counts_what_had_no_subscriber(start, option):
    (sink,) = start(f"--out pub:ipc://out,bind,{option}").finish(join(numbered(10)))["sinks"]
    assert (sink["sent"], sink["dropped"], sink["lost"]) == (0, 10, 0)


def test_what_waits_for_a_peer_does_not_count_as_sent(start, peer):
    millrace = start(f"--out push:ipc://out,full=drop,hwm=4 {METRICS}")
    millrace.feed(join(numbered(10)))
    status = await_status(millrace, lambda now: now["sinks"][0]["shed"] == 6)
    assert status["sinks"][0]["sent"] == 0
    receiver = peer(zmq.PULL, bind="ipc://out")
    assert [receiver.recv() for _ in range(4)] == numbered(4)
    assert millrace.finish()["sinks"][0]["sent"] == 4


@pytest.mark.parametrize(("sink", "mode"), [("push", ""), ("push", ",bind"), ("pub", ",bind")])
def test_a_receiver_that_dies_with_messages_on_their_way_fails_the_run(
    start, peer, endpoint, sink, mode
):
    lines = numbered(100, 50_000)
    Path("in").write_bytes(join(lines))
    kind, options = (zmq.PULL, {}) if sink == "push" else (zmq.SUB, {"subscribe": b""})
    options |= {"connect" if mode else "bind": endpoint, "rcvhwm": 1, "rcvbuf": 65536}
    millrace = start(f"--in lines:in --out {sink}:{endpoint}{mode},hwm=20,sndbuf=64KiB {METRICS}")
    doomed = peer(kind, alone=True, **options)
    assert doomed.recv() == lines[0]
    await_status(millrace, lambda now: "not keeping up" in str(now["bottleneck"]))
    doomed.context.destroy(linger=0)
    millrace.expect("a peer has gone; messages on their way to it are lost")
    heir, heard = peer(kind, **options), []
    while lines[-1] not in heard[-1:]:
        heard.append(heir.recv())
    (counts,) = millrace.wait(status=1)["sinks"]
    assert heard == lines[-len(heard) :] and counts["lost"] < len(lines) - len(heard)


def test_a_receiver_that_dies_before_it_has_read_the_tail_fails_the_run(start, peer):
    """All of it fits in the kernel's buffer."""
    receiver = peer(zmq.PULL, bind="ipc://out", rcvhwm=1, alone=True)
    millrace = start("--out push:ipc://out")
    millrace.feed(join(numbered(100, 500)))
    millrace.process.stdin.close()
    millrace.expect("stalled: its reader is not keeping up")
    receiver.context.destroy(linger=0)
    millrace.wait(status=1)
    assert "a peer has gone" in millrace.notes


@pytest.mark.parametrize("io_threads", [1, 3])
def test_a_stalled_source_holds_bytes_near_memory_whatever_sizes_came_first(
    start, peer, endpoint, io_threads
):
    millrace = start(f"--in pull:{endpoint},bind,io_threads={io_threads} {GATED}")
    sender = peer(zmq.PUSH, connect=endpoint, sndhwm=2)
    for line in (small := numbered(2000)):
        sender.send(line)
    count = send_until_held(sender, MIB, most=200)
    gate = peer(zmq.PULL, bind="ipc://gate")
    assert [gate.recv() for _ in small] == small
    assert [int(gate.recv()) for _ in range(count)] == list(range(count))
    assert millrace.finish(signal=SIGINT)["accepted"] == len(small) + count


def test_a_stalled_server_holds_bytes_near_memory(start, peer):
    millrace = start(f"--serve router:ipc://server,bind,queue=256MiB {GATED}")
    client = peer(zmq.DEALER, connect="ipc://server", sndhwm=2)
    count = send_until_held(client, MIB, most=200)
    peer(zmq.PULL, bind="ipc://gate")
    assert [int(client.recv()) for _ in range(count)] == list(range(count))
    assert millrace.finish(signal=SIGINT)["sinks"][0]["sent"] == count


def test_heartbeats_are_answered_during_a_stall_that_fits_the_queue(start, peer):
    """It speaks ZMTP itself, since libzmq shows an answer only by a time-out that does not come."""

    def frame(body, *, is_command=True):
        return bytes([4 * is_command, len(body)]) + body

    def greeting(kind):
        ready = frame(b"\5READY\13Socket-Type\0\0\0\4" + kind)
        return b"\xff" + bytes(8) + b"\x7f\3\1" + b"NULL".ljust(52, b"\0") + ready

    (endpoint,) = free_endpoints(1)
    millrace = start(f"--in pull:{endpoint},bind {GATED}")
    lines, pong = numbered(10_000, 200), frame(b"\4PONG")
    with socket.create_connection(endpoint.removeprefix("tcp://").split(":"), PATIENCE_S) as sender:
        sender.sendall(greeting(b"PUSH"))
        assert receive(sender, len(greeting(b"PULL"))).endswith(b"PULL")
        sender.sendall(b"".join(frame(line, is_command=False) for line in lines))
        millrace.expect("stalled")
        sender.sendall(frame(b"\4PING\0\0"))
        assert receive(sender, len(pong)) == pong
        gate = peer(zmq.PULL, bind="ipc://gate")
        assert [gate.recv() for _ in lines] == lines
        millrace.finish(signal=SIGINT)


def test_a_sender_that_leaves_while_it_is_held_back_fails_the_run(start, peer, endpoint):
    """Its heartbeats lie among the messages that are read after it has gone."""
    millrace = start(f"--in pull:{endpoint},bind,queue=1MiB {GATED}")
    options = {"heartbeat_ivl": 1, "heartbeat_timeout": 60_000, "sndbuf": 65536, "alone": True}
    sender = peer(zmq.PUSH, connect=endpoint, **options)
    count = send_until_held(sender, 1000, most=500_000, stalling=millrace)
    sender.context.destroy(linger=0)
    peer(zmq.PULL, bind="ipc://gate", rcvhwm=0)
    millrace.expect("a peer left while it was held back")
    assert millrace.finish(signal=SIGINT, status=1)["accepted"] < count


def test_a_sender_that_has_outlasted_a_hold_may_leave(start, peer):
    (endpoint,) = free_endpoints(1)
    millrace = start(f"--in pull:{endpoint},bind,queue=1MiB {GATED} {METRICS}")
    sender = peer(zmq.PUSH, connect=endpoint, sndhwm=2, alone=True)
    count = send_until_held(sender, MIB, most=200)
    gate = peer(zmq.PULL, bind="ipc://gate")
    assert [int(gate.recv()) for _ in range(count)] == list(range(count))
    time.sleep(0.25)  # sooner, its leaving could be news from during the hold
    sender.send(b"last")
    assert gate.recv() == b"last"
    sender.context.destroy(linger=0)
    await_peers(millrace, "sources", 0)
    millrace.finish(signal=SIGINT)


def test_a_drain_takes_what_libzmq_has_yet_to_read(start, peer, endpoint):
    millrace = start(f"--in pull:{endpoint},bind")
    sender = peer(zmq.PUSH, connect=endpoint, alone=True)
    sender.send(b"first")
    wait_until(lambda: millrace.output)
    freeze(millrace)
    sender.send(b"last")
    sender.context.destroy(linger=-1)
    millrace.process.send_signal(SIGCONT)
    millrace.finish(signal=SIGINT)
    assert millrace.output == b"first\nlast\n"


def test_a_sender_that_has_sent_everything_may_leave_during_a_stall(start, peer, endpoint):
    millrace = start(f"--in pull:{endpoint},bind {GATED}")
    sender, lines = peer(zmq.PUSH, connect=endpoint, alone=True), numbered(10_000, 200)
    for line in lines:
        sender.send(line)
    sender.context.destroy(linger=-1)
    gate = peer(zmq.PULL, bind="ipc://gate")
    assert [gate.recv() for _ in lines] == lines
    millrace.finish(signal=SIGINT)


@pytest.mark.parametrize("mode", ["", ",bind"])
def test_a_frame_far_past_the_limit_is_not_held_and_fails_the_run(start, peer, endpoint, mode):
    millrace = start(
        f"--in pull:{endpoint}{mode} --out push:ipc://out --max-message 1KiB {METRICS}"
    )
    sender = peer(zmq.PUSH, **{"connect" if mode else "bind": endpoint})
    receiver = peer(zmq.PULL, bind="ipc://out")
    await_peers(millrace, "sources", 1)
    sender.send(bytes(256 * MIB), copy=False)
    millrace.expect("cut off a peer that sent a frame far past --max-message")
    while not receiver.poll(50):  # until the sender has seen that too
        sender.send(b"next")
    status = Path(f"/proc/{millrace.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < 256 * 1024
    millrace.finish(signal=SIGINT, status=1)


def test_a_request_far_past_the_limit_does_not_fail_the_server(start, peer):
    millrace = start(f"--serve router:ipc://server,bind --max-message 1KiB {METRICS}")
    greedy = peer(zmq.DEALER, connect="ipc://server")
    await_peers(millrace, "sources", 1)
    greedy.send(bytes(32 * MIB), copy=False)
    millrace.expect("cut off a client")
    client = peer(zmq.REQ, connect="ipc://server")
    client.send(b"hello")
    assert client.recv() == b"hello"
    millrace.finish(signal=SIGINT)


def test_a_source_that_is_stopped_with_a_peer_held_back_fails_the_run(start, peer):
    millrace = start(f"--in pull:ipc://in,bind {GATED} --stop-timeout 1s")
    send_until_held(peer(zmq.PUSH, connect="ipc://in", sndhwm=2), MIB, most=200, stalling=millrace)
    assert millrace.finish(signal=SIGINT, status=1)["refused"] > 0
    assert "closed before it was quiet" in millrace.notes


def test_with_latest_a_source_keeps_no_backlog(start, peer):
    size, count = 200_000, 200
    millrace = start(
        f"--in pull:ipc://in,bind,full=latest --out raw:- {METRICS}", stdout=subprocess.PIPE
    )
    sender = peer(zmq.PUSH, connect="ipc://in")
    for number in range(count):
        sender.send(struct.pack("q", number).ljust(size))
    await_status(millrace, lambda now: now["accepted"] + now["sources"][0]["shed"] >= count - 1)
    stale = 0
    while struct.unpack_from("q", millrace.process.stdout.read(size))[0] != count - 1:
        stale += 1
    assert stale < count // 2
    millrace.finish(signal=SIGINT)
