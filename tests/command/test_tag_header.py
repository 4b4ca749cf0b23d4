"""GNU Radio's tag header and part= on ZeroMQ sockets. test_gnuradio.py has the real blocks."""

from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest
import zmq

from harness import run
from test_signal import tag_header

TIME_TAG = (
    bytes(8) + b"\2\0\7rx_time" + b"\14\0\0\0\2" + b"\13" + bytes(8) + b"\4" + bytes(8) + b"\1"
)
NESTED_TAG = bytes(8) + b"\2\0\1k" + b"\7" * 100_000 + b"\6" * 100_001 + b"\1"


@pytest.fixture
def relay(start, peer):
    def relay(source="", sink="", rest=""):
        receiver = peer(zmq.PULL, bind="ipc://out")
        millrace = start(f"--in pull:ipc://in,bind{source} {rest} --out push:ipc://out{sink}")
        return millrace, peer(zmq.PUSH, connect="ipc://in"), receiver

    return relay


def test_the_header_comes_off_and_a_new_one_counts_the_outputs(relay):
    Path("taps").write_text("1\n")
    millrace, sender, receiver = relay(",pass_tags", ",pass_tags", "--stage fir:taps,decimate=2")
    samples = np.arange(30, dtype="<c8")
    for at, tags in [(0, []), (10, [TIME_TAG, NESTED_TAG]), (20, [])]:
        header = tag_header(5000 + at, len(tags)) + b"".join(tags)
        sender.send_multipart([b"key", header + samples[at : at + 10].tobytes()])
        (frame,) = receiver.recv_multipart()
        assert frame[:19] == tag_header(at // 2)
        assert np.allclose(np.frombuffer(frame[19:], "<c8"), samples[at : at + 10 : 2], atol=1e-4)
    millrace.finish(signal=SIGINT)
    assert "keep_tags" in millrace.notes


def test_keep_tags_makes_the_header_a_part_and_bad_frames_are_refused_alone(relay):
    millrace, sender, receiver = relay(",keep_tags")
    header = tag_header(0, 1) + TIME_TAG
    for frame in (header[:-1], bytes(64), tag_header(0, 1) + bytes(8) + b"\77" * 9):
        sender.send(frame)
    sender.send_multipart([b"key", header + b"samples!"])
    assert receiver.recv_multipart() == [b"key", header, b"samples!"]
    assert millrace.finish(signal=SIGINT, status=1)["accepted"] == 1
    assert "damaged" in millrace.notes and "turn on Pass Tags" in millrace.notes


@pytest.mark.parametrize(
    ("offsets", "options", "status"),
    [
        ([7, 8, 9], "", 0),  # an item is a vector
        ([0, 8, 24], "", 1),
        ([0, 16, 24], "", 1),  # the gap comes before the items' size is known
        ([0, 16], ",item_size=8", 1),
        ([8, 16, 0], "", 1),
        ([0, 8, 24], ",allow_gaps", 0),
    ],
)
def test_a_gap_in_the_offsets_is_a_loss(relay, offsets, options, status):
    millrace, sender, receiver = relay(f",pass_tags{options}")
    for offset in offsets:
        sender.send(tag_header(offset) + bytes(64))
        assert receiver.recv() == bytes(64)
    millrace.finish(signal=SIGINT, status=status)
    assert ("samples were lost" in millrace.notes) == status


@pytest.mark.parametrize(
    "rest",
    [
        "--stage channelise:2",
        "--out raw:capture",
        "--out raw:capture --tee --stage match:ids,ids --out lines:ids.txt",
    ],
)
def test_a_header_that_nobody_mentioned_is_not_taken_for_samples(relay, rest):
    Path("ids").write_text("a\n")
    millrace, sender, _ = relay(rest=rest)
    sender.send(tag_header(0) + bytes(64))
    millrace.expect("add pass_tags")
    assert millrace.finish(signal=SIGINT, status=1)["accepted"] == 0


@pytest.mark.parametrize(("source", "rest"), [("", ""), (",pass_tags=off", "--out raw:capture")])
def test_a_relay_keeps_the_header(relay, source, rest):
    millrace, sender, receiver = relay(source, rest=rest)
    frame = tag_header(0, 1) + TIME_TAG + bytes(64)
    sender.send(frame)
    assert receiver.recv() == frame
    millrace.finish(signal=SIGINT)


def test_a_sink_sends_one_part_and_counts_a_message_without_it(relay):
    millrace, sender, receiver = relay(sink=",part=1")
    for message in ([b"alone"], [b"a", b"", b"c"], [b"a", b"b"]):
        sender.send_multipart(message)
    assert [receiver.recv_multipart() for _ in range(2)] == [[b""], [b"b"]]
    millrace.finish(signal=SIGINT, status=1)
    assert "has no part 1" in millrace.notes


def test_a_row_is_one_item_and_follows_the_topic(start, peer):
    subscriber = peer(zmq.SUB, connect="ipc://out", subscribe=b"")
    millrace = start("--stage spectrum:64 --out pub:ipc://out,bind,topic=key,pass_tags")
    millrace.feed(bytes(2 * 64 * 8))
    millrace.process.stdin.close()
    for row in range(2):
        assert subscriber.recv_multipart() == [b"key", tag_header(row) + bytes(256)]
    millrace.wait(outputs=2)


def test_a_message_that_is_not_whole_items_is_lost_and_leaves_a_gap(relay):
    millrace, sender, receiver = relay(sink=",pass_tags,item_size=4")
    for size in (8, 5, 4):
        sender.send(bytes(size))
    assert [receiver.recv() for _ in range(2)] == [
        tag_header(0) + bytes(8),
        tag_header(4) + bytes(4),
    ]
    millrace.finish(signal=SIGINT, status=1)
    assert "5 bytes is not whole items of 4" in millrace.notes


@pytest.mark.parametrize(
    ("flag", "spec", "words"),
    [
        ("--out", "push:ipc://out,pass_tags", "add item_size="),
        ("--out", "push:ipc://out,item_size=8", "add pass_tags"),
        ("--in", "pull:ipc://in,allow_gaps", "add pass_tags"),
    ],
)
def test_bad_options_are_named(flag, spec, words):
    done = run("run", "--backend", "cpu", flag, spec)
    assert done.returncode == 2 and words in done.stderr.decode()
