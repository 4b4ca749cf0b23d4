"""What the sinks of a run mean for its source jetstream:, against a real server."""

import socket
from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest

import nats_kit
from harness import join, numbered, run

has_nats, serve, server = nats_kit.has_nats, nats_kit.serve, nats_kit.server


@pytest.mark.parametrize(
    ("sink", "unfit"),
    [
        ("npy:out.npy,format=u8", b"ab"),
        ("udp:127.0.0.1:{port}", b"x" * 70_000),
        ("pcap:out.pcap", b"x" * 300_000),
    ],
    ids=["npy", "udp", "pcap"],
)
def test_a_message_that_a_sink_refuses_is_tried_once_and_repeats_no_other(
    start, server, sink, unfit
):
    messages = numbered(40)
    messages[20] = unfit
    server.client.publish("events", messages)
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        sinks = f"--out {sink.format(port=receiver.getsockname()[1])} --out lines:out"
        summary = start(f"--in {server.source},until_empty {sinks}").wait(1)
    assert (summary["accepted"], summary["sinks"][0]["sent"]) == (40, 39)
    assert Path("out").read_bytes() == join(messages)


def test_each_cause_of_a_refusal_is_named(start, server):
    server.client.publish("events", [b"abcd", b"abc", b"ab", b"efgh"])
    millrace = start(f"--in {server.source},until_empty --out npy:out.npy,format=u16")
    assert millrace.wait(1)["accepted"] == 4
    assert np.load("out.npy").tobytes() == b"abcdefgh"
    assert "3 bytes is no row of u16" in millrace.notes and "has 1 elements" in millrace.notes


def test_a_sink_may_not_feed_the_source(start, serve):
    server = serve()
    server.client.add_stream("events", subjects=["a.>"])
    server.client.add_consumer("events", "old", filter_subject="a.*.c")

    def arguments(consumer, subject):
        source = f"{server.url},stream=events,until_empty,consumer={consumer}"
        return f"--in {source} --out {server.url},subject={subject}"

    for consumer in ("new", "new,subject=a.b.c", "new,subject=a.>", "old"):
        done = run("run", "--backend", "cpu", *arguments(consumer, "a.b.c").split())
        assert done.returncode == 2 and b"without end" in done.stderr
    server.client.publish("a.b.c", [b"one"])
    assert start(arguments("old", "a.b.c.d")).wait()["accepted"] == 1
    assert start(arguments("new,subject=a.b.c", "a.b.cc")).wait()["accepted"] == 1


def test_an_output_stream_that_is_deleted_is_named_and_waited_for(start, server):
    millrace = start(f"--in {server.source} --out {server.sink}")
    server.client.call("STREAM.DELETE.scores")
    server.client.publish("events", [b"one"])
    millrace.expect("stalled")
    assert "no stream takes the subject" in millrace.notes
    server.client.add_stream("scores")
    server.client.await_unacknowledged(0)
    millrace.finish(signal=SIGINT)
    assert server.client.payloads("scores") == [b"one"]
