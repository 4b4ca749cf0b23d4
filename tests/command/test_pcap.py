"""The source and the sink pcap:PATH, against tcpdump and tshark."""

import gzip
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from harness import DATA, PATIENCE_S, run
from network import either_way
from recordings import Message, decode, encode, packet_tag

NULL, ETHERNET, RAW = 0, 1, 101
MICRO, NANO, MODIFIED = 0xA1B2C3D4, 0xA1B23C4D, 0xA1B2CD34
SECOND = 10**9
FRAME = bytes(12) + b"\x88\xb5" + b"an experimental frame"
both_orders = pytest.mark.parametrize("order", "<>", ids=["little", "big"])


def pcap(packets, order="<", magic=NANO, link_type=ETHERNET):
    """A packet is its seconds, their fraction, its bytes and its length."""
    extra = bytes(8 if magic == MODIFIED else 0)
    return struct.pack(order + "IHHQII", magic, 2, 4, 0, 262_144, link_type) + b"".join(
        struct.pack(order + "4I", seconds, fraction, len(data), length) + extra + data
        for seconds, fraction, data, length in packets
    )


def padded(data):
    return data + bytes(-len(data) % 4)


def block(order, kind, layout, *fields, tail=b""):
    body = struct.pack(order + layout, *fields) + padded(tail)
    size = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", kind) + size + body + size


def section(order, version=1):
    return block(order, 0x0A0D0D0A, "IHHq", 0x1A2B3C4D, version, 0, -1)


def interface(order, link_type, snap=0, options=()):
    tail = b"".join(struct.pack(order + "HH", code, len(v)) + padded(v) for code, v in options)
    return block(order, 1, "HHI", link_type, 0, snap, tail=tail)


def packet(order, number, ticks, data=FRAME):
    return block(order, 6, "5I", number, *divmod(ticks, 2**32), len(data), 99, tail=data)


def ask(program, *arguments, text=b""):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    options = {"input": text, "capture_output": True, "check": True, "timeout": PATIENCE_S}
    return subprocess.run([program, *arguments], **options).stdout


def tcpdump(path):
    """It reads standard input, since it may give up the right to open the file."""
    return ask("tcpdump", "--nano", "-tt", "-enxx", "-r", "-", text=Path(path).read_bytes())


def tshark(path):
    """The time, link type, sizes and digest of each packet."""
    names = ["time_epoch", "encap_type", "len", "cap_len", "md5_hash"]
    fields = [f"-eframe.{name}" for name in names]
    table = ask("tshark", "-nr", path, "-oframe.generate_md5_hash:TRUE", "-Tfields", *fields)
    return [line.split("\t") for line in table.decode().splitlines()]


def read(start, capture, options="", status=0):
    """Returns the messages that a capture gives, and the notes."""
    Path("in").write_bytes(capture)
    millrace = start(f"--in pcap:in --out record:out {options}")
    millrace.wait(status)
    return decode(Path("out").read_bytes()), millrace.notes


def write(start, messages, sinks, status=0):
    Path("messages").write_bytes(encode(messages))
    millrace = start(f"--in record:messages {sinks}")
    return millrace.wait(status), millrace.notes


@pytest.fixture
def real_captures():
    captures = sorted(DATA.resolve().glob("*.pcap*"))
    if not captures:
        pytest.skip(f"no captures in {DATA}; set MILLRACE_TEST_DATA")
    return captures


def test_real_captures_come_out_as_tcpdump_reads_them(start, real_captures):
    compared = 0
    for capture in real_captures:
        content = capture.read_bytes()
        Path("plain").write_bytes(gzip.decompress(content) if capture.suffix == ".gz" else content)
        try:
            expected = tcpdump("plain")
        except subprocess.CalledProcessError:
            continue  # its interfaces differ, so it is left to tshark
        start(f"--in 'pcap:{capture}' --out pcap:out.pcap --out pcap:out.pcapng").wait()
        assert tcpdump("out.pcap") == tcpdump("out.pcapng") == expected, capture.name
        compared += 1
    assert compared


def test_real_captures_come_out_as_tshark_reads_them(start, real_captures):
    """They are joined, since tshark is slow to start."""
    ask("mergecap", "-a", "-w", "all", *real_captures)
    joined = b""
    for capture in real_captures:
        start(f"--in 'pcap:{capture}' --out pcap:out.pcapng").wait()
        joined += Path("out.pcapng").read_bytes()
    Path("joined").write_bytes(joined)
    assert tshark("joined") == tshark("all") != []


@both_orders
@pytest.mark.parametrize(("magic", "tick_ns"), [(MICRO, 1000), (NANO, 1), (MODIFIED, 1000)])
def test_pcap_keeps_times_lengths_and_the_link_type(start, order, magic, tick_ns):
    packets = [(0, 0, FRAME, 1500), (2**32 - 1, 999_999, b"", 0), (7, 1, bytes(200_000), 200_000)]
    Path("in").write_bytes(pcap(packets, order, magic, RAW))
    start("--in pcap:in --out record:messages --out pcap:out").wait()
    assert decode(Path("messages").read_bytes()) == [
        Message([data], seconds * SECOND + ticks * tick_ns, packet_tag(length, RAW, 0, order))
        for seconds, ticks, data, length in packets
    ]
    in_ns = [(seconds, ticks * tick_ns, *rest) for seconds, ticks, *rest in packets]
    assert Path("out").read_bytes() == pcap(in_ns, order, NANO, RAW)


def test_pcap_files_may_be_joined(start):
    one, other = pcap([(1, 2, b"a", 3)]), pcap([(4, 5, b"b", 6)], ">", MICRO, RAW)
    assert read(start, one + other)[0] == [
        Message([b"a"], SECOND + 2, packet_tag(3, ETHERNET)),
        Message([b"b"], 4 * SECOND + 5000, packet_tag(6, RAW, 0, ">")),
    ]


@both_orders
def test_pcapng_of_every_shape_is_read(start, order):
    other = "<" if order == ">" else ">"
    binary_clock = [(2, b"named"), (9, b"\x8a"), (14, struct.pack(order + "q", -100))]
    blocks = [
        section(order),
        interface(order, ETHERNET, snap=6),
        interface(order, RAW, options=binary_clock),
        block(order, 0x0BAD, "I", 32473, tail=b"a custom block"),
        packet(order, 1, 1000 * 1024 + 512),
        packet(order, 0, 2**40, b"micro"),
        block(order, 3, "I", 50, tail=b"simple"),
        block(order, 2, "HH4I", 1, 7, 0, 101 * 1024, 3, 4, tail=b"old"),
        section(other),
        interface(other, NULL, options=[(9, b"\x0c")]),
        packet(other, 0, 1_234_567_891_234),
    ]
    assert read(start, b"".join(blocks))[0] == [
        Message([FRAME], 900 * SECOND + SECOND // 2, packet_tag(99, RAW, 1, order)),
        Message([b"micro"], 2**40 * 1000, packet_tag(99, ETHERNET, 0, order)),
        Message([b"simple"], 0, packet_tag(50, ETHERNET, 0, order)),
        Message([b"old"], SECOND, packet_tag(4, RAW, 1, order)),
        Message([FRAME], 1_234_567_891, packet_tag(99, NULL, 2, other)),
    ]


def test_pcapng_output_takes_any_mix_of_interfaces_and_byte_orders(start):
    rng = random.Random(1)
    origins = [(NULL, 0, "<"), (NULL, 1, ">")] * 2 + [(ETHERNET, n, "<") for n in range(300)] * 2
    messages = [
        Message([rng.randbytes(rng.randrange(60))], rng.getrandbits(63), packet_tag(60, *origin))
        for origin in origins
    ]
    write(start, messages, "--out pcap:mixed,format=pcapng")
    again = read(start, Path("mixed").read_bytes())[0]
    assert [each[:2] for each in again] == [each[:2] for each in messages]
    assert [each.tag % 2**48 for each in again] == [each.tag % 2**48 for each in messages]
    assert [each.tag >> 62 for each in again[:4]] == [each.tag >> 62 for each in messages[:4]]
    times = [f"{each.time_ns // SECOND}.{each.time_ns % SECOND:09}" for each in messages]
    assert [row[0] for row in tshark("mixed")] == times


@either_way
@pytest.mark.parametrize("form", ["pcap", "pcapng"])
def test_a_lone_packet_crosses_pipes_at_once(start, guard, form):
    arguments = f"--in pcap:- --out pcap:-,format={form}"
    millrace = start(arguments, stdout=subprocess.PIPE, preexec_fn=guard)
    capture = pcap([(1, 2, FRAME, 99), (3, 4, FRAME, 99)])
    millrace.feed(capture[:-9])
    output = b""
    while FRAME not in output:
        more = millrace.process.stdout.read1()
        assert more
        output += more
    assert millrace.finish(capture[-9:])["passed"] == 2
    Path("in").write_bytes(capture)
    Path("out").write_bytes(output + millrace.process.stdout.read())
    assert tcpdump("out") == tcpdump("in")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (Message([b"b"], 1, packet_tag(1, RAW)), "RAW (101) follows NULL (0)"),
        (Message([b"b"], 1, packet_tag(1, NULL, 0, ">")), "one byte order"),
        (Message([b"b"], 2**32 * SECOND, packet_tag(1, NULL)), "past the year 2106"),
    ],
    ids=["link", "order", "time"],
)
def test_what_pcap_cannot_hold_is_an_error_that_names_pcapng(start, second, words):
    first = Message([b"a"], 5, packet_tag(1, NULL))
    summary, notes = write(start, [first, second], "--out pcap:out", status=1)
    assert words in notes and "use pcapng" in notes
    assert (summary["sinks"][0]["sent"], summary["sinks"][0]["lost"]) == (1, 1)
    assert Path("out").read_bytes() == pcap([(0, 5, b"a", 1)], link_type=NULL)


def test_an_output_with_no_packets_is_a_capture(start):
    write(start, [], "--out pcap:out.pcap,link=raw --out pcap:out.PCAPNG")
    assert Path("out.pcap").read_bytes() == pcap([], link_type=RAW)
    assert Path("out.PCAPNG").read_bytes().startswith(section("<"))
    assert tcpdump("out.pcap") == tcpdump("out.PCAPNG") == b""


@pytest.mark.parametrize("source", ["pcap:in", "pcap:-", "pcap:ng", "record:saved"])
def test_a_capture_that_a_filter_left_empty_keeps_its_link_type(start, source):
    Path("in").write_bytes(capture := pcap([(1, 2, FRAME, 99)], link_type=RAW))
    Path("ng").write_bytes(section("<") + interface("<", RAW))
    Path("saved").write_bytes(encode([Message([FRAME], 1, packet_tag(99, RAW))]))
    millrace = start(f"--in {source} --stage 'bpf:len = 1' --out pcap:out")
    millrace.finish(capture) if source == "pcap:-" else millrace.wait()
    assert Path("out").read_bytes() == pcap([], link_type=RAW)


def test_untagged_and_resized_messages_become_sound_packets(start):
    messages = [
        Message([b"topic", b"untagged"], 1, 12345),
        Message([b"grown"], 2, packet_tag(2, ETHERNET)),
        Message([b"shrunk"], 3, packet_tag(70, ETHERNET)),
        Message([bytes(300_000)], 4, 0),
    ]
    sinks = "--out pcap:out --out pcap:cut,snaplen=2,part=0"
    summary, notes = write(start, messages, sinks, status=1)
    whole = [(0, 1, b"untagged", 8), (0, 2, b"grown", 5), (0, 3, b"shrunk", 70)]
    assert Path("out").read_bytes() == pcap(whole)
    assert [sink["lost"] for sink in summary["sinks"]] == [1, 0]
    assert "pcap:out: a packet of 300000 bytes is over the file's snap length" in notes
    cut = read(start, Path("cut").read_bytes())[0]
    assert [each.parts for each in cut] == [[b"to"], [b"gr"], [b"sh"], [b"\0\0"]]


ONE_PCAP = pcap([(1, 2, FRAME, 99)])
ONE_PCAPNG = section("<") + interface("<", ETHERNET) + packet("<", 0, 1)


@pytest.mark.parametrize("kept", [1, 20])
@pytest.mark.parametrize(
    ("whole", "more"), [(ONE_PCAP, ONE_PCAP[24:]), (ONE_PCAPNG, packet("<", 0, 2))], ids=["", "ng"]
)
def test_a_capture_cut_short_yields_its_whole_packets(start, whole, more, kept):
    messages, notes = read(start, whole + more[:kept], status=1)
    assert [each.parts for each in messages] == [[FRAME]]
    assert f"cut short at offset {len(whole) + kept}" in notes
    assert f"whole packets end by offset {len(whole)}" in notes


DAMAGE = {
    "a packet claims 4000000 bytes": (ONE_PCAP, struct.pack("<4I", 1, 2, 4_000_000, 4_000_000)),
    "interface 1, which is not described": (ONE_PCAPNG, packet("<", 1, 2)),
    "two sizes differ": (ONE_PCAPNG, packet("<", 0, 2)[:-1] + b"?"),
    "more than its block holds": (ONE_PCAPNG, block("<", 6, "5I", 0, 0, 0, 5, 5, tail=b"four")),
    "claims 16 bytes": (ONE_PCAPNG, block("<", 6, "I", 0)),
    "too fine": (ONE_PCAPNG, interface("<", RAW, options=[(9, b"\x14")])),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named_with_its_offset(start, words):
    whole, damaged = DAMAGE[words]
    messages, notes = read(start, whole + damaged, status=1)
    assert len(messages) == 1
    assert f"damaged at offset {len(whole)}, after 1 packets" in notes and words in notes


def test_a_packet_over_the_limit_is_named_and_the_rest_go_on(start):
    capture = pcap([(1, 0, b"a", 1), (2, 0, bytes(2000), 2000), (3, 0, b"c", 1)])
    messages, notes = read(start, capture, "--max-message 1KiB", status=1)
    assert [each.parts for each in messages] == [[b"a"], [b"c"]]
    assert "packet 2: its 2000 bytes are over the limit" in notes


WRONG_CALLS = {
    "it looks like text": (b"a line of text, and no capture\n", ""),
    "which record: reads": (gzip.compress(encode([])), ""),
    "pipe it through xzcat": (b"\xfd7zXZ" + bytes(30), ""),
    "it is empty": (b"", ""),
    "too few for a capture": (ONE_PCAP[:9], ""),
    "pcapng of version 2": (section(">", version=2), ""),
    "'token' is no link type": (ONE_PCAP, ",link=token"),
    "not one of pcap|pcapng": (ONE_PCAP, ",format=erf"),
    "pipe pcap:- through xz": (ONE_PCAP, ".xz"),
}


@pytest.mark.parametrize("words", WRONG_CALLS)
def test_a_wrong_file_or_option_is_refused_before_the_output_is_touched(backend, words):
    content, ending = WRONG_CALLS[words]
    Path("in").write_bytes(content)
    done = run("run", "--backend", backend, "--in", "pcap:in", "--out", f"pcap:out{ending}")
    assert done.returncode == 2 and words in done.stderr.decode()
    assert not list(Path().glob("out*"))
