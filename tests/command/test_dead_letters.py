"""--dead-letter: what failed, and what an abort or a fault of the GPU cut off."""

import re
import time
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
import zmq

from harness import join, numbered, run, split
from recordings import Message, decode, encode
from watching import METRICS, await_status, moody


def abort(millrace):
    millrace.process.send_signal(SIGINT)
    millrace.expect("draining")
    return millrace.finish(signal=SIGTERM, status=1)


def test_failed_messages_keep_their_parts_times_and_tags(start):
    messages = [Message([b"topic", b"x" * i][: 1 + i % 2], 100 + i, i) for i in range(500)]
    Path("in").write_bytes(encode(messages))
    millrace = start("--in record:in --stage pass,part=1 --dead-letter record:dead")
    summary = millrace.wait(status=1)
    assert decode(Path("dead").read_bytes()) == messages[::2]
    assert split(millrace.output) == [each.parts[1] for each in messages[1::2]]
    assert summary["dead_letters"] == [
        {"spec": "record:dead", "sent": 250, "dropped": 0, "lost": 0}
    ]
    assert "record:dead: sent 250 dead letters" in millrace.notes


def test_after_an_abort_every_line_is_an_output_or_a_dead_letter(start, peer):
    letters = peer(zmq.PULL, bind="ipc://dead")
    arguments = f"--stage {moody()} --dead-letter lines:dead.txt --dead-letter push:ipc://dead"
    millrace = start(f"{arguments} {METRICS}")
    millrace.feed(b"good\nfails\n")
    await_status(millrace, lambda status: status["sinks"][0]["sent"] and status["failed"])
    assert letters.recv() == b"fails"
    cut_off = [b"yields", *numbered(300)]
    millrace.feed(join(cut_off))
    await_status(millrace, lambda status: status["accepted"] == 303)
    summary = abort(millrace)
    assert (summary["passed"], summary["failed"], summary["dropped"]) == (1, 1, 301)
    assert millrace.output == b"good\n"
    assert split(Path("dead.txt").read_bytes()) == [b"fails", *cut_off]
    assert [letters.recv() for _ in cut_off] == cut_off


def test_letters_that_nobody_takes_are_counted_and_do_not_hold_up_the_end(start):
    arguments = "--stage pass,part=1 --dead-letter push:ipc://dead --stop-timeout 200ms"
    millrace = start(f"{arguments} {METRICS}")
    millrace.feed(b"one\ntwo\n")
    # The short time-out is for the letters, so let the kernels leave before it begins.
    await_status(millrace, lambda status: status["failed"] == 2 and not status["resident"])
    summary = millrace.finish(status=1)
    assert summary["dead_letters"][0]["lost"] == summary["failed"] == 2
    assert "no peer is listening" in summary["error"]


@pytest.mark.parametrize("arguments", ["--in lines:kept", "--stage match:kept", "--summary kept"])
def test_the_letters_overwrite_no_other_file_of_the_run(arguments):
    Path("kept").write_text("word\n")
    done = run("run", "--backend", "cpu", "--dead-letter", "lines:kept", *arguments.split())
    assert done.returncode == 2 and b"the same file" in done.stderr
    assert Path("kept").read_text() == "word\n"


@pytest.mark.parametrize("beside", [0, 3000])
def test_a_stage_that_traps_ends_the_run_and_nothing_vanishes(start, backend, beside):
    if backend != "cuda":
        pytest.skip("only a GPU can fault and leave the process alive")
    first, rest = numbered(1000), [*numbered(beside), b"traps", *numbered(beside)]
    millrace = start(f"--stage pass --stage {moody()} --dead-letter lines:dead {METRICS}")
    millrace.feed(join(first))
    await_status(millrace, lambda status: status["passed"] == len(first))
    began = time.monotonic()
    millrace.feed(join(rest))
    millrace.expect("in flight")
    print(f"the error came {time.monotonic() - began:.3f} s after the message")
    summary = millrace.wait(status=1)
    outputs, letters = split(millrace.output), split(Path("dead").read_bytes())
    assert (summary["passed"], summary["dropped"]) == (len(outputs), len(letters))
    assert outputs + letters == (first + rest)[: summary["accepted"]] and b"traps" in letters
    assert "the stages were 'pass', 'custom:moody.c'" in summary["error"]
    held = rf"; {len(letters)} in flight: messages? (from )?number {len(outputs)} "
    assert re.search(held, summary["error"])
