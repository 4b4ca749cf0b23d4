"""Picks the back end, and gives each test a scratch folder, the command and ZeroMQ peers."""

import os

import pytest
import zmq

from harness import DATA, PATIENCE_S, Run, run

SKIPPED = 77


def pytest_addoption(parser):
    parser.addoption("--backend", default=os.environ.get("MILLRACE_TEST_BACKEND", "cpu"))


def pytest_sessionstart(session):
    """A machine with no GPU skips the cuda run, unless the user asked for that back end."""
    if session.config.getoption("backend") != "cuda":
        return
    probe = run("run", "--backend", "cuda")
    if probe.returncode != 0:
        is_demanded = os.environ.get("MILLRACE_TEST_BACKEND") == "cuda"
        pytest.exit(probe.stderr.decode(), returncode=1 if is_demanded else SKIPPED)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Relative names keep specs short, and ipc:// paths under their length limit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MILLRACE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def backend(request):
    return request.config.getoption("backend")


@pytest.fixture
def start(backend):
    """Starts `millrace run`, and returns once it is ready."""
    runs = []

    def start(arguments, **options):
        runs.append(Run(backend, arguments, **options))
        runs[-1].expect(f"millrace: ready on {backend}")
        return runs[-1]

    yield start
    for each in runs:
        each.close()


@pytest.fixture
def peer():
    """Makes a ZeroMQ socket, whose calls fail rather than hang. `alone` gives it a new context."""
    contexts = [zmq.Context()]
    sockets = []

    def peer(kind, *, connect=None, bind=None, alone=False, **options):
        contexts.extend([zmq.Context()] if alone else [])
        socket = contexts[-1 if alone else 0].socket(kind)
        sockets.append(socket)
        socket.rcvtimeo = socket.sndtimeo = PATIENCE_S * 1000
        for name, value in options.items():
            setattr(socket, name, value)
        if bind:
            socket.bind(bind)
        else:
            socket.connect(connect)
        return socket

    yield peer
    for context in contexts:
        context.destroy(linger=0)


@pytest.fixture
def real_logs():
    logs = sorted(DATA.glob("*.log"))
    if not logs:
        pytest.skip(f"no logs in {DATA}; set MILLRACE_TEST_DATA")
    return b"".join(log.read_bytes().removesuffix(b"\n") + b"\n" for log in logs)
