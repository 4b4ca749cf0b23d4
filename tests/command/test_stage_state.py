"""Which stages carry state from message to message, and where such a stage is refused."""

from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest
import zmq

import nats_kit
from harness import run
from model_kit import assert_close, lstm, network, normal

has_nats, serve, server = nats_kit.has_nats, nats_kit.serve, nats_kit.server

ROWS = normal(2, 40, 3)
ROUTER = "router:ipc://server,bind"


@pytest.fixture
def dense():
    content, function = network(1, 3, 8, 2)
    Path("model.onnx").write_bytes(content)
    return function


@pytest.mark.parametrize("stage", ["chunk:2", "spectrum:64", "model:lstm.onnx"])
def test_a_router_refuses_a_stage_that_would_mix_its_clients(backend, stage):
    Path("lstm.onnx").write_bytes(lstm(1, 3, 5)[0])
    done = run("run", "--backend", backend, "--serve", ROUTER, "--stage", stage)
    assert done.returncode == 2
    assert f"the stage {stage} carries state" in done.stderr.decode()
    assert "add share_state" in done.stderr.decode()


def test_share_state_makes_one_stream_of_all_requests(start, peer):
    millrace = start(f"--serve {ROUTER},share_state --stage chunk:2")
    for request, reply in (b"abc", b"ab"), (b"x", b"cx"):
        client = peer(zmq.REQ, connect="ipc://server")
        client.send(request)
        assert client.recv() == reply
    millrace.finish(signal=SIGINT)


def test_a_model_with_no_state_is_split_among_devices(backend, dense):
    ROWS.tofile("rows")
    devices = "0,0" if backend == "cuda" else "0,1"
    arguments = f"--device {devices} --in raw:rows,size=12 --stage model:model.onnx --out raw:-"
    done = run("run", "--backend", backend, *arguments.split())
    assert done.returncode == 0, done.stderr
    assert_close(np.frombuffer(done.stdout, "float32").reshape(-1, 2), dense(ROWS))


def test_workers_on_jetstream_take_a_model_with_no_state(start, server, dense):
    server.client.publish("events", [row.tobytes() for row in ROWS])
    start(f"--in {server.source},until_empty --stage model:model.onnx --out {server.sink}").wait()
    scores = np.frombuffer(b"".join(server.client.payloads("scores")), "float32")
    assert_close(scores.reshape(-1, 2), dense(ROWS))
