"""Runs the command, and the independent programs that it is compared with."""

import contextlib
import fcntl
import itertools
import json
import os
import shlex
import socket
import subprocess
import termios
import threading
import time
import zlib
from pathlib import Path

MILLRACE = os.path.abspath(os.environ.get("MILLRACE", "build/release/bin/millrace"))
DATA = Path(os.environ.get("MILLRACE_TEST_DATA", Path(__file__).parent / "../../../shared/data"))
IN_CHECKOUT = Path(__file__).parent / "../../examples/stages"
EXAMPLES = Path(os.environ.get("MILLRACE_TEST_EXAMPLES", IN_CHECKOUT)).resolve()
PATIENCE_S = 120  # only a failing test waits this long


def run(*arguments, text=b""):
    return subprocess.run(
        [MILLRACE, *arguments], input=text, capture_output=True, timeout=PATIENCE_S
    )


def grep(patterns, text, *flags):
    command = ["grep", "-aF", *flags, "-f", patterns]
    done = subprocess.run(command, input=text, capture_output=True, env={"LC_ALL": "C"})
    assert done.returncode in (0, 1), done.stderr
    return done.stdout


def join(lines):
    return b"".join(line + b"\n" for line in lines)


def split(text):
    """Unlike splitlines, it leaves a CR alone."""
    return text.split(b"\n")[:-1]


def numbered(count, size=8):
    return [(b"%d" % i).ljust(size, b".") for i in range(count)]


def feed_slowly(millrace, content):
    """Has each byte read on its own."""
    deadline = time.monotonic() + PATIENCE_S
    for at in range(len(content)):
        millrace.feed(content[at : at + 1])
        while any(fcntl.ioctl(millrace.process.stdin, termios.FIONREAD, bytes(4))):
            assert time.monotonic() < deadline
            os.sched_yield()


def shared_stage(name, text):
    """Links a stage and a cache into the test's folder, so that a session compiles it once."""
    session = Path.cwd().parents["PYTEST_XDIST_WORKER" in os.environ]
    shared = session / f"stage-{zlib.crc32(text.encode()):08x}"
    (shared / "cache").mkdir(parents=True, exist_ok=True)
    if not Path(name).exists():
        Path("draft").write_text(text)
        Path("draft").rename(shared / name)  # other workers may be reading it
        Path(name).symlink_to(shared / name)
        Path("cache").symlink_to(shared / "cache")
    return f"custom:{name}"


def claim_ports(claim):
    """Binds `claim` to the name of a range that no other worker has, of this suite or any other."""
    for first in range(12000, 32000, 100):
        with contextlib.suppress(OSError):
            claim.bind(f"\0millrace-test-ports-{first}")
            return range(first, first + 100)
    raise OSError("every range of ports is claimed")


def ports_of_this_worker():
    """Below those that the kernel hands out."""
    with socket.socket(socket.AF_UNIX) as claim:
        for port in itertools.cycle(claim_ports(claim)):
            with contextlib.suppress(OSError):
                socket.create_server(("127.0.0.1", port)).close()
                yield port


PORTS = ports_of_this_worker()


def free_endpoints(count):
    return [f"tcp://127.0.0.1:{next(PORTS)}" for _ in range(count)]


class Run:
    """One `millrace run`. Its standard output goes to a file unless `stdout` says otherwise."""

    def __init__(self, backend, arguments, env=None, **options):
        command = [MILLRACE, "run", "--backend", backend, "--summary", "summary.json"]
        command += ["--stop-timeout", f"{PATIENCE_S}s", *shlex.split(arguments)]
        with open("stdout", "wb") as stdout:
            options = {"stdin": subprocess.PIPE, "stdout": stdout, **options}
            self.process = subprocess.Popen(
                command, stderr=subprocess.PIPE, env={**os.environ, **(env or {})}, **options
            )
        self.notes = ""
        self._has_ended = False
        self._news = threading.Condition()
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def _listen(self):
        for line in self.process.stderr:
            with self._news:
                self.notes += line.decode(errors="replace")
                self._news.notify_all()
        with self._news:
            self._has_ended = True
            self._news.notify_all()

    def expect(self, words):
        """Waits for `words` on standard error."""
        with self._news:
            self._news.wait_for(lambda: words in self.notes or self._has_ended, PATIENCE_S)
            assert words in self.notes

    def feed(self, text):
        self.process.stdin.write(text)
        self.process.stdin.flush()

    def finish(self, text=b"", *, signal=None, status=0):
        """Ends standard input or sends a signal, checks the books, and returns the summary."""
        if signal:
            self.process.send_signal(signal)
        elif self.process.stdin:
            self.feed(text)
            self.process.stdin.close()
        return self.wait(status)

    def wait(self, status=0, outputs=None):
        """`outputs` is for stages that do not make one of each message that passes.

        It is a count, or a list of one for each sink.
        """
        self.process.wait(PATIENCE_S)
        self._listener.join()
        assert self.process.returncode == status
        # A sanitizer's report can come with the very status that a test expects.
        assert all(line.startswith("millrace: ") for line in self.notes.splitlines())
        summary = json.loads(Path("summary.json").read_text())
        verdicts = sum(summary[key] for key in ("passed", "filtered", "dropped", "failed"))
        assert summary["accepted"] == verdicts
        owed = summary["passed"] if outputs is None else outputs
        for index, sink in enumerate(summary["sinks"]):
            expected = owed[index] if isinstance(owed, list) else owed
            assert sink["sent"] + sink["dropped"] == expected
        return summary

    @property
    def output(self):
        return Path("stdout").read_bytes()

    def close(self):
        self.process.kill()
        self.process.wait()
        self._listener.join()
        print(self.notes)  # pytest shows it if the test failed
