"""The option sender of the sources udp: and tcp:, and what match makes of it."""

import socket
from pathlib import Path
from signal import SIGHUP, SIGTERM

import pytest

import network
import tcp_kit
from harness import numbered, run
from network import either_way, family_of, ports, require_ipv6, spell
from recordings import decode
from tcp_kit import FRAMINGS, LOOPBACK

own, client, server = network.own, tcp_kit.client, tcp_kit.server
UDP_SEGMENT = 103


@pytest.fixture
def udp(own):
    def udp(port, host=LOOPBACK):
        each = own(socket.socket(family_of(host), socket.SOCK_DGRAM))
        each.connect((host, port))
        return each

    return udp


def name_of(connection):
    return spell(connection.getsockname()).encode()


def by_sender(millrace):
    millrace.finish(signal=SIGTERM)
    found = {}
    for message in decode(Path("out").read_bytes()):
        sender, text = message.parts
        found.setdefault(sender, []).append(text)
    return found


@either_way
@pytest.mark.parametrize(
    ("address", "host", "options"),
    [
        (LOOPBACK, LOOPBACK, ""),
        ("[::1]", "::1", ",gro"),
        (f"[::ffff:{LOOPBACK}]", LOOPBACK, ",gro,threads=3"),
    ],
    ids=["ipv4", "ipv6", "mapped"],
)
def test_each_datagram_has_its_sender(start, udp, guard, address, host, options):
    if "[" in address:
        require_ipv6()
    millrace = start(f"--in udp:{address}:0,sender{options} --out record:out", preexec_fn=guard)
    senders = [udp(*ports(millrace), host) for _ in range(5)]
    texts, train = [b"", b"one", b"." * 2000], numbered(60)
    for text in texts:
        for each in senders:
            each.send(text)
    for each in senders if options else []:
        each.setsockopt(socket.SOL_UDP, UDP_SEGMENT, len(train[0]))
        each.send(b"".join(train))
    expected = texts + train * bool(options)
    assert by_sender(millrace) == {name_of(each): expected for each in senders}


@pytest.mark.parametrize(
    ("frame", "address", "host"),
    [
        ("lines", LOOPBACK, LOOPBACK),
        ("u32be", "[::1]", "::1"),
        ("syslog", f"[::ffff:{LOOPBACK}]", LOOPBACK),
    ],
)
def test_each_frame_has_its_sender(start, client, frame, address, host):
    if "[" in address:
        require_ipv6()
    millrace = start(f"--in tcp:{address}:0,bind,frame={frame},sender --out record:out")
    clients = [client(*ports(millrace), host) for _ in range(2)]
    expected = {name_of(each): numbered(600) for each in clients}
    for each in clients:
        each.sendall(FRAMINGS[frame](numbered(600)))
        each.close()
    assert by_sender(millrace) == expected


def test_raw_bytes_from_a_server_have_its_address(start, server):
    server.listen()
    millrace = start(f"--in tcp:{spell(server.getsockname())},frame=raw,sender --out record:out")
    with server.accept()[0] as connection:
        connection.sendall(b"x")
        assert by_sender(millrace) == {name_of(server): [b"x"]}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [b"text", b"from 127.0.0.1"]),
        (",invert", [b"other"]),
        (",part=0", [b"text", b"other", b"from 127.0.0.1"]),
        (",skip_parts=0,invert", []),
        (",ids --out lines:-,part=0", [b"2", b"1"]),
    ],
)
def test_match_searches_the_address_only_if_asked(start, udp, options, expected):
    """That holds after an update too."""
    Path("rules").write_text("127.0.0.1\ntext\n")
    millrace = start(f"--in udp:{LOOPBACK}:0,sender --stage match:rules{options}")
    if options == ",invert":
        millrace.process.send_signal(SIGHUP)
        millrace.expect("updated")
    sender = udp(*ports(millrace))
    for text in (b"text", b"other", b"from 127.0.0.1"):
        sender.send(text)
    millrace.finish(signal=SIGTERM)
    assert millrace.output.splitlines() == expected


def test_match_asks_what_to_search_if_only_some_sources_keep_the_sender():
    Path("rules").write_text("text\n")
    sources = ["--in", f"udp:{LOOPBACK}:0,sender", "--in", "lines:-"]
    done = run("run", "--backend", "cpu", *sources, "--stage", "match:rules")
    assert done.returncode == 2 and b"add part=-1" in done.stderr
