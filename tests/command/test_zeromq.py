"""The ZeroMQ sources and sinks, against pyzmq."""

import random
import socket
import time
from pathlib import Path
from signal import SIGINT

import pytest
import zmq

from harness import free_endpoints, join, numbered

THROUGH = "--in pull:ipc://in,bind --out push:ipc://out,bind"


def test_parts_survive_exactly_from_the_first_message_after_ready(start, peer):
    rng = random.Random(1)
    sizes = [0, 0, 1, 7, 33, 64, 1000, 17_000, 70_000]
    messages = [[b""], [b"", b"", b""], [b"x"] * 300, [b"{}", rng.randbytes(41_000_000), b""]]
    for _ in range(500):
        messages.append([rng.randbytes(rng.choice(sizes)) for _ in range(rng.randint(1, 8))])
    millrace = start(THROUGH)
    sender = peer(zmq.PUSH, connect="ipc://in")
    for message in messages:
        sender.send_multipart(message)
    receiver = peer(zmq.PULL, connect="ipc://out")
    for number, message in enumerate(messages):
        is_same = receiver.recv_multipart() == message
        assert is_same, f"message {number}"
    assert millrace.finish(signal=SIGINT)["accepted"] == len(messages)


def test_a_message_over_the_limit_is_named_and_the_stream_goes_on(start, peer):
    millrace = start(f"{THROUGH} --max-message 1KiB")
    sender, receiver = peer(zmq.PUSH, connect="ipc://in"), peer(zmq.PULL, connect="ipc://out")
    for message in ([b"a" * 1024], [b"b" * 1000, b"b" * 25], [b""] * 70_000, [b"c"]):
        sender.send_multipart(message)
    assert [receiver.recv(), receiver.recv()] == [b"a" * 1024, b"c"]
    assert millrace.finish(signal=SIGINT, status=1)["refused"] == 2
    assert "refused message 2" in millrace.notes and "refused message 3" in millrace.notes


def test_missing_peers_are_noted_and_may_come_late(start, peer):
    millrace = start("--in lines:- --in pull:ipc://in --out push:ipc://out")
    millrace.feed(b"early\n")
    millrace.expect("pull:ipc://in: no peer is listening")
    millrace.expect("push:ipc://out: stalled: no peer is listening")
    receiver = peer(zmq.PULL, bind="ipc://out")
    assert receiver.recv() == b"early"
    peer(zmq.PUSH, bind="ipc://in").send(b"late")
    assert receiver.recv() == b"late"
    millrace.finish(signal=SIGINT)


def test_sub_takes_its_topics_and_merges_with_a_source_that_ends(start, peer):
    publisher = peer(zmq.XPUB, bind="ipc://feed")
    Path("file").write_bytes(b"from a file\n")
    millrace = start("--in lines:file --in sub:ipc://feed,topic=logs,topic=b --out push:ipc://out")
    receiver = peer(zmq.PULL, bind="ipc://out")
    assert receiver.recv() == b"from a file"
    assert {publisher.recv(), publisher.recv()} == {b"\1logs", b"\1b"}
    for topic in (b"logs", b"log", b"a", b"logs.x", b"b"):
        publisher.send_multipart([topic, b"body"])
    for topic in (b"logs", b"logs.x", b"b"):
        assert receiver.recv_multipart() == [topic, b"body"]
    assert millrace.finish(signal=SIGINT)["accepted"] == 4


def test_pub_waits_for_its_subscribers(start, peer):
    lines = numbered(5000)
    millrace = start("--out pub:ipc://out,bind,subscribers=2,full=block,hwm=10")
    first = peer(zmq.SUB, connect="ipc://out", rcvhwm=0, subscribe=b"")
    first.subscribe(b"a second topic is not a second subscriber")
    millrace.feed(join(lines))
    second = peer(zmq.SUB, connect="ipc://out", rcvhwm=0)
    millrace.expect("too few subscribers")
    second.subscribe(b"")
    assert millrace.finish()["sinks"][0]["sent"] == len(lines)
    for subscriber in (first, second):
        assert [subscriber.recv() for _ in lines] == lines


def test_a_plain_pub_says_that_it_can_lose_messages(start):
    millrace = start("--out pub:ipc://out,bind")
    assert millrace.finish(b"unheard\n")["passed"] == 1
    assert "uncounted" in millrace.notes


@pytest.mark.parametrize("sink", ["push:ipc://out", "push:ipc://out,bind"])
def test_a_dead_peer_delays_the_exit_only_to_the_deadline(start, sink):
    millrace = start(f"--out {sink} --stop-timeout 1s")
    summary = millrace.finish(join(numbered(10)), status=1)
    assert summary["sinks"] == [{"spec": sink, "sent": 0, "dropped": 10, "lost": 10}]
    assert "no peer" in summary["error"]


def test_a_slow_receiver_gets_the_tail(start, peer):
    lines = [*numbered(300, 50_000), b"tail"]
    Path("in").write_bytes(join(lines))
    (outlet,) = free_endpoints(1)
    receiver = peer(zmq.PULL, bind=outlet, rcvhwm=1, rcvbuf=65536)
    millrace = start(f"--in lines:in --out push:{outlet}")
    for line in lines:
        time.sleep(0.002)  # the slowness under test
        assert receiver.recv() == line
    assert millrace.wait()["sinks"][0]["sent"] == len(lines)


def test_a_health_check_is_not_taken_for_the_peer_leaving(start, peer):
    (outlet,) = free_endpoints(1)
    millrace = start(f"--out push:{outlet},bind,hwm=1")
    receiver = peer(zmq.PULL, connect=outlet, rcvhwm=1, rcvbuf=65536)
    millrace.feed(b"hello\n")
    assert receiver.recv() == b"hello"
    socket.create_connection(("127.0.0.1", int(outlet.rpartition(":")[2]))).close()
    millrace.feed(join(numbered(10, 4_000_000)))
    millrace.expect("stalled: ")
    assert "stalled: its reader is not keeping up" in millrace.notes


def test_large_messages_bring_a_warning_about_hwm(start, peer):
    millrace = start("--in pull:ipc://in,bind --in pull:ipc://low,bind,hwm=4 --out push:ipc://out")
    receiver = peer(zmq.PULL, bind="ipc://out")
    for endpoint in ("ipc://in", "ipc://low") * 2:
        peer(zmq.PUSH, connect=endpoint).send(bytes(10 << 20))
        assert len(receiver.recv()) == 10 << 20
    millrace.finish(signal=SIGINT)
    (warning,) = [line for line in millrace.notes.splitlines() if "lower hwm=" in line]
    assert "pull:ipc://in,bind:" in warning and "9.8 GiB" in warning
