"""--metrics, millrace top, and what systemd is told."""

import contextlib
import os
import pty
import re
import select
import shutil
import socket
import subprocess
import termios
import threading
from pathlib import Path
from signal import SIGTERM

import pytest

from harness import MILLRACE, PATIENCE_S, join, numbered, run
from watching import MAY_HANG, METRICS, address, await_status, get, moody

ODD_NAME = 'a"b\\c\nd\x1b[31m\udcff'


@pytest.fixture
def counted(start):
    """A run that has passed 2 lines, filtered 3, failed none and refused 1."""
    Path("words").write_text("keep\n")
    outputs = f"--out 'lines:{ODD_NAME}' --dead-letter lines:dead"
    millrace = start(f"{METRICS} --max-message 1KiB --stage pass --stage match:words {outputs}")
    millrace.feed(join([b"x" * 2000, b"keep", b"a", b"b", b"c", b"keep"]))
    await_status(millrace, lambda status: status["sinks"][0]["sent"] == 2)
    return millrace


def test_promtool_accepts_the_metrics(counted):
    if not shutil.which("promtool"):
        pytest.skip("there is no promtool")
    text = get(counted, "/metrics")[1].encode()
    check = ["promtool", "check", "metrics"]
    done = subprocess.run(check, input=text, capture_output=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_clients_that_never_finish_do_not_shut_a_probe_out(start):
    millrace = start(METRICS)
    host, port = address(millrace).split(":")
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(socket.create_connection((host, port))) for _ in range(150)]
        slow[-1].sendall(b"GET /met")
        assert get(millrace, "/healthz")[0] == 200
        slow[-1].sendall(b"rics HTTP/1.0\r\n\r\n")  # so no time-out made the room
        assert b" 200 " in slow[-1].recv(100)


def test_a_slow_stage_that_works_through_a_backlog_has_not_stalled(start):
    """Its first job is 512 messages of 5 ms, one after another.

    A crowded machine can cause a true stall, but not in every run.
    """
    stage = f"{moody()},define=MR_STAGE_GROUP=MR_BLOCK"

    def count_stalls():
        millrace = start(f"{METRICS} --blocks 1 --stage {stage}")
        millrace.feed(b"s\n" * 513)
        return await_status(millrace, lambda status: status["passed"] == 513)["stalls"]

    is_blind = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"  # the roster cannot be called then
    assert any(count_stalls() == 0 or is_blind for _ in range(3))


def test_the_pages_and_top_have_the_counts_and_escape_users_text(counted):
    await_status(counted, lambda status: status["state"] == "degraded")
    await_status(counted, lambda status: status["bottleneck"]["at"] == "sources")
    lines = get(counted, "/metrics")[1].split("\n")
    series = dict(line.rsplit(" ", 1) for line in lines if line.startswith("millrace_"))
    sink = 'sink="0",spec="lines:a\\"b\\\\c\\nd\x1b[31m\xff"'
    expected = {
        "accepted_total": "5",
        'verdicts_total{verdict="filtered"}': "3",
        'source_dropped_total{source="0",spec="lines:-",cause="refused"}': "1",
        'stage_verdicts_total{stage="0",spec="pass",verdict="passed"}': "5",
        'stage_verdicts_total{stage="1",spec="match:words",verdict="filtered"}': "3",
        f"sink_sent_total{{{sink}}}": "2",
        'latency_seconds_bucket{le="+Inf"}': series["millrace_latency_seconds_count"],
    }
    assert {name: series.get(f"millrace_{name}") for name in expected} == expected
    assert int(series["millrace_latency_seconds_count"]) > 0
    code, text = get(counted, "/healthz")
    assert code == 503 and text.startswith("degraded: lines:-: refused line 1")
    assert (get(counted, "/")[0], get(counted, "/metrics", "POST")[0]) == (404, 405)

    screen = run("top", address(counted), "--once").stdout.decode()
    assert (
        "accepted 5: passed 2, filtered 3" in screen and "lost 1: lines:-: refused line 1" in screen
    )
    assert 'lines:a"b\\c\\x0ad\\x1b[31m' in screen and "dead letters: lines:dead" in screen


def takes_turns(backend):
    return backend == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def await_screen(terminal, pattern):
    screen = b""
    while not re.search(pattern, screen):
        assert select.select([terminal], [], [], PATIENCE_S)[0], screen
        screen += os.read(terminal, 4096)


def test_top_takes_a_url_fits_a_narrow_terminal_and_quits_on_q(start):
    millrace = start(f"{METRICS} --stage pass")
    terminal, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 40))
    mode = termios.tcgetattr(theirs)
    command = ["setsid", "--ctty", "--wait", MILLRACE, "top", f"http://{address(millrace)}/metrics"]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env) as top:
        try:
            end = rb"\x1b\[K\r\n"
            await_screen(terminal, rb"shed +lost" + end + rb"lines:-" + end + rb"( +0){5}" + end)
            os.write(terminal, b"q")
            while top.poll() is None:
                if select.select([terminal], [], [], 0.05)[0]:
                    os.read(terminal, 4096)
            assert top.returncode == 0 and termios.tcgetattr(terminal) == mode
        finally:
            top.kill()
            os.close(terminal)
            os.close(theirs)


def test_top_draws_on_a_terminal_and_points_at_the_slow_stage(start, backend):
    if takes_turns(backend):
        pytest.skip("the keeper cannot look while a launch blocks")
    Path("in").write_bytes(b"slow\n" * 1_000_000)
    stages = f"--stage pass --stage {moody()} --stage pass"
    millrace = start(f"{METRICS} --ring 4KiB --in lines:in {stages}")
    terminal, theirs = pty.openpty()
    command, env = [MILLRACE, "top", address(millrace)], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=subprocess.PIPE, env=env) as top:
        try:
            heading = rb"\x1b\[Hrunning.*\nbottleneck: the stage custom:moody.c"
            await_screen(terminal, heading + rb"(.*\n)+> +[1-9].* custom:moody.c")
            millrace.close()
            assert top.wait(PATIENCE_S) == 1 and b"no answer from" in top.stderr.read()
        finally:
            top.kill()
            os.close(terminal)
            os.close(theirs)


class Systemd:
    """The socket that a service reports to."""

    def __init__(self, name):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.settimeout(PATIENCE_S)
        self.socket.bind(f"\0millrace-test-{os.getpid()}-{name}")
        path = "@" + self.socket.getsockname()[1:].decode()
        self.env = {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "1000000", **MAY_HANG}

    def await_report(self, words):
        while words not in (report := self.socket.recv(4096).decode()):
            pass
        return report.split("\n")


def test_a_stall_is_told_to_all_and_only_a_stages_starves_the_watchdog(start, backend):
    """The two runs share the seconds that it takes."""
    for_full, for_hung = Systemd("full"), Systemd("hung")
    with for_full.socket, for_hung.socket:
        full = start(f"{METRICS} --out push:ipc://out", env=for_full.env)
        full.feed(join(numbered(10)))
        hung = start(f"{METRICS} --stage {moody()} --stop-timeout 100ms", env=for_hung.env)
        assert for_hung.await_report("") == ["READY=1"]
        assert "WATCHDOG=1" in for_hung.await_report("STATUS=")
        hung.feed(b"good\n")
        await_status(hung, lambda status: status["passed"])
        hung.feed(b"hangs\n")

        cause = "stalled: the sink push:ipc://out is full: it has no peer"
        assert for_full.await_report(cause) == ["WATCHDOG=1", f"STATUS={cause}"]
        assert get(full, "/healthz") == (503, cause + "\n")
        full.close()

        report = for_hung.await_report("stalled")
        assert "WATCHDOG=1" not in report and get(hung, "/healthz")[0] == 503
        if not takes_turns(backend):
            cause = "the stage custom:moody.c holds message number 1 of source 0"
            for_hung.await_report(cause)
            hung.expect(cause)
        hung.process.send_signal(SIGTERM)
        for_hung.await_report("STOPPING=1")
        hung.wait(status=1)


@pytest.mark.parametrize("wrong", ["9464", ":9464", "127.0.0.1:", "127.0.0.1:65536", "[::1]:x"])
def test_a_wrong_address_is_named(wrong):
    for arguments in (["run", "--metrics", wrong], ["top", wrong]):
        done = run(*arguments)
        assert done.returncode == 2 and f"'{wrong}' is not HOST:PORT".encode() in done.stderr


def test_a_port_that_is_taken_touches_no_output_and_does_not_fool_top():
    def answer(server):
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n{}")

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE_S)
        taken = f"127.0.0.1:{server.getsockname()[1]}"
        done = run("run", "--metrics", taken, "--out", "lines:out")
        assert done.returncode == 2 and b"already in use" in done.stderr
        assert not Path("out").exists()
        stranger = threading.Thread(target=answer, args=[server])
        stranger.start()
        done = run("top", taken)
        stranger.join()
        assert done.returncode == 1 and b"is not a millrace run" in done.stderr
