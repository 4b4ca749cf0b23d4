"""The source and the sink udp:HOST:PORT, with io_uring and without."""

import ctypes
import os
import random
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGTERM
from threading import Event, Thread

import pytest
import zmq

import network
from harness import PORTS, join, numbered, run, split
from network import (
    either_way,
    family_of,
    forbid,
    freeze,
    libc,
    ports,
    ring_count,
    spell,
    wait_until,
)

own = network.own
UDP_SEGMENT, UDP_GRO, IP_RECVTTL, SO_MEMINFO = 103, 104, 12, 55
LOOPBACK = "127.0.0.1"


@pytest.fixture
def udp(own):
    """Makes a socket on loopback: connected to `port`, or else bound."""

    def udp(port=None, host=LOOPBACK):
        each = own(socket.socket(family_of(host), socket.SOCK_DGRAM))
        each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        if port:
            each.connect((host, port))
        else:
            each.bind((host, 0))
        return each

    return udp


def require_option(level, option, name):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.getsockopt(level, option, 64)
        except OSError:
            pytest.skip(f"the kernel has no {name}")


@either_way
@pytest.mark.parametrize(("host", "largest"), [(LOOPBACK, 65507), ("::1", 65527)])
def test_datagrams_of_every_size_pass_unchanged(start, udp, guard, host, largest):
    rng, receiver = random.Random(1), udp(host=host)
    ends = f"--in udp:{spell((host, 0))} --out udp:{spell(receiver.getsockname())}"
    millrace = start(ends, preexec_fn=guard)
    sender = udp(*ports(millrace), host)
    bursts = [[0], [0, 0, 1, 0], [largest], [8240] * 8, [1472, 1473, largest - 1]]
    bursts += [[rng.choice([0, 7, 64, 64, 64, 900]) for _ in range(50)] for _ in range(20)]
    for sizes in bursts:
        burst = [rng.randbytes(size) for size in sizes]
        for datagram in burst:
            sender.send(datagram)
        assert [receiver.recv(1 << 16) for _ in burst] == burst
    assert millrace.finish(signal=SIGTERM)["passed"] == sum(map(len, bursts))


@pytest.mark.parametrize(
    ("call", "rings"),
    [(None, 2), (network.IO_URING_REGISTER, 1), (network.IO_URING_ENTER, 0)],
    ids=["whole", "no provided buffers", "no entry"],
)
def test_io_uring_is_used_as_far_as_the_kernel_allows(start, udp, call, rings):
    network.require_io_uring()
    receiver = udp()
    ends = f"--in udp:{LOOPBACK}:0 --out udp:{spell(receiver.getsockname())}"
    millrace = start(ends, preexec_fn=call and forbid(call))
    sender = udp(*ports(millrace))
    for lap in range(3):
        freeze(millrace)  # so that more are waiting than the ring has buffers
        burst = [*numbered(254 + lap), b"", b"", *numbered(9)]
        for datagram in burst:
            sender.send(datagram)
        millrace.process.send_signal(SIGCONT)
        assert [receiver.recv(99) for _ in burst] == burst
    assert ring_count(millrace) == rings
    millrace.finish(signal=SIGTERM)


def test_a_host_may_be_a_name(start, udp):
    receiver = udp()
    millrace = start(f"--in udp:localhost:0 --out udp:localhost:{receiver.getsockname()[1]}")
    udp(*ports(millrace)).send(b"by name")
    assert receiver.recv(99) == b"by name"


@either_way
def test_a_truncated_datagram_is_refused_and_named(start, udp, guard):
    millrace = start(f"--in udp:{LOOPBACK}:0 --max-message 1KiB", preexec_fn=guard)
    sender = udp(*ports(millrace))
    for datagram in (b"a" * 1024, b"b" * 1025, b"c" * 60000, b"d"):
        sender.send(datagram)
    assert millrace.finish(signal=SIGTERM, status=1)["refused"] == 2
    assert millrace.output == join([b"a" * 1024, b"d"])
    for size in (1025, 60000):
        assert f"a datagram of {size} bytes, which was truncated; raise" in millrace.notes


@either_way
@pytest.mark.parametrize(("policy", "status"), [("", 1), (",full=drop", 0)])
def test_the_kernels_drops_are_counted_though_nothing_follows(start, udp, guard, policy, status):
    require_option(socket.SOL_SOCKET, SO_MEMINFO, "SO_MEMINFO")
    millrace = start(f"--in udp:{LOOPBACK}:0,rcvbuf=16KiB{policy}", preexec_fn=guard)
    sender, sent = udp(*ports(millrace)), numbered(500, 100)
    freeze(millrace)
    for datagram in sent:
        sender.send(datagram)
    millrace.process.send_signal(SIGTERM)
    summary = millrace.finish(signal=SIGCONT, status=status)
    source = summary["sources"][0]
    assert 0 < source["accepted"] == 500 - source["dropped"] < 500
    assert source["lost"] == source["dropped"] * status
    assert millrace.output == join(sent[: source["accepted"]])
    assert "the kernel is dropping datagrams" in millrace.notes


def test_each_datagram_of_a_dropped_train_is_counted(start, udp):
    require_option(socket.SOL_SOCKET, SO_MEMINFO, "SO_MEMINFO")
    require_option(socket.SOL_UDP, UDP_SEGMENT, "GSO")
    millrace = start(f"--in udp:{LOOPBACK}:0,rcvbuf=16KiB")
    sender = udp(*ports(millrace))
    sender.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 1000)
    freeze(millrace)
    for _ in range(10):
        sender.send(b"x" * 50_000)
    millrace.process.send_signal(SIGTERM)
    source = millrace.finish(signal=SIGCONT, status=1)["sources"][0]
    assert source["accepted"] + source["dropped"] == 500


@either_way
def test_an_abort_counts_what_was_waiting_in_the_socket(start, udp, guard):
    require_option(socket.SOL_SOCKET, SO_MEMINFO, "SO_MEMINFO")
    ends = f"--in udp:{LOOPBACK}:0,rcvbuf=128KiB --out push:ipc://nobody,bind --ring 4KiB"
    millrace = start(ends, preexec_fn=guard)
    sender = udp(*ports(millrace))
    for datagram in numbered(2000, 100):
        sender.send(datagram)
    millrace.process.send_signal(SIGTERM)
    millrace.expect("draining")
    source = millrace.finish(signal=SIGINT, status=1)["sources"][0]
    assert source["refused"] > 0
    assert source["accepted"] + source["refused"] + source["dropped"] == 2000


def test_a_feed_that_never_pauses_does_not_hold_up_a_stop(start, udp):
    millrace = start(f"--in udp:{LOOPBACK}:0,full=drop --stop-timeout 2s")
    sender, is_over, port = udp(), Event(), ports(millrace)[0]

    def feed():
        while not is_over.wait(0.001):
            sender.sendto(b"tick", (LOOPBACK, port))

    feeder = Thread(target=feed)
    feeder.start()
    try:
        wait_until(lambda: millrace.output)
        summary = millrace.finish(signal=SIGTERM)
    finally:
        is_over.set()
        feeder.join()
    assert millrace.output == b"tick\n" * summary["accepted"]


def test_a_capped_receive_buffer_is_named_with_its_remedy(start):
    def drop_net_admin():
        drop_from_bounding_set, net_admin = 24, 12
        libc.prctl(drop_from_bounding_set, *map(ctypes.c_long, (net_admin, 0, 0, 0)))

    millrace = start(f"--in udp:{LOOPBACK}:0,rcvbuf=1000MB,threads=2", preexec_fn=drop_net_admin)
    assert millrace.notes.count("sysctl -w net.core.rmem_max=1000000000") == 1
    assert "sysctl" not in start(f"--in udp:{LOOPBACK}:0,rcvbuf=64KiB").notes


@either_way
def test_threads_share_the_senders_and_keep_each_ones_order(start, udp, guard):
    millrace = start(f"--in udp:{LOOPBACK}:0,threads=3", preexec_fn=guard)
    senders = [udp(*ports(millrace)) for _ in range(40)]
    for turn in range(5):
        for index, sender in enumerate(senders):
            sender.send(b"%02d %d" % (index, turn))
    summary = millrace.finish(signal=SIGTERM)
    by_sender = sorted(split(millrace.output), key=lambda line: line[:2])
    assert by_sender == [b"%02d %d" % (index, turn) for index in range(40) for turn in range(5)]
    assert sum(source["accepted"] > 0 for source in summary["sources"]) > 1


@pytest.mark.parametrize("threads", [1, 2])
def test_a_second_run_cannot_share_the_port(start, threads):
    port = ports(start(f"--in udp:{LOOPBACK}:0,threads=2"))[0]
    second = run("run", "--backend", "cpu", "--in", f"udp:{LOOPBACK}:{port},threads={threads}")
    assert second.returncode == 2 and b"Address already in use" in second.stderr


def test_a_run_gets_the_port_of_one_that_has_just_been_killed(start):
    source = f"--in udp:{LOOPBACK}:{next(PORTS)}"
    for _ in range(10):
        victim = start(source).process
        victim.kill()
        victim.wait()
    assert start(source).finish(signal=SIGTERM)["accepted"] == 0


@either_way
@pytest.mark.parametrize("option", ["", ",gro"])
def test_merged_datagrams_come_out_singly(start, udp, guard, option):
    require_option(socket.SOL_UDP, UDP_SEGMENT, "GSO")
    millrace = start(f"--in udp:{LOOPBACK}:0{option}", preexec_fn=guard)
    sender, train = udp(*ports(millrace)), [*numbered(40, 100), b"short"]
    sender.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 100)
    freeze(millrace)
    laps = 8 if option else 2
    for _ in range(laps):
        sender.send(b"".join(train))
        sender.send(b"")
    millrace.process.send_signal(SIGCONT)
    millrace.finish(signal=SIGTERM)
    assert millrace.output == join([*train, b""] * laps)


@either_way
@pytest.mark.parametrize(("option", "is_merged"), [("", True), (",gso=off", False)])
def test_the_sink_sends_like_datagrams_as_one_train(start, udp, guard, option, is_merged):
    require_option(socket.SOL_UDP, UDP_GRO, "GRO")
    receiver, lines = udp(), numbered(150, 100)
    receiver.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
    start(f"--out udp:{spell(receiver.getsockname())}{option}", preexec_fn=guard).finish(
        join(lines)
    )
    trains = []
    while sum(map(len, trains)) < 15000:
        trains.append(receiver.recv(1 << 16))
    assert b"".join(trains) == b"".join(lines)
    assert (len(trains) < 150) == is_merged


def test_a_message_too_big_is_lost_and_named_and_the_stream_goes_on(start, udp):
    receiver = udp()
    millrace = start(f"--out udp:{spell(receiver.getsockname())}")
    sink = millrace.finish(join([b"before", b"x" * 65508, b"after"]), status=1)["sinks"][0]
    assert [receiver.recv(99), receiver.recv(99)] == [b"before", b"after"]
    assert (sink["sent"], sink["lost"]) == (2, 1)
    assert "message 1: its 65508 bytes are over the 65507" in millrace.notes


def deaf_address(udp, host):
    """The socket keeps the port, and others get "port unreachable"."""
    deaf = udp(host=host)
    deaf.connect(deaf.getsockname())
    return deaf, spell(deaf.getsockname())


@either_way
@pytest.mark.parametrize("host", [LOOPBACK, "::1"])
def test_datagrams_to_a_closed_port_are_lost_until_it_opens(start, udp, own, guard, host):
    deaf, address = deaf_address(udp, host)
    millrace = start(f"--out udp:{address}", preexec_fn=guard)
    millrace.feed(join(numbered(512)))
    millrace.expect("did not arrive: Connection refused; add ,lossy to allow that (512 times")
    place = deaf.getsockname()
    deaf.close()
    receiver = own(socket.socket(family_of(host), socket.SOCK_DGRAM))
    receiver.bind(place)
    sink = millrace.finish(b"one\ntwo\n", status=1)["sinks"][0]
    assert (sink["sent"], sink["lost"]) == (2, 512)
    assert [receiver.recv(9), receiver.recv(9)] == [b"one", b"two"]


def test_a_lossy_sink_does_not_mind_a_closed_port(start, udp):
    _deaf, address = deaf_address(udp, LOOPBACK)
    assert start(f"--out udp:{address},lossy").finish(join(numbered(99)))["sinks"][0]["sent"] == 99


def test_the_sink_sends_the_part_it_is_given(start, udp, peer):
    receiver = udp()
    millrace = start(f"--in pull:ipc://in,bind --out udp:{spell(receiver.getsockname())},part=1")
    sender = peer(zmq.PUSH, connect="ipc://in")
    sender.send_multipart([b"a", b"b", b"c"])
    sender.send(b"d")
    sender.send_multipart([b"e", b"f"])
    assert [receiver.recv(9), receiver.recv(9)] == [b"b", b"f"]
    millrace.expect("has no part 1")


@pytest.mark.parametrize(
    ("flag", "spec", "words"),
    [
        ("--in", "udp:5000", "is not HOST:PORT"),
        ("--in", "udp://127.0.0.1:5000", "is not HOST:PORT"),
        ("--in", "udp:::1:5000", "[::1]:5000"),
        ("--in", "udp:127.0.0.1:70000", "outside 0 to 65535"),
        ("--in", "udp:127.0.0.1:0,threads=0", "outside 1 to 32"),
        ("--in", "udp:127.0.0.1:0,rcvbuf=4GiB", "rcvbuf"),
        ("--in", "udp:127.0.0.1:0,interface=lo", "is not a group"),
        ("--in", "udp:239.1.2.3:0,interface=absent0", "none is named 'absent0'"),
        ("--in", "udp:239.1.2.3:0,threads=2", "its own copy"),
        ("--out", "udp:127.0.0.1:0", "outside 1 to 65535"),
        ("--out", "udp:*:5000", "is for listening"),
        ("--out", "udp:239.1.2.3:5000,ttl=256", "outside 0 to 255"),
    ],
)
def test_a_wrong_spec_is_named_before_any_output_is_touched(flag, spec, words):
    done = run("run", "--backend", "cpu", "--out", "lines:out", flag, spec)
    assert done.returncode == 2 and words in done.stderr.decode()
    assert not Path("out").exists()


# ---- In a network namespace, with a veth pair from `near` to `far` ----

NEAR, FAR = 11, 12
HOST = f"""
import socket, subprocess, sys
subprocess.run(["ip", "-batch", "-"], check=True, input=b'''
    link set lo up
    link add near index {NEAR} type veth peer name far index {FAR}
    address add 10.9.0.1/24 dev near
    address add fd09::1/64 dev near nodad
    link set near up
    link set far up
''')
for name in ("all", "far"):
    for setting, value in (("accept_local", "1"), ("rp_filter", "0")):
        with open(f"/proc/sys/net/ipv4/conf/{{name}}/{{setting}}", "w") as file:
            file.write(value)
line = socket.socket(fileno=0)
line.send(b".")
while family := line.recv(1):
    with socket.socket(family[0], socket.SOCK_DGRAM) as made:
        socket.send_fds(line, [b"."], [made.fileno()])
"""


class Namespace:
    """A process holds it, and hands out sockets that live in it."""

    def __init__(self, own, line, pid):
        self._own, self._line, self._pid = own, line, pid

    def socket(self, family=socket.AF_INET):
        self._line.send(bytes([family]))
        return self._own(socket.socket(fileno=socket.recv_fds(self._line, 1, 1)[1][0]))

    def entry(self, guard=None):
        """A preexec_fn."""

        def enter():
            for kind in ("user", "net"):
                assert libc.setns(os.open(f"/proc/{self._pid}/ns/{kind}", os.O_RDONLY), 0) == 0
            if guard:
                guard()

        return enter

    def ask(self, *command):
        return subprocess.check_output(command, preexec_fn=self.entry(), text=True)


@pytest.fixture
def namespace(own):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip")
    line, theirs = map(own, socket.socketpair())
    theirs.setblocking(True)
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-S", "-c", HOST]
    with subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE, text=True) as host, line:
        theirs.close()
        if not line.recv(1):
            pytest.skip(f"no network namespace: {host.stderr.read().strip()}")
        namespace = Namespace(own, line, host.pid)
        routes = ["ip", "-6", "route", "show", "table", "local", "type", "multicast"]
        wait_until(lambda: all(name in namespace.ask(*routes) for name in ("near", "far")))
        yield namespace


groups = pytest.mark.parametrize("group", ["239.9.9.9", "ff05::99", "ff02::99"])


def multicaster(namespace, group):
    """Its datagrams leave by `near`, and so arrive at `far` alone."""
    sender = namespace.socket(family_of(group))
    if ":" in group:
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, NEAR)
        sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
    else:
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, struct.pack("8xi", NEAR))
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, 0)
    return sender


@groups
def test_every_source_in_a_group_hears_it_on_its_own_interface(start, namespace, group):
    source = f"--in udp:{spell((group, 5000))},interface="
    millrace = start(f"{source}far {source}near {source}far", preexec_fn=namespace.entry())
    multicaster(namespace, group).sendto(b"to all", (group, 5000))
    wait_until(lambda: len(split(millrace.output)) >= 2)
    summary = millrace.finish(signal=SIGTERM)
    assert [source["accepted"] for source in summary["sources"]] == [1, 0, 1]
    assert millrace.output == b"to all\n" * 2


@groups
def test_the_sink_sends_to_a_group_with_its_ttl(start, namespace, group):
    family = family_of(group)
    receiver, packed = namespace.socket(family), socket.inet_pton(family, group)
    receiver.bind(("", 5000))
    if ":" in group:
        request = packed + struct.pack("i", FAR)
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVHOPLIMIT, 1)
    else:
        request = packed + struct.pack("4xi", FAR)
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
        receiver.setsockopt(socket.IPPROTO_IP, IP_RECVTTL, 1)
    sink = f"--out udp:{spell((group, 5000))},interface=near,ttl=7"
    lines = numbered(5, 8240) + numbered(20, 1000)  # over the MTU, which GSO refuses, and under it
    start(sink, preexec_fn=namespace.entry()).finish(join(lines))
    for line in lines:
        data, [(_, _, ttl)], _, _ = receiver.recvmsg(9000, 64)
        assert (data, ttl) == (line, struct.pack("i", 7))


def test_a_star_is_every_address_of_both_families(start, namespace):
    millrace = start("--in udp:*:5000", preexec_fn=namespace.entry())
    hosts = [LOOPBACK, "10.9.0.1", "::1", "fd09::1"]
    for host in hosts:
        namespace.socket(family_of(host)).sendto(host.encode(), (host, 5000))
    millrace.finish(signal=SIGTERM)
    assert sorted(millrace.output.decode().split()) == sorted(hosts)


@either_way
def test_datagrams_with_no_route_are_counted_and_the_stream_goes_on(start, namespace, guard):
    millrace = start("--out udp:10.8.0.1:5000", preexec_fn=namespace.entry(guard))
    millrace.feed(join(numbered(4)))
    millrace.expect("Network is unreachable (4 times so far)")
    namespace.ask("ip", "address", "add", "10.8.0.1/32", "dev", "lo")
    receiver = namespace.socket()
    receiver.bind(("10.8.0.1", 5000))
    sink = millrace.finish(b"through\n", status=1)["sinks"][0]
    assert (sink["sent"], sink["lost"], receiver.recv(99)) == (1, 4, b"through")


@either_way
def test_a_slow_link_holds_the_sink_back_and_loses_nothing(start, namespace, guard):
    shaper = ["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "20mbit", "burst", "16k"]
    try:
        namespace.ask(*shaper, "limit", "10m")
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip("needs tc and its tbf")
    receiver = namespace.socket()
    receiver.bind((LOOPBACK, 5000))
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 << 20)
    if receiver.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) < 2 << 20:
        pytest.skip("net.core.rmem_max is too low")
    lines = [line + b"." * (i // 4 % 3) for i, line in enumerate(numbered(600, 1000))]
    start(f"--out udp:{LOOPBACK}:5000", preexec_fn=namespace.entry(guard)).finish(join(lines))
    assert [receiver.recv(2000) for _ in lines] == lines
