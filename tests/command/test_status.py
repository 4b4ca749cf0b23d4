"""What a run tells of its losses, and what cannot keep it from telling or from stopping."""

import contextlib
import json
import os
import resource
import socket
import subprocess
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM

import pytest
import zmq

from harness import MILLRACE, PATIENCE_S, join, numbered, run, shared_stage
from watching import METRICS, address, await_status, get, moody

SECRETIVE = """\
#define MR_STAGE_OPTIONS(X) X(text, key, "", "a secret")
#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call) { return mr_input(call).size ? MR_PASS : MR_FAIL; }
"""


def metrics(millrace):
    lines = get(millrace, "/metrics")[1].splitlines()
    return dict(line[9:].rsplit(" ", 1) for line in lines if line.startswith("millrace_"))


@pytest.fixture
def spawn(backend):
    """Starts a run whose standard error the harness does not read."""
    processes = []

    def spawn(*arguments, **options):
        command = [MILLRACE, "run", "--backend", backend, *arguments]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, **options))
        return processes[-1]

    yield spawn
    for process in processes:
        with process:
            process.kill()


def test_a_loss_is_in_the_health_the_metrics_the_summary_and_the_status(start):
    millrace = start(f"{METRICS} --max-message 100 --stage {moody()}")
    assert get(millrace, "/healthz")[0] == 200 and metrics(millrace)["loss_causes"] == "0"
    millrace.feed(join([b"x" * 101, b"fails", b"good", b"fails"]))
    await_status(millrace, lambda now: now["lost"] == 3 and now["state"] == "degraded")
    assert get(millrace, "/healthz")[0] == 503
    assert [metrics(millrace)[name] for name in ("lost_total", "loss_causes")] == ["3", "2"]
    losses = millrace.finish(status=1)["losses"]
    assert [(each["spec"], each["count"]) for each in losses] == [("lines:-", 1), ("the stages", 2)]
    assert "lines:-: lost 1: refused line 1" in millrace.notes


def test_a_clients_bad_request_does_not_fail_the_server(start, peer):
    millrace = start(f"{METRICS} --max-message 100 --stage {moody()} --serve router:ipc://s,bind")
    client = peer(zmq.REQ, connect="ipc://s")
    for request in (b"fails", b"x" * 101):
        client.send(request)
        assert client.recv().startswith(b"millrace:")
    assert get(millrace, "/healthz")[0] == 200
    millrace.process.send_signal(SIGINT)
    assert millrace.process.wait(PATIENCE_S) == 0
    summary = json.loads(Path("summary.json").read_text())
    assert (summary["failed"], summary["refused"], summary["losses"]) == (1, 1, [])


def test_what_a_sink_still_holds_is_not_called_sent(start):
    os.mkfifo("pipe")
    millrace = start(f"{METRICS} --out lines:pipe")
    millrace.feed(join(numbered(10)))
    status = await_status(millrace, lambda now: now["passed"] == 10 and now["state"] == "parked")
    assert status["sinks"][0]["sent"] == 0
    with open("pipe", "rb") as pipe:
        await_status(millrace, lambda now: now["sinks"][0]["sent"] == 10)
        millrace.finish()
        assert pipe.read() == join(numbered(10))


def test_no_page_or_note_shows_an_option(start):
    stage = shared_stage("secretive.c", SECRETIVE) + ",key=hunter2,define=SALT=0xfeed"
    millrace = start(f"{METRICS} --stage {stage} --out pub:ipc://out,bind,topic=hunter3")
    millrace.feed(b"\n")
    millrace.process.send_signal(SIGHUP)
    status = await_status(millrace, lambda now: now["failed"] and now["stages"][0]["reloads"])
    assert [status[each][0]["spec"] for each in ("stages", "sinks")] == [
        "custom:secretive.c",
        "pub:ipc://out",
    ]
    shown = "".join(get(millrace, page)[1] for page in ("/metrics", "/status", "/healthz"))
    shown += str(millrace.finish(status=1)["stages"]) + millrace.notes
    assert "hunter" not in shown and "0xfeed" not in shown


def test_a_refused_reload_is_counted(start):
    Path("words").write_text("a\n")
    millrace = start(f"{METRICS} --stage match:words")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("match:words: updated")
    os.unlink("words")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("the old version stays")
    now, labels = metrics(millrace), '{stage="0",spec="match:words"}'
    assert now[f"stage_reloads_total{labels}"] == now[f"stage_reloads_refused_total{labels}"] == "1"
    millrace.finish()


def test_a_run_that_is_killed_leaves_no_clean_summary(start):
    assert start("").finish(b"a\n")["error"] is None
    assert run("run", "--summary", "summary.json", "--stage", "wrong").returncode == 2
    assert json.loads(Path("summary.json").read_text())["error"] is None
    start("").close()
    assert "was killed" in json.loads(Path("summary.json").read_text())["error"]


def test_a_summary_on_a_standard_stream_erases_no_log(spawn):
    Path("log").write_text("earlier\n")
    with open("log", "ab") as log:
        process = spawn("--summary", "/dev/stdout", "--out", "lines:out", stdout=log)
    process.stdin.close()
    assert process.wait(PATIENCE_S) == 0
    earlier, summary = Path("log").read_text().split("\n", 1)
    assert earlier == "earlier" and json.loads(summary)["error"] is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--stage pass --out lines:new --stage match:a", "lines:new is between two stages"),
        ("--branch match:a --out lines:new --stage pass", "lines:new is between two stages"),
        ("--out lines:new --branch pass --branch match:a", "nothing can reach the branch match:a"),
        ("--out lines:new --branch match:a --branch match:a", "nothing can reach"),
    ],
)
def test_an_order_that_would_mislead_is_refused(arguments, words):
    Path("a").write_text("a\n")
    done = run("run", "--summary", "summary.json", *arguments.split())
    assert done.returncode == 2 and words in done.stderr.decode()
    assert os.listdir() == ["a"]


@pytest.mark.parametrize(
    "arguments",
    [
        "--out lines:- --stage pass --stage match:a",
        "--stage pass --dead-letter lines:dead --stage match:a",
        "--stage pass --out lines:- --branch match:a --stage pass",
    ],
)
def test_other_orders_are_taken(backend, arguments):
    Path("a").write_text("a\n")
    done = run("run", "--backend", backend, *arguments.split(), text=b"a\nb\n")
    assert (done.returncode, done.stdout) == (0, b"a\n")


@pytest.mark.parametrize("flags", ["--in lines:-,full=latest", "--out lines:-,full=latest"])
def test_with_latest_no_backlog_waits_behind_a_full_pipe(start, flags):
    """The ring and the sink's buffer would hold thousands of these, and the pipe holds 64."""
    lines = numbered(5000, 1023)
    millrace = start(f"{METRICS} {flags}", stdout=subprocess.PIPE)
    millrace.feed(join(lines))

    def is_settled(now):
        source, sink = now["sources"][0], now["sinks"][0]
        has_passed_all = now["passed"] == len(lines) and sink["backlog"] == 0
        return has_passed_all or (source["shed"] and now["accepted"] + source["shed"] >= 4999)

    await_status(millrace, is_settled)
    millrace.process.stdin.close()
    written = millrace.process.stdout.read().splitlines()
    millrace.wait()
    assert written[-1] == lines[-1] and written == sorted(written, key=lines.index)
    assert len(written) < 400


# ---- Resources ----


def test_a_full_standard_error_holds_up_neither_the_stream_nor_the_stop(spawn):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(theirs, bytes(4096))
    os.set_blocking(theirs, True)
    process = spawn("--max-message", "9", "--summary", "s", stdout=subprocess.PIPE, stderr=theirs)
    process.stdin.write(b"far too long\nok\n")
    assert process.stdout.readline() == b"ok\n"
    process.terminate()
    assert process.wait(PATIENCE_S) == 1
    assert json.loads(Path("s").read_text())["refused"] == 1
    os.close(ours)
    os.close(theirs)


def test_a_second_signal_ends_a_run_that_hangs_in_a_system_call(spawn):
    os.mkfifo("summary")
    process = spawn("--summary", "summary", "--stop-timeout", "100ms", stderr=subprocess.PIPE)
    assert b"ready" in process.stderr.readline()
    process.send_signal(SIGTERM)
    assert b"draining" in process.stderr.readline()
    assert any(b"accepted 0" in note for note in process.stderr)  # and next it opens the summary
    process.send_signal(SIGINT)
    assert process.wait(PATIENCE_S) == 1


def test_the_limit_of_descriptors_is_raised(start):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    millrace = start("", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)))
    assert resource.prlimit(millrace.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)


def test_the_pages_wait_for_a_descriptor_and_then_answer(start):
    millrace = start(METRICS)
    limits = resource.prlimit(millrace.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(millrace.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with socket.create_connection(address(millrace).split(":"), PATIENCE_S) as probe:
        probe.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        millrace.expect("--metrics: requests have to wait: Too many open files")
        resource.prlimit(millrace.process.pid, resource.RLIMIT_NOFILE, limits)
        assert b" 200 " in probe.recv(100)


def test_a_cpu_that_the_process_was_not_given_is_refused():
    given, *others = sorted(os.sched_getaffinity(0))
    if not others:
        pytest.skip("there is only one CPU")
    command = [MILLRACE, "run", "--cpus", f"{given},{others[0]}", "--in", "pull:ipc://in,bind"]
    done = subprocess.run(
        command,
        capture_output=True,
        timeout=PATIENCE_S,
        preexec_fn=lambda: os.sched_setaffinity(0, [given]),
    )
    assert done.returncode == 2 and b"CPU %d is outside" % others[0] in done.stderr
    assert os.listdir() == []
