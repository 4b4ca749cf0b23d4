"""Stalled sinks, and stops."""

import subprocess
import time
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import zmq

from harness import join, numbered
from watching import METRICS, await_status

MIB = 1 << 20


def test_a_stalled_sink_holds_a_bounded_number_of_bytes(start, peer):
    """By count alone, libzmq would queue all forty messages."""
    millrace = start(
        "--in pull:ipc://in,bind,hwm=1 --out push:ipc://out,queue=16MiB"
        " --max-message 10MiB --memory 48MiB"
    )
    sender = peer(zmq.PUSH, connect="ipc://in", sndhwm=1)
    body, taken = bytes(10 * MIB), 0
    while taken < 40 and ("stalled" not in millrace.notes or sender.poll(200, zmq.POLLOUT)):
        if sender.poll(50, zmq.POLLOUT):
            sender.send_multipart([b"%d" % taken, body[8:]])
            taken += 1
    assert taken <= 14  # the pool's 4, the queue's 1, and a few in the two sockets at the inlet
    receiver = peer(zmq.PULL, bind="ipc://out")
    assert [int(receiver.recv_multipart()[0]) for _ in range(taken)] == list(range(taken))
    assert millrace.finish(signal=SIGINT)["passed"] == taken


@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_full_sink_drops_whole_messages_and_holds_up_no_other(start, peer, policy):
    messages = [[number, b"", number * 50] for number in numbered(3000)]
    millrace = start(
        f"--in pull:ipc://in,bind --out push:ipc://slow,hwm=5,full={policy} --out push:ipc://quick"
        " --ring 4KiB"
    )
    sender = peer(zmq.PUSH, connect="ipc://in", sndhwm=0)
    quick = peer(zmq.PULL, bind="ipc://quick")
    for message in messages:
        sender.send_multipart(message)
    assert [quick.recv_multipart() for _ in messages] == messages
    slow = peer(zmq.PULL, bind="ipc://slow")
    sink = millrace.finish(signal=SIGINT)["sinks"][0]
    received = [slow.recv_multipart() for _ in range(sink["sent"])]
    numbers = [messages.index(message) for message in received]
    queued = 5 if policy == "drop" else 1  # latest queues no more once its first has grown old
    assert numbers == sorted(set(numbers)) and numbers[:queued] == list(range(queued))
    assert sink["sent"] < 100 and sink["lost"] == 0  # the ring bounds how far it can trail `quick`
    assert policy == "drop" or received[-1] == messages[-1]


def test_keep_latest_bounds_the_lag_of_a_slow_subscriber(start, peer):
    lines = numbered(2000, 10_000)
    millrace = start("--out pub:ipc://out,bind,subscribers=1,hwm=4,full=latest --ring 64KiB")
    subscriber = peer(zmq.SUB, connect="ipc://out", rcvhwm=1, subscribe=b"")
    millrace.feed(b"hello\n")
    assert subscriber.recv() == b"hello"
    millrace.feed(join(lines))
    lag = 1
    while subscriber.recv() != lines[-1]:
        lag += 1
    assert lag < 500
    assert millrace.finish()["sinks"][0]["sent"] == 1 + lag


@pytest.mark.parametrize("signal", [SIGINT, SIGTERM])
def test_a_signal_drains_all_that_was_accepted(start, peer, signal):
    lines = numbered(5000)
    millrace = start("--out push:ipc://out,bind")
    millrace.feed(join(lines))
    millrace.process.send_signal(signal)
    receiver = peer(zmq.PULL, connect="ipc://out")
    assert [receiver.recv() for _ in lines] == lines
    assert millrace.wait()["accepted"] == len(lines)


def test_a_second_signal_aborts_a_drain(start):
    Path("in").write_bytes(join(numbered(100_000)))
    millrace = start("--in lines:in --stop-timeout 60min", stdout=subprocess.PIPE)
    millrace.expect("lines:-: stalled")  # before that, the pipe might hold all that was accepted
    millrace.process.send_signal(SIGINT)
    millrace.expect("draining")
    time.sleep(0.05)  # sooner, it would be taken for a duplicate of the first
    summary = millrace.finish(signal=SIGINT, status=1)
    assert summary["sinks"][0]["sent"] == millrace.process.stdout.read().count(b"\n")
    assert summary["sinks"][0]["lost"] + summary["dropped"] > 0


def test_a_drain_ends_at_its_deadline_and_names_the_sink(start):
    Path("in").write_bytes(join(numbered(100_000)))
    millrace = start("--in lines:in --stop-timeout 1s", stdout=subprocess.PIPE)
    millrace.expect("lines:-: stalled: its reader is not keeping up")
    summary = millrace.finish(signal=SIGTERM, status=1)
    assert "deadline" in summary["error"] and "lines:-" in summary["error"]


def test_a_source_that_is_never_quiet_is_cut_off(start):
    ports = "--in lines:/dev/urandom,verbatim --out lines:/dev/null"
    millrace = start(f"{ports} --ring 1MiB --stop-timeout 4s {METRICS}")
    await_status(millrace, lambda status: status["passed"])
    millrace.finish(signal=SIGINT, status=1)
    assert "stopped before the end of its input" in millrace.notes


@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
def test_it_starts_however_cuda_loads_its_modules(start, loading):
    Path("patterns").write_bytes(b"b\n")
    stages = "--stage match:patterns --stage pass --lease off --idle off"  # so none ever leaves
    millrace = start(stages, env={"CUDA_MODULE_LOADING": loading})
    millrace.finish(b"a\nb\nc\n")
    assert millrace.output == b"b\n"


def test_messages_that_a_drain_leaves_in_a_socket_are_counted(start, peer):
    millrace = start(
        "--in pull:ipc://in,bind,queue=64MiB --ring 4KiB --memory 1MiB --stop-timeout 4s",
        stdout=subprocess.PIPE,
    )
    sender = peer(zmq.PUSH, connect="ipc://in", alone=True)
    for _ in range(300):
        sender.send(bytes(100_000))
    sender.context.destroy(linger=-1)
    millrace.expect("stalled")
    summary = millrace.finish(signal=SIGINT, status=1)
    assert summary["accepted"] + summary["refused"] == 300 and summary["refused"] > 200
