"""The record format, written from its description in docs/reference/files.md."""

import struct
import zlib
from collections import namedtuple
from itertools import accumulate, pairwise

Message = namedtuple("Message", "parts time_ns tag")
Format = namedtuple(
    "Format", "element row rate row_samples input_rate width spectrum frames", defaults=[0] * 8
)
FORMAT = struct.Struct("<IIdIfHBB")


def sealed(fields):
    return fields + struct.pack("<I", zlib.crc32(fields))


def header(version=1):
    return sealed(b"\x89MRREC\r\n" + struct.pack("<I", version))


def header_for(form):
    return sealed(header(2) + FORMAT.pack(*form)) if form else header()


def format_of(recording):
    """None for version 1."""
    return Format(*FORMAT.unpack_from(recording, 16)) if recording.startswith(header(2)) else None


def entry(parts, time_ns, tag):
    payload = b"".join(parts)
    body = struct.pack(f"<{len(parts)}I", *map(len, parts)) + payload
    head = struct.pack("<IIQQI", len(parts), len(payload), time_ns, tag, zlib.crc32(body))
    return sealed(head) + body


def encode(messages, form=None):
    entries = b"".join(entry(*each) for each in messages)
    return header_for(form) + entries + entry([], 0, len(messages))


def decode(recording):
    form = format_of(recording)
    messages, at = [], len(header_for(form))
    while (head := struct.unpack_from("<IIQQ", recording, at))[0]:
        count, _, time_ns, tag = head
        sizes = struct.unpack_from(f"<{count}I", recording, at + 32)
        at += 32 + 4 * count
        edges = list(accumulate(sizes, initial=at))
        messages.append(Message([recording[a:b] for a, b in pairwise(edges)], time_ns, tag))
        at = edges[-1]
    assert encode(messages, form) == recording
    return messages


def packet_tag(length, link_type, interface=0, order="<"):
    return 1 << 63 | (order == ">") << 62 | interface << 48 | link_type << 32 | length
