"""Processes that attach to `millrace run --serve shm:`, and what happens when either side dies."""

import os
import random
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGSTOP

import pytest

from harness import MILLRACE, PATIENCE_S, grep, join, numbered, run

ATTACH = ["run", "--attach", "shm:gpu"]


@pytest.fixture
def attach():
    """Starts a client, and returns once it is ready."""
    clients = []

    def attach(*arguments, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        client = subprocess.Popen([MILLRACE, *ATTACH, *arguments], **pipes | options)
        clients.append(client)
        assert b"ready" in client.stderr.readline()
        return client

    yield attach
    for client in clients:
        with client:
            client.kill()


def ask(client, line):
    client.stdin.write(line)
    client.stdin.flush()
    return client.stdout.readline()


def test_clients_at_once_each_get_what_grep_gives(start, real_logs, backend):
    Path("patterns").write_text("error\nWARN\nfailure\n")
    server = start("--serve shm:gpu --stage match:patterns")
    texts = [real_logs[i::3] if i else real_logs for i in range(4)]
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda text: run(*ATTACH, text=text), texts))
    for text, result in zip(texts, results, strict=True):
        assert (result.returncode, result.stdout) == (0, grep("patterns", text))
        assert f"ready on {backend} (".encode() in result.stderr
    summary = server.finish(signal=SIGINT)
    assert summary["passed"] == sum(result.stdout.count(b"\n") for result in results)
    assert not Path("gpu").exists()


def test_a_client_loads_no_cuda_and_is_told_why_a_message_failed(start, attach):
    server = start("--serve shm:gpu --stage pass,part=3")
    client = attach("--dead-letter", "lines:-", "--out", "lines:out")
    assert ask(client, b"one part\n") == b"one part\n"
    assert b"pass: failed message 0 of source 0: it lacks" in client.stderr.readline()
    assert "libcuda" not in Path(f"/proc/{client.pid}/maps").read_text()
    assert server.finish(signal=SIGINT)["failed"] == 1 and "theirs to report" in server.notes


def held_by(process):
    """Descriptors of shared memory and of clients, and mappings of the former."""
    folder = Path(f"/proc/{process.pid}")
    links = []
    for descriptor in (folder / "fd").iterdir():
        with suppress(FileNotFoundError):  # it has just been closed
            links.append(os.readlink(descriptor))
    count = sum(any(word in link for word in ("socket:", "pidfd", "memfd")) for link in links)
    return count + (folder / "maps").read_text().count("memfd:millrace")


def test_clients_are_killed_200_times_while_a_steady_one_loses_nothing(start, attach):
    def kill(seed):
        chance = random.Random(seed)
        words = [MILLRACE, *ATTACH, "--in", "raw:/dev/zero,size=500", "--out", "raw:/dev/null"]
        with subprocess.Popen(words, stderr=subprocess.PIPE) as victim:
            said = victim.stderr.readline() if seed % 4 else b"ready"  # else it may die attaching
            threading.Event().wait(chance.random() * 0.005)
            if seed % 8 == 1:
                victim.send_signal(SIGSTOP)
            victim.kill()
        assert b"ready" in said

    server = start("--serve shm:gpu,max_message=1KiB")
    steady, sent = attach(), 0
    assert ask(steady, b"first\n") == b"first\n"
    before = held_by(server.process)
    with ThreadPoolExecutor(4) as threads:
        kills = [threads.submit(kill, seed) for seed in range(200)]
        for each in kills:
            lines = join(numbered(sent + 20)[sent:])
            assert ask(steady, lines) + steady.stdout.read(len(lines) - 9) == lines
            sent += 20
            each.result(PATIENCE_S)
    for _ in range(PATIENCE_S * 100):
        if held_by(server.process) == before:
            break
        threading.Event().wait(0.01)
    assert held_by(server.process) == before
    assert steady.communicate(timeout=PATIENCE_S)[0] == b"" and steady.returncode == 0
    summary = server.finish(signal=SIGINT)
    assert summary["passed"] > sent and not summary["failed"] and not summary["error"]


@pytest.mark.parametrize(
    ("signal", "words"), [(SIGKILL, b"the server has gone"), (SIGINT, b"the server is stopping")]
)
def test_the_end_of_the_server_is_an_error_and_another_can_follow(start, attach, signal, words):
    for _ in range(2):
        server, client = start("--serve shm:gpu"), attach()
        assert ask(client, b"answered\n") == b"answered\n"
        server.process.send_signal(signal)
        assert client.wait(PATIENCE_S) == 1 and words in client.stderr.read()
        server.process.wait(PATIENCE_S)


@pytest.mark.parametrize(("option", "mode"), [("", 0o600), (",mode=666", 0o666)])
def test_the_sockets_mode_decides_who_may_attach(start, option, mode):
    start(f"--serve shm:gpu{option}", umask=0o022)
    assert stat.S_IMODE(os.stat("gpu").st_mode) == mode
    if os.geteuid() != 0:
        pytest.skip("only root can try as another user")
    os.chmod(".", 0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        os.seteuid(65534)
        try:
            refusal = stranger.connect_ex("gpu")
        finally:
            os.seteuid(0)
    assert bool(refusal) == (mode == 0o600)


def test_wrong_calls_are_named_and_leave_files_alone(start):
    Path("precious").write_text("kept")
    start("--serve shm:gpu")
    for arguments, words in [
        ("--serve shm:precious", "exists, and is not a socket"),
        ("--serve shm:gpu", "another program has the socket"),
        ("--serve shm:other,mode=rw", "not an octal file mode"),
        ("--serve shm:other,clients=65", "clients"),
        ("--serve shm:other --serve shm:third", "one shm server"),
        ("--serve shm:" + "x" * 200, "a socket's may have 107"),
        ("--serve shm:other --stage flows", "its flush would reach none"),
        ("--serve shm:other --out lines:-", "give them the sinks"),
        ("--attach shm:nobody", "cannot reach a server at 'nobody'"),
        ("--attach gpu", "write shm:SOCKET_PATH"),
        ("--attach shm:gpu --stage pass", "a stage is for the server"),
        ("--attach shm:gpu --max-message 5MiB", "over the server's limit of 4194304"),
    ]:
        backend = [] if "attach" in arguments else ["--backend", "cpu"]
        result = run("run", *backend, *arguments.split())
        assert result.returncode == 2 and words in result.stderr.decode(), arguments
    assert Path("precious").read_text() == "kept" and not Path("other").exists()
    assert run(*ATTACH, text=b"still served\n").stdout == b"still served\n"
