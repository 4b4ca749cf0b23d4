"""Regular files that several threads read in chunks, against what was put in them."""

import codecs
import os
import random
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from harness import join, numbered, run, split
from packet_kit import ETHERNET, RAW, pcap, pcapng, stamp
from recordings import decode

THREADS = "threads=3,chunk=1001"
AHEAD = 4096  # these first bytes are read before any chunk


def messages(start, source, content, options="", status=0):
    Path("in").write_bytes(content)
    millrace = start(f"--in {source} --out record:out {options}")
    millrace.wait(status)
    return decode(Path("out").read_bytes()), millrace.notes


def payloads(*arguments, **options):
    found, notes = messages(*arguments, **options)
    return [message.parts[0] for message in found], notes


def mixed_lines(count):
    sizes = random.Random(1).choices(
        [0, 1, 5, 60, 200, 1000, 2500], [9, 9, 9, 40, 9, 1, 1], k=count
    )
    return [(b"%d " % i * size)[:size] for i, size in enumerate(sizes)]


@pytest.mark.parametrize("options", ["threads=1,chunk=64", "threads=4,chunk=97", THREADS])
def test_lines_come_whole_and_in_order(start, options):
    lines = [*mixed_lines(1000), *[b""] * 3000, b"with a return\r", b"with no newline"]
    content = codecs.BOM_UTF8 + join(lines)[:-1]
    assert payloads(start, f"lines:in,{options}", content)[0] == lines


def test_lines_may_be_longer_than_any_buffer(start):
    lines = [*numbered(900), b"a" * 300_000, *numbered(900), b"b" * 1_500_000, *numbered(40_000)]
    assert payloads(start, "lines:in,threads=3,chunk=32KiB", join(lines))[0] == lines


def test_a_line_over_the_limit_is_named(start):
    lines = numbered(2000)
    lines[1234] = b"a" * 101
    lines[1500] = b"b" * 5000
    found, notes = payloads(start, f"lines:in,{THREADS}", join(lines), "--max-message 100", 1)
    assert found == [line for line in lines if len(line) <= 100]
    assert "line 1235: its 101 bytes" in notes and "line 1501: its 5000 bytes" in notes


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_wide_text_is_not_cut_at_a_byte_that_looks_like_a_newline(start, encoding):
    lines = [f"{i} \u0a0a \u010a" for i in range(2000)]
    content = ("\ufeff" + "\n".join(lines)).encode(encoding)
    assert payloads(start, f"lines:in,{THREADS}", content)[0] == [line.encode() for line in lines]


def test_blocks_keep_their_size(start):
    content = random.Random(2).randbytes(50_000)
    found, _ = payloads(start, f"raw:in,size=300,offset=5000,{THREADS}", content)
    assert found == [content[at : at + 300] for at in range(5000, len(content), 300)]


def test_standard_input_is_read_from_where_it_stands_and_left_at_its_end(start):
    content = join(numbered(3000))
    Path("in").write_bytes(content)
    with open("in", "rb", buffering=0) as file:
        file.seek(90)
        millrace = start(f"--in lines:-,{THREADS} --out lines:-", stdin=file)
        millrace.wait()
        assert (millrace.output, file.tell()) == (content[90:], len(content))


def frames(count, seed):
    """A third of them hold a capture, in which a thread will think that it has found packets."""
    choose = random.Random(seed)
    inner = stamp([b"inner"] * 12)
    decoys = [pcap(inner)[24:], pcapng({(ETHERNET, "<"): inner})[56:]]
    plain = [choose.randbytes(choose.randrange(1, 90)) for _ in range(4)]
    return stamp(b"%d" % i + choose.choice(decoys + plain) for i in range(count))


GROUPS = {(ETHERNET, "<"): frames(300, 1), (RAW, "<"): frames(300, 2), (RAW, ">"): frames(300, 3)}
CAPTURES = {
    "pcap": b"".join(pcap(packets, *kind) for kind, packets in GROUPS.items()),
    "pcapng": pcapng(GROUPS),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_packets_survive_wrong_guesses_and_changes_of_header(start, name):
    found, _ = messages(start, f"pcap:in,{THREADS}", CAPTURES[name])
    assert [(each.time_ns, each.parts[0], each.tag >> 32 & 0xFFFF) for each in found] == [
        (packet.time_ns, packet.data, link)
        for (link, _), packets in GROUPS.items()
        for packet in packets
    ]


def test_damage_is_named_after_all_that_comes_before_it(start):
    packets = stamp(numbered(1000, 20))
    whole = pcap(packets)
    content = whole + struct.pack("<4I", 0, 0, 2**31, 0) + whole[24:]
    found, notes = payloads(start, f"pcap:in,{THREADS}", content, status=1)
    assert found == [packet.data for packet in packets]
    assert f"damaged at offset {len(whole)}, after 1000 packets" in notes


def test_a_packet_over_the_limit_is_named(start):
    sent = numbered(1000, 20)
    sent[700] = bytes(101)
    found, notes = payloads(start, f"pcap:in,{THREADS}", pcap(stamp(sent)), "--max-message 100", 1)
    assert found == sent[:700] + sent[701:] and "packet 701: its 101 bytes" in notes


LINES = numbered(40_000, 99)


def held_back(start):
    """Returns a run that has begun on its chunks, and cannot finish until its output is read."""
    Path("in").write_bytes(join(LINES))
    source = "lines:in,threads=3,chunk=8KiB"
    millrace = start(f"--in {source} --out lines:- --ring 64KiB", stdout=subprocess.PIPE)
    return millrace, millrace.process.stdout.read(2 * AHEAD)


def test_a_file_that_grows_is_read_to_its_new_end(start):
    millrace, first = held_back(start)
    with open("in", "ab") as file:
        file.write(b"more\n")
    assert split(first + millrace.process.stdout.read()) == [*LINES, b"more"]
    millrace.wait()


def test_a_file_that_shrinks_is_a_loss(start):
    millrace, first = held_back(start)
    os.truncate("in", 3_900_050)
    assert split(first + millrace.process.stdout.read()) == LINES[:39_000]
    millrace.wait(1)
    assert "the file shrank from 4000000 to 3900050 bytes" in millrace.notes


def test_a_stop_names_the_first_line_that_was_left(start):
    millrace, first = held_back(start)
    millrace.process.send_signal(signal.SIGINT)
    millrace.expect("draining")
    found = split(first + millrace.process.stdout.read())
    millrace.wait(1)
    assert found == LINES[: len(found)]
    assert f"stopped before the end of its input, at line {len(found) + 1}" in millrace.notes


@pytest.mark.parametrize("option", ["threads=0", "threads=17", "chunk=63", "chunk=65MiB"])
def test_wrong_settings_are_refused(option):
    done = run("run", "--backend", "cpu", "--in", f"lines:-,{option}", "--out", "-")
    assert done.returncode == 2 and option.split("=")[0].encode() + b": " in done.stderr
