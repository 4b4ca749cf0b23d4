"""How the ZeroMQ sockets find, admit and give up their peers."""

import ctypes
import os
import resource
import socket
import subprocess
from pathlib import Path
from signal import SIGINT

import pytest
import zmq
import zmq.auth

from harness import PATIENCE_S, free_endpoints, numbered, run
from network import wait_until
from watching import METRICS, await_peers, await_status, get


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")


def test_peers_are_counted_and_strangers_are_not(start, peer):
    (inlet,) = free_endpoints(1)
    millrace = start(f"--in pull:{inlet},bind {METRICS}")
    with socket.create_connection(("127.0.0.1", port_of(inlet))) as stranger:
        senders = [peer(zmq.PUSH, connect=inlet, alone=True) for _ in range(3)]
        await_peers(millrace, "sources", 3)
        senders[0].context.destroy(linger=0)
        await_peers(millrace, "sources", 2)
        stranger.sendall(b"\xff\0\0\0\0\0\0\0\1\x7f\3\1" + b"NONSENSE".ljust(200))
    assert "millrace_source_peers{" in get(millrace, "/metrics")[1]
    millrace.finish(signal=SIGINT)


@pytest.mark.parametrize("mode", ["", ",bind"])
def test_a_connection_is_probed_soon_enough_to_give_it_up_in_time(start, peer, mode):
    """In the kernel's table, timer 2 is the keep-alive's, in hundredths of a second."""
    (inlet,) = free_endpoints(1)
    millrace = start(f"--in pull:{inlet}{mode} {METRICS}")
    peer(zmq.PUSH, **{"connect" if mode else "bind": inlet})
    await_peers(millrace, "sources", 1)

    def timer():
        for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
            if row[3] == "01" and row[1 if mode else 2].endswith(f":{port_of(inlet):04X}"):
                return [int(field, 16) for field in row[5].split(":")]

    await_status(millrace, lambda _: timer()[0] == 2)
    assert timer()[1] <= 1000


@pytest.mark.parametrize(("source", "kind"), [("pull", zmq.PUSH), ("sub", zmq.XPUB)])
def test_a_source_that_is_turned_down_is_degraded_and_tries_again(start, peer, source, kind):
    wrong = peer(zmq.REP, bind="ipc://in", alone=True)
    millrace = start(f"--in {source}:ipc://in --out push:ipc://out {METRICS}")
    millrace.expect("the handshake with its peer failed")
    await_status(millrace, lambda now: now["state"] == "degraded")  # which takes several failures
    code, text = get(millrace, "/healthz")
    assert code == 503 and "handshake" in text
    wrong.context.destroy(linger=0)
    sender = peer(kind, bind="ipc://in")
    assert source == "pull" or sender.recv() == b"\1"
    sender.send(b"hello")
    assert peer(zmq.PULL, bind="ipc://out").recv() == b"hello"
    millrace.finish(signal=SIGINT)


def test_a_source_whose_key_is_still_refused_fails_the_run(start):
    for name in ("server", "friend"):
        zmq.auth.create_certificates(".", name)
    os.mkdir("other")
    keys = "curve_key=../server.key_secret,curve_allow=../friend.key"
    start(f"--out push:ipc://../link,bind,{keys}", cwd="other")
    millrace = start("--in pull:ipc://link,curve_server=server.key")
    millrace.expect("the server has refused this client's key")
    assert "refused" in millrace.finish(signal=SIGINT, status=1)["losses"][0]["text"]


def test_a_sink_that_is_turned_down_tries_again(start, peer):
    wrong = peer(zmq.REP, bind="ipc://out", alone=True)
    with wrong.get_monitor_socket(zmq.EVENT_DISCONNECTED) as refusals:
        millrace = start("--out push:ipc://out")
        millrace.feed(b"hello\n")
        assert refusals.poll(PATIENCE_S * 1000)
        wrong.disable_monitor()
    wrong.context.destroy(linger=0)
    assert peer(zmq.PULL, bind="ipc://out").recv() == b"hello"
    assert millrace.finish()["sinks"][0]["sent"] == 1


def test_a_star_is_every_address_of_both_families(start, peer, ipv6):
    port = port_of(*free_endpoints(1))
    start(f"--in pull:tcp://*:{port},bind --out push:ipc://out")
    receiver = peer(zmq.PULL, bind="ipc://out")
    for host in ("127.0.0.1", "[::1]"):
        peer(zmq.PUSH, connect=f"tcp://{host}:{port}", ipv6="[" in host).send_string(host)
        assert receiver.recv_string() == host


def use_own_hosts_file():
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_user, new_mounts, bind = 0x10000000, 0x20000, 0x1000
    assert libc.unshare(new_user | new_mounts) == 0
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"0 {user} 1"),
        ("gid_map", f"0 {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)
    assert libc.mount(b"hosts", b"/etc/hosts", None, bind, None) == 0


@pytest.mark.parametrize(
    ("name", "mode", "address"),
    [
        ("six", "", "[::1]"),
        ("six", ",bind", "[::1]"),
        ("both", "", "[::1]"),
        ("both", "", "127.0.0.1"),
    ],
)
def test_a_name_may_have_addresses_of_either_family(start, peer, ipv6, name, mode, address):
    Path("hosts").write_text("::1 six both\n127.0.0.1 both\n")
    port = port_of(*free_endpoints(1))
    try:
        start(
            f"--in pull:tcp://{name}:{port}{mode} --out push:ipc://out",
            preexec_fn=use_own_hosts_file,
        )
    except subprocess.SubprocessError:
        pytest.skip("no mount namespace can be made")
    place = {"connect" if mode else "bind": f"tcp://{address}:{port}"}
    peer(zmq.PUSH, ipv6="[" in address, **place).send(b"hello")
    assert peer(zmq.PULL, bind="ipc://out").recv() == b"hello"


def crowd(start, peer, transport):
    """Starts a source with too few descriptors for its senders, each of which sends its number."""
    inlet = "ipc://in" if transport == "ipc" else free_endpoints(1)[0]
    receiver = peer(zmq.PULL, bind="ipc://out")
    millrace = start(f"--in pull:{inlet},bind --out push:ipc://out {METRICS}")
    await_status(millrace, lambda now: now["sinks"][0]["peers"] == 1)
    limit = len(os.listdir(f"/proc/{millrace.process.pid}/fd")) + 40
    resource.prlimit(millrace.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    senders = {line: peer(zmq.PUSH, connect=inlet) for line in numbered(100)}
    for line, sender in senders.items():
        sender.send(line)
    millrace.expect("peers are waiting to connect, and the process is out of descriptors")
    return millrace, senders, receiver


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_peers_past_the_limit_of_descriptors_wait_their_turn(start, peer, transport):
    millrace, senders, receiver = crowd(start, peer, transport)
    wait_until(lambda: get(millrace, "/healthz")[0] == 503)  # one more may just have been let in
    while senders:
        senders.pop(receiver.recv()).close()
    assert millrace.finish(signal=SIGINT)["accepted"] == 100


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_peers_that_still_wait_at_the_end_fail_the_run(start, peer, transport):
    millrace, _, _ = crowd(start, peer, transport)
    summary = millrace.finish(signal=SIGINT, status=1)
    assert summary["accepted"] < 100 and "out of descriptors" in str(summary["losses"])


def test_a_wrong_call_leaves_no_socket_file():
    sockets = ["--in", "pull:ipc://in,bind", "--out", "push:ipc://out,bind"]
    done = run("run", "--backend", "cpu", *sockets, "--in", "lines:absent")
    assert done.returncode == 2 and not os.listdir()
