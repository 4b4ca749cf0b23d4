"""A real nats-server on loopback, and a client of its text protocol that is not libnats."""

import json
import os
import shutil
import socket
import subprocess
from collections import namedtuple
from contextlib import suppress
from functools import cache
from pathlib import Path
from signal import SIGCONT, SIGINT

import pytest

from harness import PATIENCE_S, PORTS, run
from network import wait_until

UNPACKED = Path(__file__).parent / "../../build/nats-server"
SERVER = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin:{UNPACKED.resolve()}")
SECOND_NS = 10**9

Reply = namedtuple("Reply", "payload headers")


class Client:
    def __init__(self, connection, tls=None, **credentials):
        self.socket, self.reader = connection, connection.makefile("rb")
        assert self.reader.readline().startswith(b"INFO ")
        if tls:
            self.socket = tls.wrap_socket(connection, server_hostname="127.0.0.1")
            self.reader = self.socket.makefile("rb")
        hello = json.dumps({"verbose": False, "headers": True, **credentials}).encode()
        self.socket.sendall(b"CONNECT %s\r\nSUB inbox 1\r\n" % hello)

    def close(self):
        self.reader.close()
        self.socket.close()

    def receive(self):
        while not (line := self.reader.readline()).startswith((b"MSG ", b"HMSG ")):
            assert line.startswith((b"PING", b"INFO")), line
            if line.startswith(b"PING"):
                self.socket.sendall(b"PONG\r\n")
        words = line.split()
        content = self.reader.read(int(words[-1]) + 2)[:-2]
        if words[0] == b"MSG":
            return Reply(content, {})
        header_bytes = int(words[-2])
        lines = content[:header_bytes].decode().split("\r\n")[1:-2]
        return Reply(content[header_bytes:], dict(line.split(": ", 1) for line in lines))

    def send(self, subject, payload):
        self.socket.sendall(
            b"PUB %s inbox %d\r\n%s\r\n" % (subject.encode(), len(payload), payload)
        )

    def call(self, name, /, **request):
        self.send(f"$JS.API.{name}", json.dumps(request).encode() if request else b"")
        reply = json.loads(self.receive().payload)
        assert "error" not in reply, reply
        return reply

    def add_stream(self, name, **settings):
        self.call(f"STREAM.CREATE.{name}", **{"name": name, "subjects": [name], **settings})

    def add_consumer(self, stream, name, **settings):
        config = {"durable_name": name, "ack_policy": "explicit", **settings}
        self.call(f"CONSUMER.DURABLE.CREATE.{stream}.{name}", stream_name=stream, config=config)

    def publish(self, subject, payloads):
        """The server stores them in order, so only the last needs its word."""
        head = b"PUB " + subject.encode()
        self.socket.sendall(b"".join(b"%s %d\r\n%s\r\n" % (head, len(p), p) for p in payloads[:-1]))
        self.send(subject, payloads[-1])
        assert "error" not in json.loads(self.receive().payload)

    def publish_with_header(self, subject, header, payload):
        head = f"NATS/1.0\r\n{header}\r\n\r\n".encode()
        sizes = b"%d %d" % (len(head), len(head + payload))
        self.socket.sendall(
            b"HPUB %s inbox %s\r\n%s\r\n" % (subject.encode(), sizes, head + payload)
        )
        self.receive()

    def overhear_answers(self, sequence):
        """From now on it receives what workers say of that message's first delivery."""
        self.socket.sendall(b"SUB $JS.ACK.events.workers.1.%d.> 2\r\n" % sequence)

    def count(self, stream):
        return self.call(f"STREAM.INFO.{stream}")["state"]["messages"]

    def read(self, stream):
        """All that the stream holds."""
        count = self.count(stream)
        self.add_consumer(stream, "reader", ack_policy="none", mem_storage=True)
        replies = []
        while batch := min(count - len(replies), 10000):
            self.send(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.reader", b"%d" % batch)
            replies += [self.receive() for _ in range(batch)]
        self.call(f"CONSUMER.DELETE.{stream}.reader")
        return replies

    def payloads(self, stream):
        return [reply.payload for reply in self.read(stream)]

    def consumer(self):
        return self.call("CONSUMER.INFO.events.workers")

    def await_unacknowledged(self, count):
        """Waits until that many are either undelivered or in some worker's hands."""

        def is_so():
            state = self.consumer()
            return state["num_pending"] + state["num_ack_pending"] == count

        wait_until(is_so)


class Server:
    """Its source reads the stream `events`, and its sink writes to `scores`."""

    def __init__(self, settings, **login):
        self.port, self.login = next(PORTS), login
        self.url = f"jetstream:nats://127.0.0.1:{self.port}"
        self.source = f"{self.url},stream=events,consumer=workers"
        self.sink = f"{self.url},subject=scores"
        self.process = self.client = None
        Path("server.conf").write_text(
            f'listen: "127.0.0.1:{self.port}"\njetstream {{ store_dir: store }}\n{settings}'
        )

    def start(self):
        command = [SERVER, "--config", "server.conf", "--log", "server.log"]
        self.process = subprocess.Popen(command, env={"GOMAXPROCS": "2"})
        wait_until(self._connect)

    def _connect(self):
        assert self.process.poll() is None, Path("server.log").read_text()
        with suppress(ConnectionRefusedError):
            connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)
            self.client = Client(connection, **self.login)
        return self.client

    def stop(self, signal=SIGINT):
        if self.client:
            self.client.close()
        self.client = None
        self.process.send_signal(signal)
        self.process.send_signal(SIGCONT)
        self.process.wait(PATIENCE_S)


@cache
def lacks_libnats():
    return b"no libnats" in run("run", "--backend", "cpu", "--in", "jetstream:none").stderr


@pytest.fixture
def has_nats(monkeypatch):
    # libnats's threads last until the exit, and TSan would wait a second for them.
    monkeypatch.setenv("TSAN_OPTIONS", os.environ.get("TSAN_OPTIONS", "") + " atexit_sleep_ms=0")
    if not SERVER:
        pytest.skip("there is no nats-server; ./dev prepare unpacks one")
    if lacks_libnats():
        pytest.skip("this build has no libnats")


@pytest.fixture
def serve(has_nats):
    """Starts a server with further settings. The client logs in with the keywords."""
    servers = []

    def serve(settings="", **login):
        servers.append(Server(settings, **login))
        servers[-1].start()
        return servers[-1]

    yield serve
    for each in servers:
        each.stop(9)


@pytest.fixture
def server(serve):
    """One that has both streams."""
    server = serve()
    server.client.add_stream("events")
    server.client.add_stream("scores")
    return server
