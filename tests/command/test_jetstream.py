"""The source and the sink jetstream:, against a real server."""

import fcntl
import os
import re
import select
import shlex
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGPIPE, SIGTERM

import pytest
import zmq

import nats_kit
from harness import PATIENCE_S, PORTS, join, numbered, run, shared_stage, split
from nats_kit import SECOND_NS
from network import freeze, wait_until
from recordings import Message, decode, encode
from watching import METRICS, await_status

has_nats, serve, server = nats_kit.has_nats, nats_kit.serve, nats_kit.server

# What it does with a message is set by its first byte.
FICKLE = """\
#define MR_STAGE_OUTPUTS 2
#include <millrace/stage.h>
#ifndef __CUDACC__
#include <signal.h>
#endif
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    uint8_t mood = in.size ? in.data[0] : 0;
#ifndef __CUDACC__
    if (mood == 'c')
        __builtin_trap();
    if (mood == 'k')
        raise(SIGKILL);
#endif
    if (mood == 'y')
        return mr_yield(call, 0);
    for (uint32_t i = 1; mood == 't' && i <= 2; i++) {
        mr_forward_range(call, 0, i, 1);
        mr_emit(call);
    }
    return mood == 'f' ? MR_FAIL : mood == 'n' ? MR_FILTER : MR_PASS;
}
"""


def fickle():
    """Fails on f, filters n, makes two outputs of t, yields for ever on y, crashes on c, and kills
    its process on k."""
    return f"--stage {shared_stage('fickle.c', FICKLE)}"


def refusal(arguments):
    done = run("run", "--backend", "cpu", *shlex.split(arguments))
    assert done.returncode == 2
    return done.stderr.decode()


def through(server, options=""):
    return f"--in {server.source}{options} --out {server.sink}"


@pytest.fixture
def on_the_cpu(backend):
    if backend != "cpu":
        pytest.skip("only a stage on the cpu can end its own process")


@pytest.fixture
def pipe():
    """A named pipe that holds one page, and that nobody reads."""
    os.mkfifo("pipe")
    fd = os.open("pipe", os.O_RDWR)
    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 4096)
    yield fd
    os.close(fd)


# ---- Acknowledgements ----


def test_every_verdict_is_answered_and_outputs_are_named_after_their_inputs(start, server):
    server.client.publish("events", [b"one", b"no", b"tab", b"fails", b"", *numbered(300)])
    arguments = f"--in {server.source},until_empty {fickle()} --out {server.sink}"
    summary = start(f"{arguments} --dead-letter lines:dead").wait(status=1, outputs=304)
    assert (summary["accepted"], summary["filtered"], summary["failed"]) == (305, 1, 1)
    assert Path("dead").read_bytes() == b"fails\n"
    results = server.client.read("scores")
    assert [each.payload for each in results] == [b"one", b"a", b"b", b"", *numbered(300)]
    ids = [each.headers["Nats-Msg-Id"].split(".")[:4] for each in results[:3]]
    assert ids == [["events", "workers", *place] for place in ("10", "30", "31")]
    server.client.await_unacknowledged(0)

    server.client.call("CONSUMER.DELETE.events.workers")  # so that all is delivered again
    start(f"{arguments} --ring 4KiB").wait(status=1, outputs=304)
    assert server.client.count("scores") == 304


def test_a_stream_that_is_made_again_is_not_taken_for_doubles(start, server):
    for payload in b"old", b"new":
        server.client.publish("events", [payload])
        start(f"{through(server, ',until_empty')} --out {server.sink}").wait()
        server.client.call("STREAM.DELETE.events")
        server.client.add_stream("events")
    assert server.client.payloads("scores") == [b"old", b"old", b"new", b"new"]


@pytest.mark.parametrize("sink", ["--out", "--tee --out lines:other --tee --out", "--dead-letter"])
def test_what_a_killed_worker_had_in_a_sinks_buffer_is_delivered_again(start, server, pipe, sink):
    sent = numbered(10, 3000)
    server.client.publish("events", sent)
    server.client.overhear_answers(2)
    stage = "--stage pass,part=1" if sink == "--dead-letter" else ""
    first = start(f"--in {server.source},ack_wait=500ms,max_deliver=1000 {stage} {sink} lines:pipe")
    assert server.client.receive().payload == b"+WPI"  # the pipe has space for one
    assert select.select([pipe], [], [], PATIENCE_S)[0]
    first.close()
    written = os.read(pipe, 4096)
    second = start(f"--in {server.source},until_empty,max_deliver=1000")
    second.wait()
    assert set(split(written) + split(second.output)) == set(sent)


def test_a_worker_that_is_held_back_keeps_what_it_has_and_takes_no_more(start, server, peer):
    arguments = f"--in {server.source},ack_wait=4s --out push:ipc://out,bind {METRICS}"
    held_back = start(arguments)
    server.client.publish("events", numbered(1))
    await_status(held_back, lambda status: status["accepted"])
    # If the answer to its pull was late, it has made a second.
    wait_until(lambda: not server.client.consumer()["num_waiting"])
    server.client.publish("events", numbered(20)[1:])
    other = start(f"--in {server.source},until_empty")
    server.client.overhear_answers(1)
    assert [server.client.receive().payload for _ in range(5)] == [b"+WPI"] * 5
    receiver = peer(zmq.PULL, connect="ipc://out")
    assert receiver.recv() == numbered(1)[0]
    other.wait()
    assert split(other.output) == numbered(20)[1:]
    assert held_back.finish(signal=SIGTERM)["accepted"] == 1


def test_a_stalled_sink_that_may_drop_holds_up_nothing(start, server, pipe):
    server.client.publish("events", numbered(300, 200))
    start(f"{through(server, ',ahead=16')} --out lines:pipe,full=drop")
    server.client.await_unacknowledged(0)
    assert server.client.payloads("scores") == numbered(300, 200)


def test_a_sink_that_fails_leaves_its_messages_in_the_stream(start, server):
    server.client.publish("events", numbered(50))
    start(f"--in {server.source} --out lines:/dev/full").wait(status=1)
    second = start(f"--in {server.source},until_empty")
    second.wait()
    assert sorted(split(second.output)) == sorted(numbered(50))


def test_what_a_sink_may_have_lost_is_tried_again(start, server):
    millrace = start(f"--in {server.source} --out record:out")
    server.client.publish("events", [b"one"])
    server.client.await_unacknowledged(0)
    os.truncate("out", 1)
    server.client.publish("events", [b"two"])
    server.client.await_unacknowledged(0)
    assert millrace.finish(signal=SIGINT, status=1)["accepted"] == 3
    assert "the file was truncated" in millrace.notes


# ---- Stops ----


def test_a_drain_in_full_flow_finishes_each_message_or_hands_it_back(start, server):
    sent = numbered(6000)
    server.client.publish("events", sent)
    first = start(f"--in {server.source},ack_wait=600s,ahead=32")
    wait_until(lambda: len(first.output) > 2000)
    first.finish(signal=SIGTERM)
    finished = first.output
    second = start(f"--in {server.source},until_empty")
    second.wait()
    assert sorted(split(finished + second.output)) == sorted(sent)


def test_an_abort_hands_back_what_has_no_verdict(start, server):
    server.client.publish("events", [*numbered(5), b"yields", b"behind"])
    first = start(f"--in {server.source},ack_wait=600s {fickle()} {METRICS}")
    await_status(first, lambda status: status["accepted"] == 7)
    server.client.await_unacknowledged(2)
    first.process.send_signal(SIGINT)
    first.expect("draining")
    assert first.finish(signal=SIGTERM, status=1)["dropped"] == 2
    second = start(f"--in {server.source},until_empty")
    second.wait()
    assert split(second.output) == [b"yields", b"behind"]


# ---- Messages that end their workers ----


def test_a_message_that_crashes_a_stage_is_given_up_at_its_third_try(start, server, on_the_cpu):
    server.client.publish("events", [*numbered(20), b"crashes", *numbered(40)[20:]])
    arguments = f"--in {server.source},until_empty,ack_wait=20s {fickle()} --out {server.sink}"
    for _ in range(3):
        millrace = start(f"{arguments} --dead-letter lines:dead")
        millrace.wait(status=1)
    assert "gave up on message 21 of the stream events, which crashed" in millrace.notes
    assert split(Path("dead").read_bytes())[-1] == b"crashes"
    start(arguments).wait()
    assert sorted(server.client.payloads("scores")) == sorted(numbered(40))


def test_a_message_that_kills_its_workers_takes_no_other_with_it(server, on_the_cpu):
    server.client.publish("events", [*numbered(20), b"kills", *numbered(40)[20:]])
    source = f"{server.source},until_empty,ack_wait=500ms,max_deliver=7"
    arguments = f"run --backend cpu --in {source} {fickle()} --out {server.sink}".split()
    deaths = 0
    while (done := run(*arguments)).returncode == -SIGKILL:
        deaths += 1
        assert deaths <= 7
    assert done.returncode == 1
    assert set(re.findall(rb"gave up on message (\d+)", done.stderr)) == {b"21"}
    assert sorted(server.client.payloads("scores")) == sorted(numbered(40))


# ---- The server ----


@pytest.mark.parametrize("early", [100, 3000])
def test_a_server_that_hangs_and_then_restarts_loses_and_repeats_nothing(start, server, early):
    sent = numbered(3000)
    millrace = start(f"--out {server.sink} {METRICS}")
    millrace.feed(join(numbered(10)))
    await_status(millrace, lambda status: status["sinks"][0]["sent"] == 10)
    freeze(server)
    millrace.feed(join(sent[10:early]))
    status = await_status(millrace, lambda status: status["passed"] >= min(early, 2001))
    assert status["sinks"][0]["sent"] == 10
    server.stop(SIGKILL)
    millrace.feed(join(sent[early:]))
    millrace.expect("the server is away")
    server.start()
    millrace.finish()
    stored = server.client.payloads("scores")
    sent.remove(stored.pop(10))  # the one that was being sent at the break may come first
    assert stored == sent


def test_an_idle_worker_is_degraded_while_the_server_is_away_and_can_be_stopped(start, server):
    millrace = start(f"{through(server)} {METRICS}")
    server.stop()
    await_status(millrace, lambda status: "degraded" in str(status))
    millrace.finish(signal=SIGTERM)


def test_a_slow_server_is_sent_messages_again_and_stores_them_once(start, server):
    millrace = start(f"--out {server.sink}")
    freeze(server)
    millrace.feed(join(numbered(10)))
    millrace.expect("stalled")
    server.process.send_signal(SIGCONT)
    millrace.finish()
    assert server.client.payloads("scores") == numbered(10)


def test_a_full_stream_holds_the_input_back(start, server):
    limits = {"name": "scores", "subjects": ["scores"], "discard": "new"}
    server.client.call("STREAM.UPDATE.scores", **limits, max_msgs=5)
    server.client.publish("events", numbered(20))
    millrace = start(through(server, ",until_empty"))
    millrace.expect("the stream refuses: maximum messages exceeded")
    assert server.client.consumer()["ack_floor"]["stream_seq"] <= 5
    server.client.call("STREAM.UPDATE.scores", **limits)
    millrace.wait()
    assert sorted(server.client.payloads("scores")) == sorted(numbered(20))


def test_a_consumer_that_is_deleted_ends_the_run(start, server):
    millrace = start(f"--in {server.source}")
    wait_until(lambda: server.client.consumer()["num_waiting"])
    server.client.call("CONSUMER.DELETE.events.workers")
    assert "the consumer workers" in millrace.wait(status=1)["error"]


def test_an_existing_consumer_keeps_its_settings(start, server):
    server.client.add_stream("wide", subjects=["a", "b"])
    server.client.add_consumer("wide", "picky", filter_subject="b", max_batch=2, max_deliver=5)
    for subject in "ab":
        server.client.publish(subject, [subject.encode()] * 20)
    for options in "consumer=picky,ack_wait=1s", "consumer=new,subject=b":
        millrace = start(f"--in {server.url},stream=wide,{options},until_empty")
        millrace.wait()
        assert millrace.output == b"b\n" * 20
    assert server.client.call("CONSUMER.INFO.wide.picky")["config"]["ack_wait"] == 30 * SECOND_NS


# ---- Messages ----


def test_parts_survive_a_stream(start, server):
    parts = [[b"topic", b"", b"body"], [b"alone"], [b"", b""]]
    Path("in").write_bytes(encode([Message(each, 1, 0) for each in parts]))
    start(f"--in record:in --out {server.url},subject=events --out {server.sink},part=-1").wait()
    assert server.client.payloads("scores") == [b"body", b"alone", b""]
    first = server.client.read("events")[0]
    assert (first.payload, first.headers["Millrace-Parts"]) == (b"topicbody", "5,0,4")
    start(f"--in {server.source},until_empty --out record:out").wait()
    assert [each.parts for each in decode(Path("out").read_bytes())] == parts


def test_what_cannot_be_accepted_is_refused_once(start, server):
    for sizes in "1,9", "1,1", "2,-1,2", "x", "3,":
        server.client.publish_with_header("events", f"Millrace-Parts: {sizes}", b"abc")
    server.client.publish("events", [b"x" * 5000, b"good"])
    millrace = start(f"--in {server.source},until_empty --max-message 4KiB")
    assert millrace.wait(status=1)["refused"] == 6
    assert "refused message 6 of the stream events" in millrace.notes
    assert millrace.output == b"good\n"


def test_an_output_past_the_limit_is_a_loss_that_spares_the_others(start, serve):
    server = serve("max_payload: 1000")
    server.client.add_stream("events")
    server.client.add_stream("scores")
    sent = [b"x" * size for size in range(900, 1000)]
    server.client.publish("events", sent)
    millrace = start(through(server, ",until_empty"))
    summary = millrace.wait(status=1)
    assert "has 1001 bytes with its headers, which is over the 1000" in millrace.notes
    assert summary["accepted"] == 100
    assert server.client.payloads("scores") == sent[: summary["sinks"][0]["sent"]] != []


def test_a_stage_that_holds_samples_back_must_be_allowed(start, server):
    server.client.publish("events", [bytes(8 * 64)] * 3)
    stage = f"--stage spectrum:64,format=cf32,average=2 --out {server.sink}"
    assert "add allow_state" in refusal(f"--in {server.source} {stage}")
    assert not server.client.call("CONSUMER.NAMES.events")["consumers"]
    start(f"--in {server.source},allow_state,until_empty {stage}").wait(outputs=2)
    assert server.client.count("scores") == 2


def test_libnats_leaves_signals_to_the_application(start, server):
    millrace = start(through(server))
    masks = [
        int(re.search(r"SigBlk:\s+(\w+)", status)[1], 16)
        for task in Path(f"/proc/{millrace.process.pid}/task").iterdir()
        if "mr-nats" in (status := read_if_there(task / "status"))
    ]
    assert len(masks) >= 4
    assert all(mask >> (signal - 1) & 1 for mask in masks for signal in (SIGINT, SIGPIPE, SIGTERM))
    millrace.finish(signal=SIGTERM)


def read_if_there(path):
    try:
        return path.read_text()
    except OSError:
        return ""


# ---- Mistakes ----


def test_what_the_server_lacks_or_would_lose_is_refused_at_the_start(server):
    server.client.add_stream("mute", no_ack=True)
    server.client.add_stream("forgetful", duplicate_window=10 * SECOND_NS)
    consumers = {
        "explicit acknowledgements": {"ack_policy": "all"},
        "max_deliver under 4": {"max_deliver": 1},
        "headers only": {"headers_only": True},
        "must pull": {"deliver_subject": "there"},
    }
    for number, (words, settings) in enumerate(consumers.items()):
        server.client.add_consumer("events", f"c{number}", **settings)
        assert words in refusal(f"--in {server.url},stream=events,consumer=c{number}")
    for words, arguments in {
        "there is no stream absent": f"--in {server.url},stream=absent,consumer=c",
        "no stream takes the subject absent": f"--out {server.url},subject=absent",
        "no_ack": f"--out {server.url},subject=mute",
        "duplicate window": f"--in {server.source} --out {server.url},subject=forgetful",
        "not subject=other": f"--in {server.source},subject=other",
    }.items():
        assert words in refusal(arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--in jetstream:URL,stream=s,consumer=c", "no server answers"),
        ("--in jetstream:URL,stream=s", "it needs consumer=NAME"),
        ("--in jetstream:URL,stream=a.b,consumer=c", "stream= must hold no space, and none of"),
        ("--in jetstream:URL,stream=s,consumer=c,full=drop", "leave full= out"),
        ("--out jetstream:URL,subject=a.*", "subject= must hold no space, and none of"),
        ("--out jetstream:127.0.0.1,subject=a", "write a server as nats://HOST[:PORT]"),
    ],
)
def test_a_wrong_spec_is_explained(has_nats, arguments, words):
    assert words in refusal(arguments.replace("URL", f"nats://127.0.0.1:{next(PORTS)}"))
