"""full= on sources and servers, and on a publisher with a slow subscriber."""

import subprocess
from pathlib import Path
from signal import SIGINT

import pytest
import zmq

from harness import join, numbered
from watching import METRICS, await_status

# Until its peer comes, this sink releases nothing, so the ring fills with 16 messages.
GATED = "--out push:ipc://gate --ring 4KiB"


def read_until(socket, last):
    messages = [socket.recv()]
    while messages[-1] != last:
        messages.append(socket.recv())
    return messages


def test_a_source_waits_by_default(start, peer):
    lines = numbered(500)
    millrace = start(GATED)
    millrace.feed(join(lines))
    assert read_until(peer(zmq.PULL, bind="ipc://gate"), lines[-1]) == lines
    assert millrace.finish()["sources"][0]["dropped"] == 0


@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_full_source_goes_on_reading_and_counts_what_it_drops(start, peer, policy):
    """The pipe holds a small part of the input, so the feed ends only if the source reads on."""
    lines = numbered(20_000, 100)
    millrace = start(f"--in lines:-,full={policy} {GATED}")
    millrace.feed(join(lines))
    gate = peer(zmq.PULL, bind="ipc://gate")
    received = read_until(gate, lines[-1]) if policy == "latest" else []  # before the input ends
    (source,) = millrace.finish()["sources"]
    received += [gate.recv() for _ in range(source["accepted"] - len(received))]
    numbers = [int(line.rstrip(b".")) for line in received]
    assert numbers == sorted(set(numbers)) and numbers[:16] == list(range(16))
    assert source["accepted"] + source["dropped"] == len(lines)
    assert source["dropped"] > 15_000 and source["lost"] == 0


@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_full_socket_drops_whole_messages(start, peer, policy):
    messages = [[number, b"", number * 10] for number in numbered(2000)]
    millrace = start(f"--in pull:ipc://in,bind,hwm=10,full={policy} {GATED} {METRICS}")
    sender = peer(zmq.PUSH, connect="ipc://in", sndhwm=10, sndbuf=4096)
    for message in messages:
        sender.send_multipart(message)
    settled = len(messages) - (policy == "latest")  # whose last one waits for space
    await_status(millrace, lambda now: now["accepted"] + now["sources"][0]["shed"] >= settled)
    gate = peer(zmq.PULL, bind="ipc://gate")
    (source,) = millrace.finish(signal=SIGINT)["sources"]
    numbers = [messages.index(gate.recv_multipart()) for _ in range(source["accepted"])]
    assert numbers == sorted(set(numbers))
    assert source["accepted"] + source["dropped"] == len(messages) and source["dropped"] > 1000
    assert policy == "drop" or numbers[-1] == len(messages) - 1


def test_the_latest_message_outlasts_the_end_of_its_source(start, peer):
    lines = numbered(20_000, 100)
    millrace = start(f"--in lines:-,full=latest {GATED}")
    millrace.feed(join(lines))
    millrace.process.stdin.close()
    received = read_until(peer(zmq.PULL, bind="ipc://gate"), lines[-1])
    assert millrace.wait()["sources"][0]["dropped"] == len(lines) - len(received)


@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_full_server_says_what_it_drops(start, peer, policy):
    millrace = start(f"--serve router:ipc://server,bind,full={policy} {GATED}")
    client = peer(zmq.DEALER, connect="ipc://server")
    requests = numbered(100)
    for request in requests:
        client.send(request)
    replies = [client.recv() for _ in requests[: 99 if policy == "latest" else 100]]
    assert replies == requests[:16] + [b"millrace:dropped"] * (len(replies) - 16)
    peer(zmq.PULL, bind="ipc://gate")
    assert policy == "drop" or client.recv() == requests[-1]
    millrace.process.send_signal(SIGINT)
    assert millrace.process.wait() == 0
    millrace.expect(f"dropped {len(replies) - 16} before they were accepted")


@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_pipe_that_nobody_reads_holds_up_no_other_sink(start, peer, policy):
    lines = numbered(10_000, 1000)
    Path("in").write_bytes(join(lines))
    quick = peer(zmq.PULL, bind="ipc://quick")
    millrace = start(
        f"--in lines:in --out lines:-,full={policy} --out push:ipc://quick --ring 64KiB",
        stdout=subprocess.PIPE,
    )
    assert [quick.recv() for _ in lines] == lines
    written = millrace.process.stdout.read().splitlines()
    sink = millrace.wait()["sinks"][0]
    assert sink["sent"] == len(written) < len(lines) and sink["lost"] == 0
    assert set(written) <= set(lines) and (policy == "drop" or written[-1] == lines[-1])


def start_publisher(start, peer, options):
    millrace = start(f"--out pub:ipc://out,bind,subscribers=2,hwm=20{options} --ring 64KiB")
    quick, slow = (peer(zmq.SUB, connect="ipc://out", rcvhwm=hwm, subscribe=b"") for hwm in (0, 1))
    millrace.feed(b"hello\n")
    assert quick.recv() == slow.recv() == b"hello"
    return millrace, quick, slow


def test_a_lossy_pub_drops_for_its_slow_subscriber_alone(start, peer):
    millrace, quick, slow = start_publisher(start, peer, ",lossy")
    lines = numbered(300, 10_000)
    for line in lines:
        millrace.feed(line + b"\n")
        assert quick.recv() == line
    heard = []
    while not heard or heard[-1] != b"end":
        if not slow.poll(20):
            millrace.feed(b"end\n")
            continue
        heard.append(slow.recv())
    assert len(heard) < 200
    slow.close(linger=0)  # or the run would wait for it to read any further "end"
    assert millrace.finish()["sinks"][0]["dropped"] == 0


def test_a_lossy_pub_says_when_its_bound_in_bytes_holds_it_back(start, peer):
    millrace, quick, slow = start_publisher(start, peer, ",lossy,queue=1MiB")
    lines = numbered(8, 400_000)
    millrace.feed(join(lines))
    millrace.expect("lower hwm= or raise queue=")
    assert [slow.recv() for _ in lines] == [quick.recv() for _ in lines] == lines
    millrace.finish()


def test_with_a_policy_the_slowest_subscriber_governs_all(start, peer):
    millrace, quick, slow = start_publisher(start, peer, ",full=drop")
    millrace.feed(join(numbered(1000, 10_000)))
    millrace.process.stdin.close()
    heard = []
    while millrace.process.poll() is None:
        heard += [slow.recv()] if slow.poll(20) else []
    sink = millrace.wait()["sinks"][0]
    heard += [slow.recv() for _ in range(sink["sent"] - 1 - len(heard))]
    assert [quick.recv() for _ in heard] == heard and not quick.poll(0)
    assert sink["dropped"] > 500
