"""Workers that share a stream, through a death and a restart."""

import os

import nats_kit
from harness import numbered
from network import wait_until

has_nats, serve, server = nats_kit.has_nats, nats_kit.serve, nats_kit.server


def test_every_result_arrives_once_though_a_worker_dies_and_the_server_restarts(start, server):
    sent = numbered(100_000)
    # A crowded machine can make any delivery late, and none may be given up for that.
    worker = f"--in {server.source},ack_wait=2s,max_deliver=1000 --out {server.sink}"
    server.client.publish("events", sent[:20_000])

    # Once this pipe is full, the first holds inputs whose results the server has already stored.
    os.mkfifo("pipe")
    with open("pipe", "rb+", buffering=0):
        doomed = start(f"{worker} --out lines:pipe")
        doomed.expect("lines:pipe: stalled")
        survivors = [start(worker), start(worker)]
        server.client.publish("events", sent[20_000:70_000])
        doomed.close()

    server.stop()
    server.start()
    server.client.publish("events", sent[70_000:])
    wait_until(lambda: server.client.count("scores") >= len(sent))
    server.client.await_unacknowledged(0)
    assert sorted(server.client.payloads("scores")) == sorted(sent)
    assert all(each.process.poll() is None for each in survivors)
