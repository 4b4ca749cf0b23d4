"""What a run knows of the losses at its TCP connections, and of its peers."""

import os
import resource
import socket
from contextlib import suppress
from signal import SIGCONT, SIGTERM

import pytest

import network
import tcp_kit
from harness import join, numbered, split
from network import either_way, freeze, ports, spell, wait_until
from tcp_kit import (
    BOUND,
    KEEP_ALIVE_TIMER,
    far_timer,
    fill,
    is_window_closed,
    large_text,
    receive,
    receive_all,
    reset,
)
from watching import METRICS, address, await_status, feed_through, get

own, client, server = network.own, tcp_kit.client, tcp_kit.server
LINE = b"a whole line\n"
SO_MAX_PACING_RATE = 47


def allow_descriptors(millrace, count):
    """Leaves it `count` more, or a few more than that where its table has gaps."""
    pid = millrace.process.pid
    most = max(map(int, os.listdir(f"/proc/{pid}/fd"))) + 1 + count
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, most))


# ---- The source ----


@either_way
@pytest.mark.parametrize("cut", [0, 5], ids=["between lines", "inside one"])
def test_a_drain_in_full_flow_is_a_loss_and_passes_no_half_line(start, client, guard, cut):
    """The kernel sends 200 pieces a second, however this process is scheduled."""
    millrace = start(f"--in {BOUND} --stop-timeout 1s", preexec_fn=guard)
    sender = client(*ports(millrace))
    name, piece = spell(sender.getsockname()), LINE[cut:] + LINE[:cut]
    sender.sendall(LINE + LINE[:cut])
    wait_until(lambda: millrace.output)
    freeze(millrace)
    sender.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, 200 * len(piece))
    for _ in range(400):
        sender.sendall(piece, socket.MSG_EOR)
    millrace.process.send_signal(SIGTERM)
    millrace.process.send_signal(SIGCONT)
    with suppress(ConnectionError):
        while millrace.process.poll() is None:
            sender.sendall(piece, socket.MSG_EOR)
    summary = millrace.wait(status=1)
    assert f"the run stopped while {name} was still sending" in millrace.notes
    sent = summary["sinks"][0]["sent"]
    assert millrace.output == LINE * sent
    assert sent == summary["accepted"] or "deadline" in summary["error"]


@either_way
def test_a_sender_that_breaks_while_it_is_held_back_is_a_loss(start, client, guard):
    millrace = start(f"--in {BOUND}", preexec_fn=guard)
    sender = client(*ports(millrace))
    freeze(millrace)
    sent = fill(sender, b"\n" * 100_000)
    reset(sender)
    millrace.process.send_signal(SIGCONT)
    millrace.expect("went while it was held back")
    assert 0 < millrace.finish(signal=SIGTERM, status=1)["accepted"] < sent


def test_a_reset_with_nothing_under_way_is_no_loss(start, client):
    millrace = start(f"--in {BOUND}")
    sender = client(*ports(millrace))
    sender.sendall(LINE)
    wait_until(lambda: millrace.output)
    reset(sender)
    millrace.expect("has gone")
    millrace.finish(signal=SIGTERM)


@either_way
def test_clients_that_wait_for_a_descriptor_degrade_health_and_are_read_at_the_stop(
    start, client, guard
):
    millrace = start(f"--in {BOUND} {METRICS}", preexec_fn=guard)
    client(*ports(millrace)).sendall(b"first\n")
    wait_until(lambda: millrace.output)
    with socket.create_connection(tuple(address(millrace).split(":"))) as spare:
        assert get(millrace, "/healthz")[0] == 200  # so the spare has been accepted too
        allow_descriptors(millrace, 2)
        for line in numbered(50):
            client(*ports(millrace)).sendall(line + b"\n")
        millrace.expect("further clients have to wait")
        spare.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 503 " in spare.recv(4096)
    millrace.finish(signal=SIGTERM)
    assert sorted(split(millrace.output)) == sorted([b"first", *numbered(50)])


def test_a_source_that_cannot_connect_is_unhealthy_until_it_can(start, server, own):
    millrace = start(f"--in tcp:{spell(server.getsockname())} {METRICS}")
    millrace.expect("cannot connect yet")
    code, text = get(millrace, "/healthz")
    assert code == 503 and "Connection refused" in text
    server.listen()
    own(server.accept()[0]).sendall(LINE)
    wait_until(lambda: millrace.output)
    assert get(millrace, "/healthz")[0] == 200
    millrace.finish(signal=SIGTERM)


# ---- Both ----


def test_peers_are_counted_and_kept_alive_while_the_run_is_idle(start, client):
    def await_peers(source, sink):
        await_status(
            millrace,
            lambda now: (now["sources"][0]["peers"], now["sinks"][0]["peers"]) == (source, sink),
        )

    millrace = start(f"--in {BOUND} --out {BOUND} {METRICS}")
    out, port = ports(millrace)
    peers = [client(port), client(out), client(out)]
    await_peers(1, 2)
    for each in peers:
        kind, seconds = far_timer(each)
        assert kind == KEEP_ALIVE_TIMER and seconds <= 10
    peers[0].close()
    peers[1].close()
    await_peers(0, 1)
    millrace.finish(signal=SIGTERM)


# ---- The sink ----


def test_nothing_counts_as_sent_before_a_peer_has_it(start, client):
    millrace = start(f"--out {BOUND} {METRICS}")
    millrace.feed(LINE * 3)
    millrace.expect("stalled: no client")
    assert await_status(millrace, lambda now: now["passed"] == 3)["sinks"][0]["sent"] == 0
    assert receive(client(*ports(millrace)), 3 * len(LINE)) == LINE * 3
    await_status(millrace, lambda now: now["sinks"][0]["sent"] == 3)


@either_way
def test_what_clients_die_without_is_lost_and_counted_once(start, client, guard):
    text = large_text()
    millrace = start(f"--in lines:text --out {BOUND},clients=3,queue=64MiB", preexec_fn=guard)
    doomed = [client(*ports(millrace), is_narrow=True) for _ in range(2)]
    assert receive(client(*ports(millrace)), len(text)) == text
    wait_until(lambda: all(map(is_window_closed, doomed)))
    for each in doomed:
        each.close()
    sink = millrace.wait(status=1)["sinks"][0]
    assert 1500 < sink["lost"] == 1600 - sink["sent"]
    assert "went before it had read everything" in millrace.notes


@pytest.mark.parametrize(("option", "status"), [("", 1), (",lossy", 0)])
def test_a_peer_that_closes_with_messages_unread_is_a_loss(start, client, option, status):
    millrace = start(f"--out {BOUND}{option}")
    with client(*ports(millrace)) as careless:
        millrace.feed(LINE)
        careless.recv(1)
    millrace.finish(status=status)


def test_a_client_that_leaves_having_read_everything_is_no_loss(start, client):
    millrace = start(f"--out {BOUND},clients=2")
    stayer = client(*ports(millrace))
    with client(*ports(millrace)) as leaver:
        millrace.feed(LINE)
        assert receive(leaver, len(LINE)) == LINE
    assert millrace.finish(LINE)["sinks"][0]["sent"] == 2
    assert receive_all(stayer) == LINE * 2


def test_a_client_that_is_still_behind_at_the_deadline_is_a_loss(start, client):
    millrace = start(f"--out {BOUND},clients=2,queue=64MiB --stop-timeout 300ms")
    deaf, good = client(*ports(millrace), is_narrow=True), client(*ports(millrace))
    millrace.feed(large_text())
    receive(good, 16_000_000)
    assert millrace.finish(signal=SIGTERM, status=1)["sinks"][0]["lost"] > 1500
    with pytest.raises(ConnectionResetError):
        receive_all(deaf)


@either_way
@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_sink_that_drops_ends_on_a_whole_line(start, client, guard, policy):
    arguments = f"--out {BOUND},full={policy},clients=1 --stop-timeout 1s {METRICS}"
    millrace = start(arguments, preexec_fn=guard)
    deaf = client(*ports(millrace), is_narrow=True)
    lines = numbered(12, 300_001)
    feed_through(millrace, lines)
    sink = millrace.finish()["sinks"][0]
    text = receive_all(deaf)
    assert text.endswith(b"\n") and set(split(text)) <= set(lines)
    assert len(split(text)) == sink["sent"] and sink["dropped"] > 0


def test_under_full_latest_a_late_client_gets_only_the_newest(start, client):
    millrace = start(f"--out {BOUND},full=latest {METRICS}")
    millrace.feed(join(numbered(100)))
    await_status(millrace, lambda now: now["sinks"][0]["shed"] == 99)
    late = client(*ports(millrace))
    millrace.finish()
    assert receive_all(late) == join(numbered(100)[-1:])


def test_clients_that_miss_messages_for_want_of_a_descriptor_are_a_loss(start, client):
    millrace = start(f"--out {BOUND}")
    first = client(*ports(millrace))
    millrace.feed(LINE)
    assert receive(first, len(LINE)) == LINE
    allow_descriptors(millrace, 1)
    for _ in range(30):
        client(*ports(millrace))
    millrace.expect("further clients have to wait")
    millrace.finish(LINE, status=1)
    assert "clients missed messages while they waited to be accepted" in millrace.notes
