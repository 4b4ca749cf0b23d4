"""The source and the sink record:PATH."""

import fcntl
import os
import random
import subprocess
import time
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import zmq

from harness import run
from network import either_way
from recordings import Message, decode, encode, entry, header, sealed

THREE = [Message([b"one"], 1, 10), Message([b"t", b"", b"wo"], 2, 20), Message([b"three"], 3, 30)]
SECOND_AT = len(header() + entry(*THREE[0]))
THIRD_AT = SECOND_AT + len(entry(*THREE[1]))
END_AT = THIRD_AT + len(entry(*THREE[2]))
FIELDS_AT = {"count": 0, "size": 4, "time": 8, "tag": 16, "table": 32, "data": 45}


def replay(start, recording, options="", status=0):
    """Returns the messages that came through, and the notes."""
    Path("in").write_bytes(recording)
    millrace = start(f"--in record:in --out record:out {options}")
    millrace.wait(status)
    return decode(Path("out").read_bytes()), millrace.notes


@either_way
def test_parts_times_and_tags_are_replayed_exactly(start, guard):
    rng = random.Random(1)
    messages = [
        Message(
            [rng.randbytes(rng.choice([0, 1, 40, 700])) for _ in range(rng.randint(1, 5))],
            rng.choice([0, 1, rng.getrandbits(63)]),
            rng.getrandbits(64),
        )
        for _ in range(3000)
    ]
    messages[1000:1000] = [
        Message([b"%d" % (i + n) for i in range(50_000)], 1, 2) for n in range(3)
    ]
    messages.insert(2000, Message([b"{}", rng.randbytes(5_000_000), b""], 3, 4))
    recording = encode(messages)
    Path("in").write_bytes(recording)
    millrace = start("--in record:in --out record:out", preexec_fn=guard)
    assert millrace.wait()["passed"] == len(messages)
    assert Path("out").read_bytes() == recording


def test_a_zeromq_stream_is_saved_and_replayed(start, peer):
    sent = [[b"topic", b"", b"body"], [b""], [b"a\nb"]]
    before_ns = time.time_ns()
    millrace = start("--in pull:ipc://in,bind --out record:saved --out push:ipc://echo,bind")
    sender, echo = peer(zmq.PUSH, connect="ipc://in"), peer(zmq.PULL, connect="ipc://echo")
    for parts in sent:
        sender.send_multipart(parts)
        echo.recv_multipart()
    millrace.finish(signal=SIGTERM)
    saved = decode(Path("saved").read_bytes())
    assert all(before_ns <= message.time_ns <= time.time_ns() for message in saved)
    millrace = start("--in record:saved --out push:ipc://out,bind")
    receiver = peer(zmq.PULL, connect="ipc://out")
    assert [receiver.recv_multipart() for _ in sent] == sent
    millrace.wait()


@either_way
def test_a_lone_message_crosses_pipes_at_once(start, guard):
    millrace = start("--in record:- --out record:-", stdout=subprocess.PIPE, preexec_fn=guard)
    recording = encode(THREE)
    millrace.feed(recording[: SECOND_AT + 5])
    assert millrace.process.stdout.read(SECOND_AT) == recording[:SECOND_AT]
    millrace.finish(recording[SECOND_AT + 5 :])
    assert millrace.process.stdout.read() == recording[SECOND_AT:]


def test_the_end_waits_for_a_reader_whose_pipe_is_full(start):
    theirs, ours = os.pipe()
    room = fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1)
    Path("in").write_bytes(recording := encode([Message([bytes(room - 52)], 1, 2)]))
    millrace = start("--in record:in --out record:- --stop-timeout 200ms", stdout=ours)
    os.close(ours)
    with open(theirs, "rb") as pipe:
        with pytest.raises(subprocess.TimeoutExpired):
            millrace.process.wait(0.4)
        assert pipe.read() == recording
    millrace.wait()


def test_recordings_may_be_empty_or_joined(start):
    assert replay(start, encode([]))[0] == []
    assert replay(start, encode(THREE) + encode([]) + encode(THREE[:1]))[0] == THREE + THREE[:1]


@pytest.mark.parametrize(
    ("size", "whole"), [(16, 0), (SECOND_AT + 9, 1), (THIRD_AT - 1, 1), (THIRD_AT, 2), (END_AT, 3)]
)
def test_a_file_cut_short_yields_its_whole_messages(start, size, whole):
    messages, notes = replay(start, encode(THREE)[:size], status=1)
    assert messages == THREE[:whole]
    assert f"cut short at offset {size}, after {whole} whole messages" in notes


@pytest.mark.parametrize("field", FIELDS_AT)
def test_a_flipped_bit_is_found_and_not_replayed(start, field):
    recording = bytearray(encode(THREE))
    recording[SECOND_AT + FIELDS_AT[field]] ^= 1
    messages, notes = replay(start, recording, status=1)
    assert messages == THREE[:1]
    assert f"damaged at offset {SECOND_AT}, after 1 messages" in notes


def test_a_missing_message_or_a_foreign_tail_is_found(start):
    recording = encode(THREE)
    messages, notes = replay(start, recording[:SECOND_AT] + recording[THIRD_AT:], status=1)
    assert messages == THREE[::2] and "another number of messages" in notes
    messages, notes = replay(start, recording + b"tail", status=1)
    assert messages == THREE and "something else follows its end" in notes


def test_a_recording_with_no_end_does_not_hide_the_next(start):
    messages, notes = replay(start, encode(THREE)[:END_AT] + encode(THREE[:1]), status=1)
    assert messages == THREE + THREE[:1]
    assert f"cut short at offset {END_AT}, where another begins" in notes


def test_a_message_over_the_limit_is_named_and_the_rest_go_on(start):
    large = Message([b"x" * 3_000_000], 1, 1)
    messages, notes = replay(start, encode([THREE[0], large, *THREE[1:]]), "--max-message 1KiB", 1)
    assert messages == THREE
    assert "message 2: its 3000000 bytes are over the limit" in notes
    assert "damaged" not in notes and "cut short" not in notes


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (header(version=3), "format version 3, and only 1 and 2 can be read"),
        (header()[:-1] + b"?", "the header fails its checksum"),
        (sealed(b"a line of text\n"), "not a recording: it looks like text"),
        (b"\xd4\xc3\xb2\xa1" + bytes(20), "a packet capture, which pcap: reads"),
    ],
    ids=["version", "header", "text", "capture"],
)
def test_another_version_or_kind_is_refused_before_the_output_is_touched(backend, content, words):
    Path("in").write_bytes(content)
    done = run("run", "--backend", backend, "--in", "record:in", "--out", "record:out")
    assert done.returncode == 2 and words in done.stderr.decode()
    assert not Path("out").exists()


def test_a_stop_ends_the_recording_and_counts_a_message_that_half_came(start):
    millrace = start("--in record:- --out record:out --out lines:-", stdout=subprocess.PIPE)
    millrace.feed(encode(THREE)[: SECOND_AT + 5])
    assert millrace.process.stdout.readline() == b"one\n"
    assert millrace.finish(signal=SIGINT, status=1)["refused"] == 1
    assert "message 2: only 5 bytes of it came" in millrace.notes
    assert decode(Path("out").read_bytes()) == THREE[:1]
