"""Writes day.pcap, a capture of six Ethernet packets. TCP and UDP have no checksums there."""

import struct
from ipaddress import ip_address
from pathlib import Path

ICMP, TCP, UDP = 1, 6, 17
CLIENT, DNS, WEB, STRANGER = "192.0.2.1", "192.0.2.53", "192.0.2.80", "203.0.113.9"


def with_checksum(header: bytes, at: int) -> bytes:
    total: int = sum(struct.unpack(f">{len(header) // 2}H", header))
    return header[:at] + struct.pack(">H", -total % 0xFFFF) + header[at + 2 :]


def packet(source: str, destination: str, protocol: int, payload: bytes) -> bytes:
    ethernet = b"\2AAAAA\2BBBBB\x08\x00"
    ip = struct.pack(">BxH4xBB2x", 0x45, 20 + len(payload), 64, protocol)
    ip += ip_address(source).packed + ip_address(destination).packed
    return ethernet + with_checksum(ip, 10) + payload


def dns(source_port: int, destination_port: int, flags: int) -> bytes:
    message = struct.pack(">HHH6x", 1, flags, 1) + b"\7example\3org\0\0\1\0\1"
    return struct.pack(">HHH2x", source_port, destination_port, 8 + len(message)) + message


def tcp(destination_port: int, text: bytes) -> bytes:
    return struct.pack(">HH8xBBH4x", 40000, destination_port, 5 << 4, 0x18, 512) + text


packets = [
    packet(CLIENT, DNS, UDP, dns(40000, 53, 0x0100)),
    packet(CLIENT, DNS, UDP, dns(40000, 53, 0x0100)),
    packet(DNS, CLIENT, UDP, dns(53, 40000, 0x8183)),
    packet(CLIENT, WEB, TCP, tcp(80, b"GET / HTTP/1.1\r\n\r\n")),
    packet(STRANGER, WEB, TCP, tcp(22, b"SSH-2.0-scanner\r\n")),
    packet(CLIENT, WEB, ICMP, with_checksum(struct.pack(">B3xHH", 8, 1, 1), 2)),
]
capture = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1)
for second, each in enumerate(packets, 1_700_000_000):
    capture += struct.pack("<I4xII", second, len(each), len(each)) + each
Path("day.pcap").write_bytes(capture)
