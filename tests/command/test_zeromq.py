"""The ZeroMQ sources and sinks, against pyzmq."""

import json
import random
import socket
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGINT

import pytest
import zmq

from harness import PATIENCE_S, free_endpoints, join, numbered, run
from watching import METRICS, await_peers, feed_through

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


def test_a_bound_tcp_source_takes_a_burst_from_a_sender_that_leaves_at_once(start, peer):
    (inlet,) = free_endpoints(1)
    millrace = start(f"--in pull:{inlet},bind --out push:ipc://out,bind")
    sender = peer(zmq.PUSH, connect=inlet, reconnect_ivl=-1)  # so `ready` must mean listening
    for line in numbered(100):
        sender.send(line)
    sender.close(linger=-1)
    receiver = peer(zmq.PULL, connect="ipc://out")
    assert [receiver.recv() for _ in range(100)] == numbered(100)
    assert millrace.finish(signal=SIGINT)["accepted"] == 100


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


@pytest.mark.parametrize("sink", ["push:ipc://out", "push:ipc://out,bind"])
def test_a_dead_peer_delays_the_exit_only_to_the_deadline(start, sink):
    millrace = start(f"--out {sink} --stop-timeout 1s {METRICS}")
    feed_through(millrace, numbered(10))
    summary = millrace.finish(status=1)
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


def test_a_slow_ipc_receiver_gets_the_tail(start, peer):
    """These fit in the kernel's buffer, which a full receiver gives up once the sender closes."""
    lines = numbered(100, 500)
    receiver = peer(zmq.PULL, bind="ipc://out", rcvhwm=1)
    millrace = start("--out push:ipc://out")
    millrace.feed(join(lines))
    millrace.process.stdin.close()
    for line in lines:
        time.sleep(0.002)  # the slowness under test
        assert receiver.recv() == line
    assert millrace.wait()["sinks"][0]["sent"] == len(lines)


def test_short_messages_that_have_left_do_not_fill_the_queue(start, peer):
    lines = numbered(20_000, 100)
    Path("in").write_bytes(join(lines))
    receiver = peer(zmq.PULL, bind="ipc://out")
    millrace = start("--in lines:in --out push:ipc://out,queue=150KiB")
    assert [receiver.recv() for _ in lines] == lines
    assert millrace.wait()["sinks"][0]["sent"] == len(lines)


@pytest.mark.parametrize("hwm", [100, 3000])
def test_a_stalled_sink_counts_the_short_messages_that_have_left(start, peer, hwm):
    """They are all in the kernel, but for the last batch of 8 KiB that libzmq was writing."""
    lines = numbered(20_000, 500)
    Path("in").write_bytes(join(lines))
    (outlet,) = free_endpoints(1)
    receiver = peer(zmq.PULL, bind=outlet, rcvhwm=1, rcvbuf=65536)
    sources = "--in lines:in --in lines:-"  # once all had ended, the peer would have 1 s to come
    millrace = start(f"{sources} --out push:{outlet},hwm={hwm},sndbuf=64KiB --stop-timeout 1s")
    millrace.expect("stalled: its reader is not keeping up")
    sent = millrace.finish(signal=SIGINT, status=1)["sinks"][0]["sent"]
    heard = [receiver.recv() for _ in range(sent - 8192 // 500 - 2)]
    while receiver.poll(200):
        heard.append(receiver.recv())
    assert 100 < len(heard) <= sent and heard == lines[: len(heard)]


def test_a_health_check_is_not_taken_for_the_peer_leaving(start, peer):
    (outlet,) = free_endpoints(1)
    millrace = start(f"--out push:{outlet},bind,hwm=1 {METRICS}")
    receiver = peer(zmq.PULL, connect=outlet, rcvhwm=1, rcvbuf=65536)
    await_peers(millrace, "sinks", 1)
    millrace.feed(b"hello\n")
    assert receiver.recv() == b"hello"
    socket.create_connection(("127.0.0.1", int(outlet.rpartition(":")[2]))).close()
    millrace.feed(join(numbered(8, 5_000_000)))
    millrace.expect("stalled: ")
    assert "stalled: its reader is not keeping up" in millrace.notes


def test_a_detector_stream_passes_unchanged_with_default_options(start, peer):
    rng = random.Random(2)

    def note(**fields):
        return json.dumps(fields).encode()

    table = note(htype="dtable", shape=[3110, 3269])
    flat_field, mask = (rng.randbytes(4 * 3110) * 3269 for _ in range(2))
    messages = [[note(htype="dheader"), note(), table, flat_field, table, mask, table, bytes(8000)]]
    for frame in range(30):
        image = rng.randbytes(rng.randint(900_000, 1_100_000))
        messages.append([note(frame=frame), note(size=len(image)), image, note(time=frame)])
    messages.append([note(htype="dseries_end")])
    assert sum(map(len, messages[0])) > 81_000_000
    inlet, outlet = free_endpoints(2)
    detector, receiver = peer(zmq.PUSH, bind=inlet), peer(zmq.PULL, bind=outlet)
    millrace = start(f"--in pull:{inlet} --out push:{outlet}")
    for message in messages:
        detector.send_multipart(message, copy=False)
    for number, message in enumerate(messages):
        is_same = receiver.recv_multipart() == message
        assert is_same, f"message {number}"
    assert millrace.finish(signal=SIGINT)["passed"] == len(messages)


def test_one_socket_binds_and_connects_to_several_endpoints(start, peer):
    (inlet,) = free_endpoints(1)
    subscribers = [peer(zmq.SUB, bind=f"ipc://{name}", subscribe=b"") for name in "cd"]
    millrace = start(
        f"--in pull:ipc://a,also={inlet},also=ipc://b,bind"
        " --out pub:ipc://c,also=ipc://d,subscribers=2"
    )
    for endpoint in ("ipc://a", inlet, "ipc://b"):
        peer(zmq.PUSH, connect=endpoint).send_string(endpoint)
        zmq.select(subscribers, [], [], PATIENCE_S)  # a bound SUB subscribes only within a call
        assert [each.recv_string() for each in subscribers] == [endpoint] * 2
    assert millrace.finish(signal=SIGINT)["accepted"] == 3


def test_push_keeps_nothing_for_an_endpoint_that_is_down(start, peer):
    receiver = peer(zmq.PULL, bind="ipc://up")
    millrace = start("--out push:ipc://down,also=ipc://up")
    assert millrace.finish(join(numbered(100)))["sinks"][0]["sent"] == 100
    assert [receiver.recv() for _ in range(100)] == numbered(100)


def test_threads_and_buffers_are_set_and_a_capped_buffer_is_noted(start, peer):
    def io_threads(millrace):
        count = 0
        for task in Path(f"/proc/{millrace.process.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # the cpu back end's come and go
                count += (task / "comm").read_text().startswith("ZMQbg/IO")
        return count

    (inlet,) = free_endpoints(1)
    millrace = start(
        f"--in pull:{inlet},bind,io_threads=3,rcvbuf=512MiB --out push:ipc://out,sndbuf=32KiB"
    )
    peer(zmq.PUSH, connect=inlet).send(b"hello")
    assert peer(zmq.PULL, bind="ipc://out").recv() == b"hello"
    deadline = time.monotonic() + PATIENCE_S
    while io_threads(millrace) != 3 + 1:  # each names itself once it runs
        assert time.monotonic() < deadline
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 512 << 20)
        is_capped = probe.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) < 1024 << 20
    assert ("net.core.rmem_max=536870912" in millrace.notes) == is_capped
    assert "wmem_max" not in millrace.notes
    millrace.finish(signal=SIGINT)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--in pull:inproc://in", "application's context"),
        ("--in pull:ipc://in,also=inproc://in", "cannot share a socket"),
        ("--in pull:ipc://in,also=nowhere", "'nowhere' is not an endpoint"),
        ("--in pull:ipc://in,also=tcp://127.0.0.1:70000", "65535"),
        ("--in pull:ipc://a,also=ipc://./a,bind", "same file twice"),
        (
            "--out push:ipc://a,also=ipc://b,bind --serve router:ipc://a,bind",
            "same file as the sink",
        ),
        ("--in pull:ipc://in,also=ipc://in", "given twice"),
        ("--out pub:ipc://out,lossy,full=block", "not both"),
        ("--in pull:ipc://in,io_threads=0", "io_threads"),
        ("--out push:ipc://out,sndbuf=4GiB", "512MiB"),
        ("--serve rep:ipc://in", "the servers are router"),
    ],
)
def test_a_wrong_socket_is_a_wrong_call(arguments, words):
    done = run("run", "--backend", "cpu", *arguments.split())
    assert done.returncode == 2 and words in done.stderr.decode()


def restart(peer, old, kind, **options):
    """Closing is asynchronous, but the end of a context waits for it."""
    old.context.destroy(linger=0)
    return peer(kind, **options)


def facing(mode, endpoint):
    return {"connect" if mode else "bind": endpoint, "alone": True}


@pytest.mark.parametrize("mode", ["", ",bind"])
@pytest.mark.parametrize(("source", "kind"), [("pull", zmq.PUSH), ("sub", zmq.XPUB)])
def test_a_source_goes_on_when_its_peer_restarts(start, peer, source, kind, mode):
    (inlet,) = free_endpoints(1)
    sender, receiver = peer(kind, **facing(mode, inlet)), peer(zmq.PULL, bind="ipc://out")
    millrace = start(f"--in {source}:{inlet}{mode} --out push:ipc://out")
    for life in (b"first", b"second", b"third"):
        assert source == "pull" or sender.recv() == b"\1"
        sender.send(life)
        assert receiver.recv() == life
        sender = restart(peer, sender, kind, **facing(mode, inlet))
    assert millrace.finish(signal=SIGINT)["accepted"] == 3


@pytest.mark.parametrize("mode", ["", ",bind"])
@pytest.mark.parametrize(("sink", "kind"), [("push", zmq.PULL), ("pub", zmq.SUB)])
def test_a_sink_goes_on_when_its_peer_restarts(start, peer, sink, kind, mode):
    """What is sent before the sink has seen the change may be lost, so each life waits for that."""
    (outlet,) = free_endpoints(1)
    options = facing(mode, outlet) | ({"subscribe": b""} if sink == "pub" else {})
    millrace = start(f"--out {sink}:{outlet}{mode} {METRICS}")
    for life in (b"first", b"second", b"third"):
        millrace.feed(life + b"\n")
        receiver = peer(kind, **options)
        assert receiver.recv() == life
        await_peers(millrace, "sinks", 1)
        receiver.context.destroy(linger=0)
        await_peers(millrace, "sinks", 0)
    assert millrace.finish()["sinks"][0]["sent"] == 3


@pytest.mark.parametrize("mode", ["", ",bind"])
def test_a_server_goes_on_when_its_client_restarts(start, peer, mode):
    (endpoint,) = free_endpoints(1)
    options = facing(mode, endpoint) | {"routing_id": b"the same name"}
    client = peer(zmq.REQ, **options)
    millrace = start(f"--serve router:{endpoint}{mode}")
    for life in (b"first", b"second", b"third"):
        client.send(life)
        assert client.recv() == life
        client = restart(peer, client, zmq.REQ, **options)
    assert millrace.finish(signal=SIGINT)["sinks"][0]["sent"] == 3


@pytest.mark.parametrize(("policy", "status"), [("block", 1), ("drop", 0)])
def test_messages_for_a_peer_of_the_wrong_type_do_not_count_as_sent(start, peer, policy, status):
    peer(zmq.SUB, bind="ipc://out")
    millrace = start(f"--out push:ipc://out,full={policy} --stop-timeout 1s {METRICS}")
    feed_through(millrace, numbered(10))
    assert millrace.finish(status=status)["sinks"][0]["sent"] == 0


def test_pub_puts_its_topic_ahead_of_the_parts(start, peer):
    millrace = start("--in pull:ipc://in,bind --out pub:ipc://out,bind,topic=news,subscribers=2")
    wanted = peer(zmq.SUB, connect="ipc://out", subscribe=b"new")
    other = peer(zmq.XSUB, connect="ipc://out")
    other.send(b"\1body")
    peer(zmq.PUSH, connect="ipc://in").send_multipart([b"body", b""])
    assert wanted.recv_multipart() == [b"news", b"body", b""]
    millrace.finish(signal=SIGINT)
    assert not other.poll(0)


def test_a_pub_that_may_drop_still_waits_for_its_subscribers(start, peer):
    witness = peer(zmq.PULL, bind="ipc://witness")
    millrace = start("--out pub:ipc://out,bind,subscribers=1,full=drop --out push:ipc://witness")
    lines = numbered(100)
    millrace.feed(join(lines))
    assert [witness.recv() for _ in lines] == lines
    subscriber = peer(zmq.SUB, connect="ipc://out", subscribe=b"")
    assert [subscriber.recv() for _ in lines] == lines
    assert millrace.finish()["sinks"][0]["dropped"] == 0
