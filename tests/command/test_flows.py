"""The flows stage, against tshark and against the flows that its packets were made from."""

import json
import random
import shlex
import struct
from collections import Counter
from ipaddress import ip_address
from pathlib import Path
from signal import SIGINT

import pytest
import zmq

import packet_kit as kit
from harness import run
from packet_kit import CROWDED, ETHERNET, ICMP, TCP, UDP, WIDE, frame, ip, stamp, udp

TUPLE = ("src", "dst", "protocol", "src_port", "dst_port")
TOTALS = ("listed", "overflow", "not_ip", "unparsed")
NOTHING = {"packets": 0, "bytes": 0}
EXTENSIONS = (kit.HOP_BY_HOP, kit.DESTINATION_OPTIONS, kit.ROUTING, kit.AUTHENTICATION)


def report_of(start, arguments):
    """The flows in order, and the totals, of a run that makes one report."""
    millrace = start(arguments)
    millrace.process.wait(kit.PATIENCE_S)
    *flows, totals = map(json.loads, millrace.output.splitlines())
    summary = millrace.wait(outputs=len(flows) + 1)
    assert sum(totals[name]["packets"] for name in TOTALS) == summary["passed"]
    assert (totals["flows"], totals["listed"]) == (len(flows), total_of(flows))
    return flows, totals


def total_of(flows):
    return {name: sum(flow[name] for flow in flows) for name in NOTHING}


def flows_of(packets):
    """From (5-tuple, time, length) for each packet, in the order of first appearance."""
    flows = {}
    for key, time_ns, length in packets:
        fresh = {**dict(zip(TUPLE, key, strict=True)), **NOTHING, "first_ns": time_ns, "last_ns": 0}
        flow = flows.setdefault(key, fresh)
        flow["packets"] += 1
        flow["bytes"] += length
        flow["first_ns"] = min(flow["first_ns"], time_ns)
        flow["last_ns"] = max(flow["last_ns"], time_ns)
    return list(flows.values())


def tshark_packets(capture):
    """Without reassembly, tshark shows the ports of first fragments and the numbers of the rest."""
    fields = "frame.protocols frame.time_epoch frame.len ip.src ip.dst ip.proto ip.id"
    fields += " ip.frag_offset ipv6.src ipv6.dst ipv6.nxt ipv6.fraghdr.ident ipv6.fraghdr.offset"
    fields += "".join(f" {name}.{end}port" for name in ("tcp", "udp") for end in ("src", "dst"))
    options = ["-oip.defragment:FALSE", "-oipv6.defragment:FALSE"]
    numbers, firsts = {"tcp": TCP, "udp": UDP, "icmpv6": kit.ICMPV6}, {}
    for row in kit.tshark(capture, fields.split(), *options):
        layers = row["frame.protocols"].split(":")
        for name in "ip", "ipv6":  # tshark 4.4 does not list these behind MPLS
            if "mpls" in layers and row[f"{name}.src"] and name not in layers:
                layers.insert(layers.index("mpls") + 1, name)
        network = next((name for name in layers if name in ("ip", "ipv6")), None)
        if not network:
            continue
        inner = layers[layers.index(network) + 1 :]
        transport = next((name for name in inner if name != "ah" and "ipv6." not in name), None)
        ends = row[f"{network}.src"], row[f"{network}.dst"]
        protocol = int(numbers.get(transport) or row["ip.proto" if network == "ip" else "ipv6.nxt"])
        ports = [row.get(f"{transport}.{end}port") for end in ("src", "dst")]
        key = (*ends, protocol, *(int(port) if port else None for port in ports))
        datagram = (*ends, row["ip.id"], row["ipv6.fraghdr.ident"])
        if int(row["ip.frag_offset"] or row["ipv6.fraghdr.offset"] or 0):
            key = firsts.get(datagram, key)
        else:
            firsts[datagram] = key
        yield key, int(row["frame.time_epoch"].replace(".", "")), int(row["frame.len"])


def invent_address(rng, version):
    if version == 4:
        return str(ip_address(rng.getrandbits(32)))
    groups = [rng.choice([0, 0, 1, 0xAB, 0xF00, 0xFFFF]) for _ in range(7)]
    return str(ip_address(":".join(f"{group:x}" for group in [0x2001, *groups])))


def invent_flow(rng):
    version, protocol = rng.choice([4, 6]), rng.choice([TCP, UDP])
    ends = invent_address(rng, version), invent_address(rng, version)
    return (*ends, protocol, rng.randrange(20000, 20100), rng.choice([0, 7, 65535]))


def invent_datagram(rng, key, number):
    """Its fragments, or itself."""
    source, destination, protocol, *ports = key
    payload = (kit.tcp if protocol == TCP else udp)(*ports, bytes(rng.randrange(200)))
    is_ipv6, is_fragmented = ":" in source, rng.random() < 0.2
    if is_ipv6:
        kinds = [kit.DESTINATION_OPTIONS] if is_fragmented else EXTENSIONS
        protocol, payload = kit.extend([k for k in kinds if rng.random() < 0.3], protocol, payload)
    if is_fragmented:
        return list(kit.fragments(source, destination, protocol, payload, number))
    options = {} if is_ipv6 else {"options": b"\1" * rng.choice([0, 0, 8]), "number": number}
    return [ip(source, destination, protocol, payload, **options)]


def invent_traffic(rng, flow_count, datagram_count, link=ETHERNET, order="<"):
    """The packets, and their flows. Datagrams interleave, times go back, and one flow is hot."""
    keys, placed = [invent_flow(rng) for _ in range(flow_count)], []
    for number in range(datagram_count):
        key = keys[0] if rng.random() < 0.3 else rng.choice(keys)
        tags = rng.choice([(), (0x8100,), (0x88A8, 0x8100)])
        for i, piece in enumerate(invent_datagram(rng, key, number)):
            placed.append((number + 2.5 * i, key, frame(piece, link, tags=tags, order=order)))
    placed.sort()
    packets = [
        kit.Packet(kit.EPOCH_NS + 1000 * i + rng.randrange(10**6), data[:160], len(data))
        for i, (_, _, data) in enumerate(placed)
    ]
    pairs = zip(placed, packets, strict=True)
    return packets, [(key, packet.time_ns, packet.length) for (_, key, _), packet in pairs]


@pytest.fixture(scope="module")
def traffic():
    packets, truth = invent_traffic(random.Random(1), 3000, 8000)
    return kit.pcap(packets), flows_of(truth)


def test_real_captures_agree_with_tshark(start):
    groups = {}
    for path in kit.real_captures():
        for link, order, packet in kit.read_capture(path.read_bytes()):
            group = groups.setdefault((link, order), [])
            group.append(packet._replace(time_ns=kit.EPOCH_NS + len(group)))
    capture = kit.pcapng(groups)
    Path("in").write_bytes(capture)
    flows, totals = report_of(start, f"--in pcap:in --stage flows {CROWDED}")
    assert flows == flows_of(tshark_packets(capture))
    assert totals["unparsed"] == NOTHING


def test_real_times_agree_with_tshark(start):
    """This capture's times go back and forth, and some are the epoch itself."""
    (path,) = (path for path in kit.real_captures() if path.name == "gtp.pcap")
    flows, _ = report_of(start, f"--in pcap:{shlex.quote(str(path))} --stage flows")
    assert flows == flows_of(tshark_packets(path.read_bytes()))


def test_every_link_type_agrees_with_tshark(start):
    rng, groups, truth = random.Random(2), {}, []
    for link in ETHERNET, kit.RAW, kit.SLL, kit.SLL2, kit.NULL, kit.LOOP:
        for order in "<>":
            groups[link, order], more = invent_traffic(rng, 10, 40, link, order)
            truth += more
    capture = kit.pcapng(groups)
    Path("in").write_bytes(capture)
    flows, _ = report_of(start, "--in pcap:in --stage flows")
    assert flows == flows_of(truth)
    assert flows == flows_of(tshark_packets(capture))


def wrappings(datagram):
    """The link type and the packet, for each way to carry a datagram in PPP, PPPoE and MPLS."""

    def pppoe(body):
        return struct.pack(">2B2H", 0x11, 0, 7, len(body)) + body

    is_ipv4 = datagram[0] >> 4 == 4
    ppp = (b"\0\x21" if is_ipv4 else b"\0\x57") + datagram
    mpls = struct.pack(">2I", 100 << 12 | 64, 200 << 12 | 0x100 | 64) + datagram
    return [
        (ETHERNET, frame(pppoe(ppp), ethertype=0x8864, tags=[0x8100])),
        (ETHERNET, frame(pppoe(ppp[1:]), ethertype=0x8864)),
        (ETHERNET, frame(pppoe(b"\2\x81" + mpls), ethertype=0x8864)),
        (ETHERNET, frame(mpls, ethertype=0x8847)),
        (kit.SLL, frame(mpls[4:], kit.SLL, ethertype=0x8848)),
        (kit.PPP, ppp),
        (kit.PPP, b"\xff\3" + ppp),
        (kit.PPP_SERIAL, b"\xff\3" + ppp),
        (kit.CISCO_HDLC, b"\x0f\0" + frame(datagram)[12:]),
        (kit.PPPOE, pppoe(ppp)),
    ]


def test_ip_inside_ppp_pppoe_and_mpls_agrees_with_tshark(start):
    groups = {}
    for ends in ("10.0.0.1", "10.0.0.2"), ("2001::1", "2001::2"):
        for link, data in wrappings(ip(*ends, UDP, udp(20000, 7, b"x"))):
            groups.setdefault((link, "<"), []).extend(stamp([data]))
    groups[kit.PPP, "<"] += stamp([b"\xff\3\xc0\x21\x09\1\0\4"])  # an echo request of LCP
    capture = kit.pcapng(groups)
    Path("in").write_bytes(capture)
    flows, totals = report_of(start, "--in pcap:in --stage flows")
    assert [flow["packets"] for flow in flows] == [10, 10] and totals["not_ip"]["packets"] == 1
    assert flows == flows_of(tshark_packets(capture))


def test_wrappings_that_are_cut_short_are_unparsed(start):
    datagram, groups = ip("10.0.0.1", "10.0.0.2", UDP, udp(1, 2)), {}
    for link, data in wrappings(datagram):
        groups.setdefault((link, "<"), []).extend(stamp(data[:n] for n in range(len(data) - 8)))
    Path("in").write_bytes(kit.pcapng(groups))
    _, totals = report_of(start, "--in pcap:in --stage flows")
    assert totals["unparsed"]["packets"] == sum(map(len, groups.values()))


@pytest.mark.parametrize(
    ("limit", "options"), [(1, CROWDED), (1000, ""), (1000, CROWDED), (3000, "--blocks all")]
)
def test_first_flows_are_listed_and_the_rest_overflow(start, traffic, limit, options):
    capture, expected = traffic
    Path("in").write_bytes(capture)
    flows, totals = report_of(start, f"--in pcap:in --stage flows,max={limit} {options}")
    assert flows == expected[:limit]
    assert totals["overflow"] == total_of(expected[limit:])


def test_threads_of_a_warp_share_a_report(start):
    packets, truth = invent_traffic(random.Random(5), 60, 100)
    Path("in").write_bytes(kit.pcap(packets))
    flows, _ = report_of(start, f"--in pcap:in --stage flows,max=37 {WIDE}")
    assert flows == flows_of(truth)[:37]


def test_flood_of_flows_leaves_the_first_exact(start):
    """More flows than even the spare places hold."""
    head = ip("10.0.0.1", "10.0.0.2", UDP, udp(0, 0))[:20]
    ports = [*range(140_000), *range(50)]
    Path("in").write_bytes(kit.pcap(stamp(head + udp(*divmod(n, 65536)) for n in ports), kit.RAW))
    flows, totals = report_of(start, "--in pcap:in --stage flows,max=50 --blocks 3 --cpu-width 1")
    assert [(flow["dst_port"], flow["packets"]) for flow in flows] == [(n, 2) for n in range(50)]
    assert totals["overflow"]["packets"] == 140_000 - 50


def test_sources_share_one_report(start, traffic):
    capture, expected = traffic
    Path("in").write_bytes(capture)
    flows, _ = report_of(start, f"--in pcap:in --in pcap:in --stage flows {CROWDED}")
    assert flows == [{**f, "packets": 2 * f["packets"], "bytes": 2 * f["bytes"]} for f in expected]


def test_longest_lines_fit(start):
    widest = ":".join(["ffff"] * 8)
    datagrams = [ip(widest, widest, kit.SCTP, udp(65535, 65535 - i)) for i in range(64)]
    packets = [kit.Packet(4 * 10**18, data, 2**32 - 1) for data in datagrams * 3]
    Path("in").write_bytes(kit.pcap(packets, kit.IPV6))
    flows, _ = report_of(start, "--in pcap:in --stage flows,max=64")
    assert [(flow["src"], flow["bytes"]) for flow in flows] == [(widest, 3 * (2**32 - 1))] * 64


@pytest.mark.parametrize("ends", [("10.0.0.1", "10.0.0.2"), ("::", "1::")])
def test_later_fragment_follows_the_latest_first_one(start, ends):
    first, later = kit.fragments(*ends, UDP, udp(1, 2, bytes(99)), number=5)
    reused, _ = kit.fragments(*ends, UDP, udp(3, 4, bytes(99)), number=5)
    packets = stamp([later, first, later, later, reused, later])
    packets.append(packets[-1]._replace(time_ns=kit.EPOCH_NS + 61 * 10**9))
    Path("in").write_bytes(kit.pcap(packets, kit.RAW))
    flows, _ = report_of(start, f"--in pcap:in --stage flows {WIDE}")
    counts = [(*(flow[name] for name in TUPLE), flow["packets"]) for flow in flows]
    assert counts == [(*ends, UDP, None, None, 2), (*ends, UDP, 1, 2, 3), (*ends, UDP, 3, 4, 2)]


def test_what_has_no_flow_is_counted(start):
    whole = frame(ip("10.0.0.1", "10.0.0.2", TCP, kit.tcp(1, 2)))
    frames = [whole[:size] for size in range(len(whole))]
    frames += [frame(bytes(28), ethertype=0x0806), frame(ip("::1", "::2", ICMP, b""), tags=[0x800])]
    groups = {(ETHERNET, "<"): stamp(frames), (147, "<"): stamp([whole])}
    Path("in").write_bytes(kit.pcapng(groups))
    flows, totals = report_of(start, "--in pcap:in --stage flows")
    assert [(flow["src_port"], flow["packets"]) for flow in flows] == [(None, 4), (1, 16)]
    assert totals["not_ip"] == {"packets": 1, "bytes": 42}
    assert totals["unparsed"]["packets"] == 34 + 2


def test_damaged_packets_give_the_same_report_however_they_are_run(start):
    rng, damaged = random.Random(3), []
    for packet in invent_traffic(rng, 20, 3000)[0]:
        data = bytearray(packet.data[: rng.randrange(1, 200)])
        for _ in range(3):
            data[rng.randrange(min(len(data), 70))] = rng.choice([0, 6, 44, 60, 0x4F, 0x81, 255])
        damaged.append(packet._replace(data=bytes(data)))
    Path("in").write_bytes(kit.pcap(damaged))
    arguments = "--in pcap:in --stage flows,max=500 "
    assert report_of(start, arguments + CROWDED) == report_of(start, arguments + "--blocks 1")


def test_empty_stream_gives_empty_totals(start):
    Path("in").write_bytes(kit.pcap([]))
    totals = {"report": 0, "flows": 0, **dict.fromkeys(TOTALS, NOTHING)}
    assert report_of(start, "--in pcap:in --stage flows") == ([], totals)


class Service:
    """flows between two sockets, with a report every millisecond."""

    def __init__(self, start, peer, options):
        self.receiver = peer(zmq.PULL, bind="ipc://out", rcvhwm=0)
        ports = "--in pull:ipc://in,bind --out push:ipc://out"
        self.millrace = start(f"{ports} {CROWDED} --stage flows,link=raw,interval=1ms,{options}")
        self.sender = peer(zmq.PUSH, connect="ipc://in", sndhwm=0)
        self.lines = []

    def count(self, ports):
        """Sends a packet to each port, and returns what the reports that cover them list."""
        head = ip("10.0.0.1", "10.0.0.2", UDP, udp(0, 0))[:20]
        for port in ports:
            self.sender.send(head + udp(1, port))
        listed, covered = Counter(), 0
        while covered < len(ports):
            self.lines.append(line := self.receiver.recv_json())
            if "report" in line:
                covered += sum(line[name]["packets"] for name in TOTALS)
            else:
                listed[line["dst_port"]] += line["packets"]
        return listed

    def finish(self):
        self.millrace.process.send_signal(SIGINT)
        self.lines.append(last := self.receiver.recv_json())
        assert last["flows"] == 0
        numbers = [line["report"] for line in self.lines if "report" in line]
        assert numbers == list(range(len(numbers)))
        self.millrace.wait(outputs=len(self.lines))


def test_periodic_reports_count_each_packet_once(start, peer):
    service, rng = Service(start, peer, "max=100"), random.Random(4)
    for _ in range(4):
        ports = rng.choices(range(100), k=4000)
        assert service.count(ports) == Counter(ports)
    service.finish()


def test_reports_that_outlast_the_interval_leave_nothing_behind(start, peer):
    service = Service(start, peer, "max=20000")
    assert service.count(range(20000)) == Counter(range(20000))
    service.finish()


def test_each_report_gives_the_table_back(start, peer):
    service = Service(start, peer, "max=2")
    for port in range(0, 12, 2):
        assert service.count([port, port + 1, port]) == {port: 2, port + 1: 1}
    service.finish()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("max=0", "max must be from 1"),
        ("interval=10", "a time with a unit"),
        ("interval=5us", "at least 1ms"),
        ("link=", "is not a link type"),
        ("max=4000000 --memory 64MiB", "raise the memory option"),
    ],
)
def test_wrong_options_are_refused(options, words):
    done = run("run", "--backend", "cpu", *shlex.split(f"--stage flows,{options}"))
    assert done.returncode == 2
    assert words in done.stderr.decode()
