"""The three branches of examples/packets, against tshark and the traffic as it was made."""

import json
import os
import random
import shlex
import struct
import subprocess
from collections import Counter
from ipaddress import ip_address
from pathlib import Path

import pytest

import packet_kit as kit
from harness import DATA, EXAMPLES, MILLRACE, PATIENCE_S
from packet_kit import ICMP, ICMPV6, TCP, UDP, frame, ip, tcp, udp

SCRIPT = EXAMPLES.parent / "packets/run"
CLIENT_MAC, SERVER_MAC = b"\2CCCCC", b"\2SSSSS"


def dns(flags):
    return struct.pack(">6H", 7, flags, 1, 0, 0, 0) + b"\7example\0\0\1\0\1"


def echo(source, destination, body, *, is_reply=False, hops=64):
    if ":" in source:
        protocol, kind = ICMPV6, 129 if is_reply else 128
        covered = ip_address(source).packed + ip_address(destination).packed
        covered += struct.pack(">2I", 4 + len(body), ICMPV6)
    else:
        protocol, kind, covered = ICMP, 0 if is_reply else 8, b""
    head = bytes([kind, 0])
    message = head + kit.checksum(covered + head + body) + body
    return ip(source, destination, protocol, message, hops=hops)


class Traffic:
    """Seeded frames, with the counts and the replies that they should give."""

    def __init__(self):
        self.rng = random.Random(1)
        self.frames, self.replies, self.counts = [], [], Counter()
        for port in range(30000, 31500):
            ends = self.rng.choice([("192.0.2.1", "192.0.2.9"), ("2001:db8::1", "2001:db8::9")])
            self.tags = self.rng.choice([(), (), (0x8100,)])
            self.rng.choice([self.add_udp, self.add_tcp, self.add_ping, self.add_rest])(ends, port)

    def frame(self, datagram, macs=SERVER_MAC + CLIENT_MAC):
        return frame(datagram, tags=self.tags, macs=macs).ljust(60, b"\0")

    def add_udp(self, ends, port):
        name, datagram = self.rng.choice(
            [
                ("dns_queries", udp(port, 53, dns(0x0100))),
                ("dns_responses", udp(53, port, dns(0x8180))),
                ("neither", udp(port, 9, b"no name in here")),
                ("neither", udp(port, 53, b"")),
            ]
        )
        self.frames.append(self.frame(ip(*ends, UDP, datagram)))
        self.counts.update(["udp_packets", name])

    def add_tcp(self, ends, port):
        options = b"\1" * self.rng.choice([0, 12])
        name, *segment = self.rng.choice(
            [
                ("http_requests", port, 80, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"),
                ("http_requests", port, 8080, b"POST /a HTTP/1.0\r\nContent-Length: 0\r\n\r\n"),
                ("http_responses", 80, port, b"HTTP/1.1 204 No Content\r\n\r\n"),
                ("neither", port, 9, b"GETTING on"),
                ("neither", port, 80, b""),
            ]
        )
        self.frames.append(self.frame(ip(*ends, TCP, tcp(*segment, options=options))))
        self.counts.update(["tcp_packets", name])

    def add_ping(self, ends, port):
        body = struct.pack(">2H", port, 1) + self.rng.randbytes(self.rng.choice([0, 1, 56, 1399]))
        self.frames.append(self.frame(echo(*ends, body, hops=9)))
        reply = echo(*ends[::-1], body, is_reply=True)
        self.replies.append(self.frame(reply, CLIENT_MAC + SERVER_MAC))

    def add_rest(self, ends, _):
        """Nothing here is counted or answered."""
        request = echo(*ends, b"ping" * 9)
        choices = [
            self.frame(echo(*ends, b"pong", is_reply=True)),
            self.frame(request[:-1] + b"!"),
            self.frame(request, b"\xff" * 6 + CLIENT_MAC),
            self.frame(request)[:-4],
            frame(bytes(28), ethertype=0x0806),
        ]
        self.frames.append(self.rng.choice(choices))


@pytest.fixture(scope="module")
def traffic():
    return Traffic()


@pytest.fixture(autouse=True)
def compile_once(scratch, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MILLRACE_CACHE", str(tmp_path_factory.getbasetemp() / "packet-stages"))


def check_outputs(traffic):
    counts = json.loads(Path("dns.json").read_text()) | json.loads(Path("http.json").read_text())
    assert counts == {name: count for name, count in traffic.counts.items() if name != "neither"}
    replies = kit.read_capture(Path("replies.pcap").read_bytes())
    assert [packet.data for _, _, packet in replies] == traffic.replies
    return counts


def check_with_tshark(counts, reply_count):
    fields = {
        "udp_packets": "udp.length",
        "dns_queries": "dns.qry.name",
        "dns_responses": "dns.flags.rcode",
        "tcp_packets": "tcp.len",
        "http_requests": "http.request",
        "http_responses": "http.response",
    }
    rows = kit.tshark(Path("in").read_bytes(), fields.values())
    seen = {name: sum(row[field] != "" for row in rows) for name, field in fields.items()}
    seen["dns_queries"] -= seen["dns_responses"]  # which repeat the question
    assert counts == seen

    fields = ["ip.checksum.status", "icmp.type", "icmp.checksum.status"]
    fields += ["icmpv6.type", "icmpv6.checksum.status"]
    rows = kit.tshark(Path("replies.pcap").read_bytes(), fields, "-oip.check_checksum:TRUE")
    assert len(rows) == reply_count
    good = {("1", "0", "1", "", ""), ("", "", "", "129", "1")}
    assert {tuple(row.values()) for row in rows} == good


def test_three_branches_count_and_answer(start, traffic):
    Path("in").write_bytes(kit.pcap(kit.stamp(traffic.frames)))
    arguments = f"--in pcap:in {kit.CROWDED}"
    for name, test, sink in [
        ("udp", "udp", "lines:dns.json"),
        ("tcp", "tcp", "lines:http.json"),
        ("icmp", "icmp or icmp6", "pcap:replies.pcap"),
    ]:
        arguments += f" --branch 'bpf:{test} or (vlan and ({test}))'"
        arguments += f" --stage custom:{shlex.quote(str(EXAMPLES))}/{name}.c --out {sink}"
    assert start(arguments).process.wait(PATIENCE_S) == 0
    check_with_tshark(check_outputs(traffic), len(traffic.replies))


def run_script(backend, source):
    command = [SCRIPT, source, "--backend", backend]
    subprocess.run(command, env=os.environ | {"MILLRACE": MILLRACE}, check=True, timeout=PATIENCE_S)


def test_script_does_the_same_and_takes_other_link_types(backend, traffic):
    Path("in").write_bytes(kit.pcap(kit.stamp(traffic.frames)))
    run_script(backend, "pcap:in")
    check_outputs(traffic)
    cooked = DATA / "resp_1_benchmark.pcap"
    if not cooked.exists():
        pytest.skip(f"there is no {cooked}; set MILLRACE_TEST_DATA")
    run_script(backend, f"pcap:{cooked}")
    segments = [row for row in kit.tshark(cooked.read_bytes(), ["tcp.len"]) if row["tcp.len"]]
    assert json.loads(Path("http.json").read_text())["tcp_packets"] == len(segments) > 0
