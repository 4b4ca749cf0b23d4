"""The source and the sink tcp:HOST:PORT, with io_uring and without."""

import os
import random
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import zmq

import network
import tcp_kit
from harness import join, numbered, run, split
from network import either_way, ports, ring_count, spell, wait_until
from tcp_kit import (
    BOUND,
    FRAMINGS,
    LOOPBACK,
    each_framing,
    is_window_closed,
    large_text,
    receive,
    receive_all,
    reset,
    u32be,
)
from watching import METRICS, await_status, feed_through

own = network.own
client, server = tcp_kit.client, tcp_kit.server


@either_way
@each_framing
def test_frames_pass_unchanged_however_they_are_cut(start, client, peer, guard, frame):
    rng, spec = random.Random(1), f"{BOUND},frame={frame}"
    sizes = [0, 1, 0, 3, 65532, 65536, 3_000_000] + [rng.randrange(300) for _ in range(2000)]
    messages = [rng.randbytes(size) for size in sizes]
    if frame == "lines":
        messages = [message.replace(b"\n", b"\r") for message in messages]
    millrace = start(f"--in {spec} --out {spec} --out push:ipc://out,bind,hwm=0", preexec_fn=guard)
    witness = peer(zmq.PULL, connect="ipc://out")
    receiver, sender = (client(port, is_narrow=True) for port in ports(millrace))
    stream, at = FRAMINGS[frame](messages), 0
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receive, receiver, len(stream))
        while at < len(stream):
            at += sender.send(stream[at : at + (rng.choice([1, 2, 700, 9000]) if at > 20 else 1)])
    assert received.result() == stream
    assert [witness.recv() for _ in messages] == messages
    assert millrace.finish(signal=SIGTERM)["sinks"][0]["sent"] == len(messages)
    assert receiver.recv(1) == b""


@pytest.mark.parametrize(
    ("call", "rings"), [(None, 2), (network.IO_URING_ENTER, 0)], ids=["whole", "no entry"]
)
def test_io_uring_is_used_where_the_kernel_allows(start, client, call, rings):
    network.require_io_uring()
    millrace = start(f"--in {BOUND} --out {BOUND}", preexec_fn=call and network.forbid(call))
    receiver, sender = map(client, ports(millrace))
    sender.sendall(b"lone\n")
    assert receive(receiver, 5) == b"lone\n"
    assert ring_count(millrace) == rings


def test_real_logs_pass_from_run_to_run(start, real_logs):
    receiver = start(f"--in {BOUND}")
    Path("logs").write_bytes(real_logs)
    sink = f"tcp:{LOOPBACK}:{ports(receiver)[0]}"
    assert run("run", "--backend", "cpu", "--in", "lines:logs", "--out", sink).returncode == 0
    receiver.finish(signal=SIGTERM)
    assert receiver.output == real_logs


def test_ipv6_and_names(start, client, server, own):
    network.require_ipv6()
    server.listen()
    millrace = start(f"--in tcp:[::1]:0,bind --out tcp:localhost:{server.getsockname()[1]}")
    client(*ports(millrace), "::1").sendall(b"six\n")
    assert receive(own(server.accept()[0]), 4) == b"six\n"


@pytest.mark.parametrize(
    ("flag", "spec", "words"),
    [
        ("--in", "tcp://127.0.0.1:5000", "is not HOST:PORT"),
        ("--in", "tcp:*:5000", "add ,bind"),
        ("--in", "tcp:127.0.0.1:0", "outside 1 to 65535"),
        ("--in", f"{BOUND},frame=u16", "not one of lines|u32be|syslog|raw"),
        ("--out", "tcp:127.0.0.1:http", "not a whole number"),
        ("--out", "tcp:127.0.0.1:5000,clients=2", "only one peer"),
        ("--out", "tcp:{taken},bind", "Address already in use"),
    ],
)
def test_a_wrong_spec_is_named_before_any_output_is_touched(server, flag, spec, words):
    spec = spec.format(taken=spell(server.getsockname()))
    done = run("run", "--backend", "cpu", "--out", "lines:out", flag, spec)
    assert done.returncode == 2 and words in done.stderr.decode()
    assert not Path("out").exists()


# ---- The source ----


@either_way
def test_many_clients_merge_each_in_its_own_order(start, client, guard):
    millrace = start(f"--in {BOUND}", preexec_fn=guard)
    clients = [client(*ports(millrace)) for _ in range(600)]
    for piece in (b"%03d fir", b"st\n%03d second\n"):
        for index, each in enumerate(clients):
            each.sendall(piece % index)
    millrace.finish(signal=SIGTERM)
    by_client = sorted(split(millrace.output), key=lambda line: line[:3])
    assert by_client == [
        b"%03d %s" % (i, word) for i in range(600) for word in (b"first", b"second")
    ]


@either_way
def test_wrong_clients_are_named_and_stall_nobody(start, client, guard):
    millrace = start(f"--in {BOUND},frame=u32be --max-message 1KiB", preexec_fn=guard)
    _silent, giant, stuck, leaver, wordy, good = (client(*ports(millrace)) for _ in range(6))
    giant.sendall(b"\xff\xff\xff\xffand on")
    stuck.sendall(b"\0\0")
    leaver.sendall(u32be([b"whole", b"only half"])[:-5])
    names = [spell(each.getsockname()) for each in (giant, stuck, leaver, wordy)]
    leaver.close()
    wordy.sendall(u32be([b"x" * 100_000, b"in step"]))
    good.sendall(u32be([b"good"]))
    wait_until(lambda: sorted(split(millrace.output)) == [b"good", b"in step", b"whole"])
    assert millrace.finish(signal=SIGTERM, status=1)["refused"] == 4
    for words in (
        "frame 1 from {0}: its length of 4294967295 bytes is over the limit of 1024",
        "frame 1 from {1}: it was cut off after 2 bytes: the run stopped",
        "frame 2 from {2}: it was cut off after 8 bytes: it closed the connection",
        "frame 1 from {3}: its length of 100000 bytes",
    ):
        assert words.format(*names) in millrace.notes


@either_way
def test_a_last_line_needs_no_newline_unless_the_connection_breaks(start, client, guard):
    millrace = start(f"--in {BOUND} --max-message 1KiB", preexec_fn=guard)
    orderly, broken = client(*ports(millrace)), client(*ports(millrace))
    orderly.sendall(b"x" * 200_000 + b"\ncr\r\n\nlast")
    orderly.close()
    wait_until(lambda: millrace.output == b"cr\r\n\nlast\n")
    broken.sendall(b"whole\nhal")
    wait_until(lambda: millrace.output.endswith(b"whole\n"))
    reset(broken)
    millrace.expect("it was cut off after 3 bytes: Connection reset by peer")
    assert millrace.finish(signal=SIGTERM, status=1)["refused"] == 2
    assert re.search(r"line 1 from \S+ it is over the limit of 1024 bytes", millrace.notes)


@each_framing
def test_unfinished_frames_cannot_hold_more_than_the_memory_option(start, client, frame):
    millrace = start(f"--in {BOUND},frame={frame} --max-message 1MiB --memory 4MiB")
    stream = FRAMINGS[frame]([b"x" * 1_000_000, b"next"])
    hoarders = [client(*ports(millrace)) for _ in range(6)]
    for each in hoarders:
        each.sendall(stream[:999_000])
    millrace.expect("and it is the largest; raise the memory option (2 so far)")
    for done, each in enumerate(hoarders, 1):
        each.sendall(stream[999_000:])
        wait_until(lambda done=done: millrace.output.count(b"next\n") == done)
    summary = millrace.finish(signal=SIGTERM, status=1)
    assert sorted(split(millrace.output)) == [b"next"] * 6 + [b"x" * 1_000_000] * 4
    assert summary["refused"] == 2


def source_sleeps(millrace):
    """How often the source's thread has gone to sleep. One that spins does not."""
    for task in Path(f"/proc/{millrace.process.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the cpu back end's come and go
            status = (task / "status").read_text()
            if "mr-source" in status:
                return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.M)[1])
    pytest.skip("the kernel does not name threads")


@either_way
def test_clients_past_the_descriptor_limit_wait_their_turn(start, client, guard):
    millrace = start(f"--in {BOUND}", preexec_fn=guard)
    pid, first = millrace.process.pid, client(*ports(millrace))
    first.sendall(b"first\n")
    wait_until(lambda: millrace.output)
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    room = max(map(int, os.listdir(f"/proc/{pid}/fd"))) + 3
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (room, limits[1]))
    clients = [client(*ports(millrace)) for _ in range(50)]
    millrace.expect("further clients have to wait: Too many open files; raise the limit")
    first.sendall(b"still served\n")
    wait_until(lambda: millrace.output == b"first\nstill served\n")
    sleeps = source_sleeps(millrace)
    wait_until(lambda: source_sleeps(millrace) > sleeps + 1)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    for each in clients:
        each.sendall(b"late\n")
    wait_until(lambda: millrace.output.count(b"late\n") == 50)
    millrace.finish(signal=SIGTERM)


@either_way
def test_the_source_connects_again_and_starts_a_fresh_frame(start, server, own, guard):
    millrace = start(f"--in tcp:{spell(server.getsockname())},frame=u32be", preexec_fn=guard)
    server.listen()
    with own(server.accept()[0]) as first:
        first.sendall(u32be([b"one", b"cut"])[:-1])
    own(server.accept()[0]).sendall(u32be([b"two"]))
    assert millrace.finish(signal=SIGTERM, status=1)["refused"] == 1
    assert millrace.output == b"one\ntwo\n"
    assert "has gone: it closed the connection; connecting again" in millrace.notes


# ---- The sink ----


@either_way
def test_every_client_gets_every_message(start, client, guard):
    text = join(numbered(30_000, 50))
    Path("text").write_bytes(text)
    millrace = start(f"--in lines:text --out {BOUND},clients=4", preexec_fn=guard)
    clients = [client(*ports(millrace)) for _ in range(4)]
    clients[0].shutdown(socket.SHUT_WR)
    clients[1].sendall(b"chatter" * 1000)
    assert [receive_all(each) == text for each in clients] == [True] * 4
    assert millrace.wait()["sinks"][0]["sent"] == 30_000


@either_way
def test_a_lossy_sink_cuts_off_a_client_that_never_reads(start, client, guard):
    text = large_text()
    millrace = start(f"--in lines:text --out {BOUND},clients=2,lossy,queue=1MiB", preexec_fn=guard)
    deaf, good = client(*ports(millrace), is_narrow=True), client(*ports(millrace))
    assert receive_all(good) == text
    assert millrace.wait()["sinks"][0]["sent"] == 1600
    assert re.search(rf"cut off {spell(deaf.getsockname())}, .* raise queue=", millrace.notes)
    with pytest.raises(ConnectionResetError):
        receive_all(deaf)


@either_way
def test_a_lossy_sink_does_not_wait_for_a_straggler_at_the_end(start, client, guard):
    text = large_text()
    sink = f"{BOUND},clients=2,lossy"
    millrace = start(f"--out {sink} --stop-timeout 1s {METRICS}", preexec_fn=guard)
    _deaf, good = client(*ports(millrace), is_narrow=True), client(*ports(millrace))
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receive_all, good)
        millrace.feed(text)
        await_status(millrace, lambda now: now["sinks"][0]["sent"] == 1600)  # so only one straggles
        millrace.finish()
    assert received.result() == text
    assert re.search(r"which was 15\d\d messages behind; the run has ended", millrace.notes)


@pytest.mark.parametrize("option", ["", ",queue=0"])
def test_the_slowest_client_sets_the_pace(start, client, option):
    text = large_text()
    millrace = start(f"--in lines:text --out {BOUND},clients=2{option}")
    slow, quick = client(*ports(millrace), is_narrow=True), client(*ports(millrace))
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receive_all, quick)
        wait_until(lambda: is_window_closed(slow))
        assert not received.done()
        assert receive_all(slow) == received.result() == text
    assert millrace.wait()["sinks"][0]["sent"] == 1600


@pytest.mark.parametrize("policy", ["drop", "latest"])
def test_a_sink_that_may_drop_keeps_frames_whole_and_holds_up_no_other(start, client, policy):
    text = large_text()
    millrace = start(f"--out {BOUND},full={policy} --out lines:-")
    slow = client(*ports(millrace), is_narrow=True)
    millrace.feed(text)
    wait_until(lambda: Path("stdout").stat().st_size == len(text))
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receive_all, slow)
        sink = millrace.finish()["sinks"][0]
    lines, all_lines = split(received.result()), split(text)
    assert (len(lines), sink["lost"]) == (sink["sent"], 0) and sink["dropped"] > 0
    assert lines == sorted(set(lines) & set(all_lines), key=lambda line: int(line.rstrip(b".")))
    assert policy == "drop" or lines[-1] == all_lines[-1]


@either_way
def test_a_client_that_has_left_takes_no_messages_with_it(start, client, guard):
    millrace = start(f"--out {BOUND}", preexec_fn=guard)
    client(*ports(millrace)).close()
    millrace.feed(b"held\n")
    millrace.expect("has gone")
    late = client(*ports(millrace))
    millrace.finish(b"and more\n")
    assert receive_all(late) == b"held\nand more\n"


@either_way
def test_the_sink_waits_for_its_server_and_loses_nothing_to_a_restart(start, server, own, guard):
    millrace = start(f"--out tcp:{spell(server.getsockname())}", preexec_fn=guard)
    millrace.feed(b"early\n")
    server.listen()
    with own(server.accept()[0]) as first:
        assert receive(first, 6) == b"early\n"
    assert millrace.finish(b"two\nthree\n")["sinks"][0]["sent"] == 3
    assert receive_all(own(server.accept()[0])) == b"two\nthree\n"


@either_way
def test_a_frame_that_a_disconnect_cut_is_sent_again_whole(start, server, own, guard):
    stream = u32be([b"small", b"L" * 12_000_000, b"last"])
    Path("text").write_bytes(join([b"small", b"L" * 12_000_000, b"last"]))
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    server.listen()
    sink = f"tcp:{spell(server.getsockname())},frame=u32be"
    millrace = start(f"--in lines:text --out {sink}", preexec_fn=guard)
    with own(server.accept()[0]) as first:
        assert receive(first, 1_000_000) == stream[:1_000_000]
        first.recv(1, socket.MSG_PEEK)
    assert receive_all(own(server.accept()[0])) == stream[9:]
    assert millrace.wait(status=1)["sinks"][0]["sent"] == 3
    assert "went before it had read everything: Connection reset by peer" in millrace.notes


def test_a_server_that_answers_does_not_stall_the_sink(start, server, own):
    text = large_text()
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    server.listen()
    millrace = start(f"--in lines:text --out tcp:{spell(server.getsockname())}")
    connection, echoed = own(server.accept()[0]), 12_000_000
    for at in range(0, echoed, 100_000):
        piece = receive(connection, 100_000)
        assert piece == text[at : at + 100_000]
        connection.sendall(piece)
    assert receive(connection, len(text) - echoed) == text[echoed:]
    assert millrace.wait()["sinks"][0]["sent"] == 1600


@either_way
def test_an_abort_counts_as_sent_only_what_has_arrived(start, client, guard):
    text = large_text()
    millrace = start(f"--in lines:text --out {BOUND}", preexec_fn=guard)
    deaf = client(*ports(millrace), is_narrow=True)
    assert receive(deaf, 10_000) == text[:10_000]
    wait_until(lambda: is_window_closed(deaf))
    millrace.process.send_signal(SIGTERM)
    millrace.expect("draining")
    sink = millrace.finish(signal=SIGINT, status=1)["sinks"][0]
    assert sink["sent"] <= 15 and sink["lost"] > 0


def test_the_sink_keeps_trying_its_server_before_any_message(start, server, own):
    millrace = start(f"--out tcp:{spell(server.getsockname())}")
    millrace.expect("cannot connect yet")
    server.listen()
    connection = own(server.accept()[0])
    millrace.finish()
    assert connection.recv(1) == b""


def test_a_missing_server_is_named_and_waited_for_until_the_deadline(start, server):
    millrace = start(f"--out tcp:{spell(server.getsockname())} --stop-timeout 200ms {METRICS}")
    feed_through(millrace, [b"a", b"b"])
    sink = millrace.finish(status=1)["sinks"][0]
    assert (sink["sent"], sink["lost"]) == (0, 2)
    assert "cannot connect yet: Connection refused; add ,bind" in millrace.notes


def test_the_sink_sends_the_part_it_is_given(start, client, peer):
    millrace = start(f"--in pull:ipc://in,bind --out {BOUND},part=0")
    receiver = client(*ports(millrace))
    peer(zmq.PUSH, connect="ipc://in").send_multipart([b"topic", b"body"])
    assert receive(receiver, 6) == b"topic\n"
