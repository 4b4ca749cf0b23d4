"""A stage that crashes on the cpu back end."""

import json
import signal
from pathlib import Path

import pytest

from harness import MILLRACE, PATIENCE_S, join, numbered, run, shared_stage, split
from wrong_stages import CRASH

LINES = [*numbered(300), b"!", *numbered(20)]


@pytest.fixture(autouse=True)
def on_the_cpu(backend):
    if backend != "cpu":
        pytest.skip("this is about the cpu back end")


def crashing(group="MR_WARP"):
    return shared_stage("crash.c", f"#define GROUP {group}" + CRASH)


@pytest.mark.parametrize(
    ("how", "words", "flags"),
    [
        ("access", ["SIGSEGV, a bad access at 0x8"], ""),
        ("access", ["SIGSEGV"], "--cpu-width 4 --blocks 3 --stage pass"),
        ("bus", ["SIGBUS"], ""),
        ("division", ["SIGFPE"], ""),
        ("trap", ["SIGILL", "SIGTRAP"], "--lease 1ms"),
        ("abort", ["SIGABRT"], "--cpu-width 2"),
        ("recursion", ["SIGSEGV"], ""),
    ],
)
def test_a_crash_names_the_stage_and_the_message_and_loses_nothing(start, how, words, flags):
    if how == "recursion" and b"__tsan_init" in Path(MILLRACE).read_bytes():
        pytest.skip("TSan's own record of the calls overflows first")
    millrace = start(f"{flags} --stage {crashing()},by={how} --dead-letter lines:dead")
    millrace.feed(join(LINES))
    summary = millrace.wait(status=1)
    blame = "custom:crash.c crashed on message number 300 of source 0 with "
    assert any(summary["error"].startswith(blame + word) for word in words)
    assert summary["error"] in millrace.notes
    dead = split(Path("dead").read_bytes())
    assert b"!" in dead and len(dead) == summary["dropped"]
    assert split(millrace.output) == LINES[: summary["sinks"][0]["sent"]]
    assert dead == LINES[summary["passed"] : summary["accepted"]]


def test_each_thread_of_a_block_has_its_own_message():
    command = ["run", "--backend", "cpu", "--cpu-width", "4", "--summary", "summary.json"]
    done = run(*command, "--stage", crashing("MR_THREAD"), text=join(LINES))
    assert done.returncode == 1
    assert "on message number 300 of" in json.loads(Path("summary.json").read_text())["error"]


def test_any_other_crash_still_ends_the_process(start):
    done = run("run", "--backend", "cpu", "--stage", crashing() + ",by=setup")
    assert done.returncode == -signal.SIGABRT and b"perhaps in its set-up" in done.stderr
    millrace = start(f"--stage {crashing()} --idle off")
    millrace.process.send_signal(signal.SIGABRT)
    assert millrace.process.wait(PATIENCE_S) == -signal.SIGABRT
