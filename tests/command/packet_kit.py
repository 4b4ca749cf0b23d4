"""Builds packets and captures, and runs tcpdump and tshark, for the tests of packet stages."""

import gzip
import shutil
import struct
import subprocess
from ipaddress import ip_address
from typing import NamedTuple

import pytest

from harness import DATA, PATIENCE_S

NULL, ETHERNET, RAW, LOOP, SLL, IPV4, IPV6, SLL2 = 0, 1, 101, 108, 113, 228, 229, 276
PPP, PPP_SERIAL, PPPOE, CISCO_HDLC = 9, 50, 51, 104
ICMP, TCP, UDP, FRAGMENT, AUTHENTICATION, ICMPV6, SCTP = 1, 6, 17, 44, 51, 58, 132
HOP_BY_HOP, ROUTING, DESTINATION_OPTIONS = 0, 43, 60

SECTION = 0x0A0D0D0A
EPOCH_NS = 1_700_000_000 * 10**9
CROWDED = "--blocks 3 --cpu-width 1 --lease 1ms"
WIDE = "--blocks 3 --cpu-width 4 --lease 1ms"  # slow on a busy host, for a stage that runs on warps


class Packet(NamedTuple):
    time_ns: int
    data: bytes
    length: int


def checksum(data):
    total = sum(struct.unpack(f">{(len(data) + 1) // 2}H", data + bytes(len(data) % 2)))
    return struct.pack(">H", 0xFFFF - (total % 0xFFFF or 0xFFFF))


def udp(source_port, destination_port, payload=b""):
    return struct.pack(">4H", source_port, destination_port, 8 + len(payload), 0) + payload


def tcp(source_port, destination_port, payload=b"", *, flags=0x18, options=b""):
    offset = 5 + len(options) // 4 << 4
    header = struct.pack(">2H2I2B3H", source_port, destination_port, 1, 1, offset, flags, 999, 0, 0)
    return header + options + payload


def ipv4(source, destination, protocol, payload, *, number=1, fragment=0, options=b"", hops=64):
    size = 20 + len(options)
    head = struct.pack(
        ">2B3H2B", 0x40 + size // 4, 0, size + len(payload), number, fragment, hops, protocol
    )
    tail = ip_address(source).packed + ip_address(destination).packed + options
    return head + checksum(head + tail) + tail + payload


def ipv6(source, destination, protocol, payload, *, hops=64):
    header = struct.pack(">IH2B", 6 << 28, len(payload), protocol, hops)
    return header + ip_address(source).packed + ip_address(destination).packed + payload


def ip(source, *rest, **options):
    return (ipv4 if ip_address(source).version == 4 else ipv6)(source, *rest, **options)


def extend(kinds, protocol, payload):
    """Puts IPv6 extension headers before a payload, and returns the new protocol and payload."""
    for kind in reversed(kinds):
        length = 2 if kind == AUTHENTICATION else 1
        body = bytes([253, 0] if kind == ROUTING else [1, 12]).ljust(14, b"\0")
        protocol, payload = kind, bytes([protocol, length]) + body + payload
    return protocol, payload


def fragments(source, destination, protocol, payload, number, size=64):
    for at in range(0, len(payload), size):
        piece, more = payload[at : at + size], at + size < len(payload)
        if ip_address(source).version == 4:
            field = more << 13 | at // 8
            yield ipv4(source, destination, protocol, piece, number=number, fragment=field)
        else:
            header = struct.pack(">BxHI", protocol, at | more, number)
            yield ipv6(source, destination, FRAGMENT, header + piece)


def frame(datagram, link=ETHERNET, *, tags=(), order="<", ethertype=None, macs=b"\2AAAAA\2BBBBB"):
    is_ipv4 = datagram[0] >> 4 == 4
    if link in (NULL, LOOP):
        return struct.pack((order if link == NULL else ">") + "I", 2 if is_ipv4 else 30) + datagram
    types = b"".join(struct.pack(">2H", tag, 7) for tag in tags)
    types += struct.pack(">H", ethertype or (0x0800 if is_ipv4 else 0x86DD))
    return {
        ETHERNET: macs + types,
        SLL: struct.pack(">3H8s", 4, 1, 6, macs[:6]) + types,
        SLL2: types[:2] + struct.pack(">2xIH2B8s", 2, 1, 0, 6, macs[:6]) + types[2:],
    }.get(link, b"") + datagram


def stamp(frames):
    return [Packet(EPOCH_NS + 1001 * i, data, len(data)) for i, data in enumerate(frames)]


def pcap(packets, link=ETHERNET, order="<"):
    records = (
        struct.pack(order + "4I", *divmod(time_ns, 10**9), len(data), length) + data
        for time_ns, data, length in packets
    )
    header = struct.pack(order + "I2H4I", 0xA1B23C4D, 2, 4, 0, 0, 262144, link)
    return header + b"".join(records)


def pcapng(groups):
    """A section for each (link type, byte order): packets."""

    def block(order, kind, body):
        body += bytes(-len(body) % 4)
        size = struct.pack(order + "I", len(body) + 12)
        return struct.pack(order + "I", kind) + size + body + size

    blocks = []
    for (link, order), packets in groups.items():
        blocks.append(block(order, SECTION, struct.pack(order + "I2Hq", 0x1A2B3C4D, 1, 0, -1)))
        blocks.append(block(order, 1, struct.pack(order + "H6x2HB7x", link, 9, 1, 9)))  # in ns
        for time_ns, data, length in packets:
            header = struct.pack(order + "5I", 0, *divmod(time_ns, 2**32), len(data), length)
            blocks.append(block(order, 6, header + data))
    return b"".join(blocks)


def read_pcap(data):
    order = ">" if data[:2] == b"\xa1\xb2" else "<"
    link, at = *struct.unpack_from(order + "I", data, 20), 24
    while at < len(data):
        size, length = struct.unpack_from(order + "2I", data, at + 8)
        at += 16 + size
        yield link, order, Packet(EPOCH_NS, data[at - size : at], length)


def read_pcapng(data):
    at, order = 0, "<"
    while at < len(data):
        if struct.unpack_from("I", data, at)[0] == SECTION:
            order, links = ">" if data[at + 8] == 0x1A else "<", []
        kind, size = struct.unpack_from(order + "2I", data, at)
        if kind == 1:
            links += struct.unpack_from(order + "H", data, at + 8)
        elif kind == 6:
            index, captured, length = struct.unpack_from(order + "I8x2I", data, at + 8)
            yield links[index], order, Packet(EPOCH_NS, data[at + 28 : at + 28 + captured], length)
        at += size


def read_capture(data):
    """The link type, the byte order and the packet, without its time, for each packet."""
    data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    return list((read_pcapng if data[:2] == b"\n\r" else read_pcap)(data))


def real_captures():
    paths = sorted(DATA.glob("*.pcap*"))
    if not paths:
        pytest.skip(f"no captures in {DATA}; set MILLRACE_TEST_DATA")
    return [path.resolve() for path in paths]


def run_peer(name, *arguments, text=b""):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return subprocess.run([name, *arguments], input=text, capture_output=True, timeout=PATIENCE_S)


def tshark(capture, fields, *options):
    """A dictionary for each packet of the capture, with the first value of each field."""
    arguments = ["-n", "-r", "-", "-T", "fields", "-E", "occurrence=f", *options]
    done = run_peer("tshark", *arguments, *(f"-e{field}" for field in fields), text=capture)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.decode().splitlines()
    return [dict(zip(fields, line.split("\t"), strict=True)) for line in lines]
