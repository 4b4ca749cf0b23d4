"""The router server, against pyzmq's clients."""

import contextlib
import os
import threading
import time
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import zmq

from harness import PATIENCE_S, free_endpoints, join, numbered, shared_stage
from watching import METRICS, await_peers, await_rest, await_status

SERVE = "--serve router:ipc://server,bind"

# The first byte of a request says what to do with it.
MOODY = """\
#define MR_STAGE_OUTPUTS 400
#define MR_STAGE_FLUSH
#define MR_STAGE_EXTRA_BYTES 1
#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    switch (in.data[0]) {
    case 'f': return MR_FILTER;
    case 'x': return MR_FAIL;
    case 'a': return MR_ABSORB;
    case 'w':
        for (uint32_t spins = 0; !mr_should_yield(call); spins++)
            mr_pause(spins);
        return mr_yield(call, 0);
    case 's':
        for (uint32_t i = 1; i < in.size; i++) {
            mr_forward_range(call, mr_input_index(call), i, 1);
            mr_emit(call);
        }
    }
    return MR_PASS;
}

MR_FN int mr_stage_flush(struct mr_call *call)
{
    struct mr_buffer out = mr_append(call, 1);
    if (out.size)
        out.data[0] = '!';
    return MR_PASS;
}
"""


def ask(client, *parts):
    client.send_multipart(parts)
    return client.recv_multipart()


@pytest.fixture
def moody():
    return f"--stage {shared_stage('moody.c', MOODY)} --ring 1MiB"


@pytest.fixture
def broker():
    """Starts a proxy from a ROUTER to a DEALER, which adds a part to each envelope."""
    context = zmq.Context()

    def forward(front, back):
        with context.socket(zmq.ROUTER) as router, context.socket(zmq.DEALER) as dealer:
            router.linger = dealer.linger = 0
            router.bind(front)
            dealer.connect(back)
            is_up.release()
            with contextlib.suppress(zmq.ContextTerminated):
                zmq.proxy(router, dealer)

    def broker(front, back):
        threading.Thread(target=forward, args=(front, back)).start()
        is_up.acquire()

    is_up = threading.Semaphore(0)
    yield broker
    context.term()


def test_each_reply_goes_to_its_asker_and_stages_see_no_envelope(start, peer, broker):
    witness = peer(zmq.PULL, bind="ipc://witness")
    millrace = start(f"{SERVE} --out push:ipc://witness")
    broker("ipc://near", "ipc://server")
    broker("ipc://far", "ipc://near")
    clients = [
        (peer(zmq.REQ, connect="ipc://server"), []),
        (peer(zmq.REQ, connect="ipc://server", req_correlate=1), []),
        (peer(zmq.REQ, connect="ipc://far"), []),
        (peer(zmq.DEALER, connect="ipc://server"), []),
        (peer(zmq.DEALER, connect="ipc://server"), [b""]),
        (peer(zmq.DEALER, connect="ipc://near"), [b"request 7", b""]),
    ]
    for tail in ([], [b"more", b""], [bytes(3 << 20), b"", b"end"]):
        bodies = [[b"%d" % number, *tail] for number in range(len(clients))]
        for (client, envelope), body in zip(clients, bodies, strict=True):
            client.send_multipart(envelope + body)
        for (client, envelope), body in zip(clients, bodies, strict=True):
            assert client.recv_multipart() == envelope + body
        assert sorted(witness.recv_multipart() for _ in clients) == bodies
    for client, envelope in clients:
        assert ask(client, *envelope, b"") == [*envelope, b""]
    assert millrace.finish(signal=SIGINT)["passed"] == 4 * len(clients)


def test_an_envelope_with_no_delimiter_is_given_by_its_length(start, peer, broker):
    Path("patterns").write_text("keep\n")
    millrace = start(f"{SERVE},envelope=1 --stage match:patterns")
    broker("ipc://near", "ipc://server")
    client = peer(zmq.DEALER, connect="ipc://near")
    assert ask(client, b"other") == [b"millrace:filtered"]
    assert ask(client, b"a", b"", b"keep") == [b"a", b"", b"keep"]
    direct = peer(zmq.DEALER, connect="ipc://server")
    assert ask(direct, b"no body") == [b"no body", b"millrace:refused"]
    millrace.process.send_signal(SIGINT)
    assert millrace.wait(outputs=3)["refused"] == 1


def test_every_request_gets_one_reply_whatever_becomes_of_it(start, peer, moody):
    millrace = start(f"{SERVE} --serve router:ipc://status,bind,status {moody} --max-message 1KiB")
    letters = bytes(range(100)) * 3  # more outputs than the server takes at once
    cases = [
        (b"keep", b"passed", [b"keep"]),
        (b"filter", b"filtered", []),
        (b"s" + letters, b"passed", [bytes([letter]) for letter in letters]),
        (b"k" * 1025, b"refused", []),
        (b"x", b"failed", []),
        (b"absorb", b"passed", []),
        (b"k" * 1024, b"passed", [b"k" * 1024]),
    ]
    plain, marked = peer(zmq.REQ, connect="ipc://server"), peer(zmq.DEALER, connect="ipc://status")
    for request, status, outputs in cases:
        assert ask(plain, request) == (outputs or [b"millrace:" + status])
    for request, _, _ in cases:
        marked.send(request)
    for _, status, outputs in cases:
        assert marked.recv_multipart() == [status, *outputs]
    millrace.process.send_signal(SIGINT)
    summary = millrace.wait(outputs=len(cases) + 1)
    assert [sink["sent"] for sink in summary["sinks"]] == [len(cases)] * 2
    assert (summary["filtered"], summary["failed"], summary["refused"]) == (2, 2, 2)
    assert "1 outputs of a flush" in millrace.notes


def test_clients_may_ask_far_ahead_of_reading(start, peer):
    millrace = start(f"{SERVE} --ring 4KiB")
    clients = [peer(zmq.DEALER, connect="ipc://server", rcvhwm=10) for _ in range(3)]
    requests = numbered(4000, 100)
    for request in requests:
        for number, client in enumerate(clients):
            client.send(b"%d" % number + request)
    for number, client in enumerate(clients):
        assert [client.recv() for _ in requests] == [b"%d" % number + each for each in requests]
    assert millrace.finish(signal=SIGINT)["sinks"][0]["dropped"] == 0


def test_many_clients_come_and_go(start, peer):
    millrace = start(SERVE)
    regular = peer(zmq.REQ, connect="ipc://server")
    for request in numbered(300):
        regular.send(b"regular " + request)
        with peer(zmq.REQ, connect="ipc://server") as visitor:
            assert ask(visitor, request) == [request]
        assert regular.recv() == b"regular " + request
    assert millrace.finish(signal=SIGINT)["sinks"][0]["sent"] == 600


def test_a_client_that_is_behind_is_held_back_and_loses_nothing(start, peer):
    millrace = start(f"{SERVE},queue=1MiB,hwm=100 --ring 1MiB --max-message 1MiB --memory 4MiB")
    client = peer(zmq.DEALER, connect="ipc://server", rcvhwm=1, sndhwm=1)
    assert client.poll(PATIENCE_S * 1000, zmq.POLLOUT)
    sent = 0
    while sent < 2000 and client.poll(500, zmq.POLLOUT):
        client.send((b"%d" % sent).ljust(100_000))
        sent += 1
    assert sent < 2000 and [int(client.recv()) for _ in range(sent)] == list(range(sent))
    assert millrace.finish(signal=SIGINT)["sinks"][0]["sent"] == sent


@pytest.mark.parametrize(("option", "status"), [("", 1), (",lossy", 0)])
def test_a_client_that_does_not_read_holds_up_no_other(start, peer, option, status):
    millrace = start(f"{SERVE},queue=1MiB{option} --stop-timeout 2s {METRICS}")
    deaf = peer(zmq.DEALER, connect="ipc://server", rcvhwm=1)
    client = peer(zmq.REQ, connect="ipc://server")
    for _ in range(100):
        deaf.send(bytes(100_000))
    millrace.expect("its client is not reading")
    for request in numbered(20, 100_000):
        assert ask(client, request) == [request]
    await_status(millrace, lambda now: now["accepted"] == 120)
    (sink,) = millrace.finish(signal=SIGINT, status=status)["sinks"]
    assert sink["sent"] + sink["dropped"] == 120 and sink["dropped"] > 80
    assert sink["lost"] == status * sink["dropped"]


@pytest.mark.parametrize(("transport", "first_leaves"), [("tcp", False), ("ipc", True)])
def test_a_reply_goes_only_to_the_connection_that_asked(start, peer, transport, first_leaves):
    """The sink holds the ring full, so the first client's last requests wait for their replies."""
    endpoint = "ipc://server" if transport == "ipc" else free_endpoints(1)[0]
    millrace = start(f"--serve router:{endpoint},bind --out push:ipc://gate --ring 4KiB {METRICS}")
    first = peer(zmq.DEALER, connect=endpoint, routing_id=b"name", alone=True)
    secrets = numbered(100, 1000)
    for secret in secrets:
        first.send(secret)
    millrace.expect("stalled")
    if first_leaves:
        first.context.destroy(linger=0)
        await_peers(millrace, "sources", 0)
        await_rest(millrace.process.pid, "mr-server", "ZMQbg/IO")  # by when the id is free
    second = peer(zmq.DEALER, connect=endpoint, routing_id=b"name")
    await_peers(millrace, "sources", 2 - first_leaves)
    gate = peer(zmq.PULL, bind="ipc://gate")
    assert [gate.recv() for _ in secrets] == secrets
    assert first_leaves or [first.recv() for _ in secrets] == secrets
    assert not first_leaves or ask(second, b"mine") == [b"mine"]
    millrace.finish(signal=SIGINT)
    assert not second.poll(0)


def test_a_client_takes_over_the_id_of_one_that_is_owed_nothing(start, peer):
    millrace = start(SERVE)
    options = {"routing_id": b"name", "reconnect_ivl": -1}  # or the ousted would take it back
    for request in numbered(30):
        assert ask(peer(zmq.REQ, connect="ipc://server", **options), request) == [request]
    assert millrace.finish(signal=SIGINT)["sinks"][0]["sent"] == 30


def test_a_reply_to_a_client_that_has_gone_is_counted(start, peer):
    """Whether a reply beats its client's leaving is a race, so clients leave until one has lost."""
    millrace = start(SERVE)
    deadline = time.monotonic() + PATIENCE_S
    while "its client has gone" not in millrace.notes:
        assert time.monotonic() < deadline
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.connect("ipc://server")
            client.send(bytes(8 << 20))
    assert ask(peer(zmq.REQ, connect="ipc://server"), b"hello") == [b"hello"]
    (sink,) = millrace.finish(signal=SIGINT)["sinks"]
    assert sink["dropped"] > 0 and sink["lost"] == 0


def test_other_sources_are_not_answered_and_lines_are_not_the_default(start, peer):
    Path("in").write_bytes(join(numbered(1000)))
    millrace = start(f"--in lines:in {SERVE} --ring 4KiB {METRICS}")
    client = peer(zmq.DEALER, connect="ipc://server")
    for request in (b"one", b"two"):
        assert ask(client, request) == [request]
    await_status(millrace, lambda now: now["accepted"] == 1002)
    millrace.process.send_signal(SIGINT)
    summary = millrace.wait(outputs=2)
    assert len(summary["sources"]) == 2 and len(summary["sinks"]) == 1
    assert millrace.output == b"" and not client.poll(0)


def test_a_drain_answers_all_that_was_asked(start, peer):
    """The sink holds the ring full until the drain has begun."""
    millrace = start(f"{SERVE} --ring 4KiB --out push:ipc://gate")
    client = peer(zmq.DEALER, connect="ipc://server", rcvhwm=1)
    requests = numbered(900, 100)
    for request in requests:
        client.send(request)
    assert client.poll(PATIENCE_S * 1000)
    for pid in (os.getpid(), millrace.process.pid):
        await_rest(pid, "ZMQbg/IO")  # by when it has passed on every request
    millrace.process.send_signal(SIGTERM)
    millrace.expect("draining")
    gate = peer(zmq.PULL, bind="ipc://gate")
    assert [client.recv() for _ in requests] == requests == [gate.recv() for _ in requests]
    assert millrace.wait()["passed"] == len(requests)


def test_an_abort_tells_clients_what_it_dropped(start, peer, moody):
    """An abort gives libzmq's thread only 100 ms, so a run that has given up on it is repeated."""
    for _ in range(5):
        millrace = start(f"{SERVE} {moody} --max-message 1KiB")
        client = peer(zmq.DEALER, connect="ipc://server")
        client.send(b"wait")
        client.send(bytes(2000))
        millrace.expect("refused a request")
        assert ask(peer(zmq.REQ, connect="ipc://server"), bytes(2000)) == [b"millrace:refused"]
        millrace.process.send_signal(SIGINT)
        millrace.expect("draining")
        millrace.process.send_signal(SIGTERM)
        summary = millrace.wait(status=1, outputs=3)
        if summary["sinks"][0]["sent"] == 3:
            break
    assert (summary["dropped"], summary["sinks"][0]["sent"]) == (1, 3)
    assert [client.recv(), client.recv()] == [b"millrace:dropped", b"millrace:refused"]
