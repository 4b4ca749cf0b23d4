"""Where messages begin and end in a TCP stream."""

import array
import shutil
import socket
import subprocess
from pathlib import Path
from signal import SIGTERM

import pytest
import zmq

import network
import tcp_kit
from harness import join, run, split
from network import ports, wait_until
from tcp_kit import BOUND, LOOPBACK, octet_counted, receive, receive_all, u32be

own, client = network.own, tcp_kit.client
RECORDS = [b"<13>1 - - app - - - fine", b"<11>1 - - app - - - two\nlines", b"<13>last"]


@pytest.mark.parametrize(
    ("option", "expected"),
    [("", b"a\\nforged\nends\n\n\\n\n"), (",verbatim", b"a\nforged\nends\n\n\n\n\n\n")],
)
def test_one_message_is_one_line(start, client, option, expected):
    millrace = start(f"--in {BOUND},frame=u32be --out {BOUND}{option}")
    receiver, sender = map(client, ports(millrace))
    sender.sendall(u32be([b"a\nforged", b"ends\n", b"", b"\n\n"]))
    millrace.finish(signal=SIGTERM)
    assert receive_all(receiver) == expected


def test_a_message_without_the_part_is_lost_and_nothing_is_sent_for_it(start, client, peer):
    millrace = start(f"--in pull:ipc://in,bind --out {BOUND},part=1")
    receiver, sender = client(*ports(millrace)), peer(zmq.PUSH, connect="ipc://in")
    sender.send(b"alone")
    sender.send_multipart([b"topic", b"body"])
    assert receive(receiver, 5) == b"body\n"
    sink = millrace.finish(signal=SIGTERM, status=1)["sinks"][0]
    assert (sink["sent"], sink["lost"]) == (1, 1)


def test_syslog_may_change_its_framing_from_one_record_to_the_next(start, client):
    millrace = start(f"--in {BOUND},frame=syslog --out {BOUND},frame=u32be")
    receiver, sender = map(client, ports(millrace))
    lines = [b"<14>a line", b"2031-01-01 digits are no count"]
    stream = octet_counted(RECORDS) + b"\n" + join(lines) + octet_counted(RECORDS) + b"<14>end"
    for byte in stream:
        sender.send(bytes([byte]))
    sender.close()
    millrace.finish(signal=SIGTERM)
    assert receive_all(receiver) == u32be([*RECORDS, *lines, *RECORDS, b"<14>end"])


@pytest.mark.parametrize("flags", [[], ["--octet-count"]], ids=["lines", "counted"])
def test_syslog_from_logger_gives_a_message_for_each_record(start, flags):
    if not shutil.which("logger"):
        pytest.skip("logger is not installed")
    millrace = start(f"--in {BOUND},frame=syslog")
    command = ["logger", "--tcp", "--server", LOOPBACK, "--port", str(*ports(millrace)), *flags]
    subprocess.run([*command, "--rfc5424=notime,nohost", "-t", "app"], input=b"a\nb\n", check=True)
    millrace.finish(signal=SIGTERM)
    assert split(millrace.output) == [b"<13>1 - - app - - - a", b"<13>1 - - app - - - b"]


def test_a_counted_record_that_is_cut_short_is_refused(start, client):
    millrace = start(f"--in {BOUND},frame=syslog")
    with client(*ports(millrace)) as sender:
        sender.sendall(octet_counted([b"<13>whole", b"<13>half"])[:-1])
    assert millrace.finish(signal=SIGTERM, status=1)["refused"] == 1
    assert millrace.output == b"<13>whole\n"


@pytest.mark.parametrize("option", ["", ",frame=lines"])
def test_counted_syslog_is_not_taken_for_lines(start, client, option):
    millrace = start(f"--in {BOUND}{option}")
    counted, plain = client(*ports(millrace)), client(*ports(millrace))
    stream = octet_counted(RECORDS)
    counted.sendall(stream[:4])
    plain.sendall(b"24 <hours> is no priority\n")
    wait_until(lambda: millrace.output)
    counted.sendall(stream[4:])
    assert millrace.finish(signal=SIGTERM, status=1)["refused"] == len(RECORDS)
    assert millrace.output == b"24 <hours> is no priority\n"
    assert "octet-counted syslog; add frame=syslog" in millrace.notes


def test_verbatim_takes_lines_that_look_like_counted_syslog(start, client):
    millrace = start(f"--in {BOUND},verbatim")
    client(*ports(millrace)).sendall(b"12 <13>numbered\n")
    millrace.finish(signal=SIGTERM)
    assert millrace.output == b"12 <13>numbered\n"


def test_raw_clients_take_turns(start, client):
    millrace = start(f"--in {BOUND},frame=raw --out {BOUND},frame=raw")
    out, port = ports(millrace)
    receiver, first, second, third = client(out), client(port), client(port), client(port)
    first.sendall(b"1\n")
    second.sendall(b"2\n2")
    third.sendall(b"3")
    assert receive(receiver, 2) == b"1\n"
    first.sendall(b"1")
    first.close()
    assert receive(receiver, 4) == b"12\n2"
    millrace.finish(signal=SIGTERM)
    assert receive_all(receiver) == b"3"


def test_samples_are_raw_both_ways_and_a_new_connection_starts_a_new_one(start, client):
    Path("taps").write_text("1\n")
    millrace = start(f"--in {BOUND} --stage fir:taps,format=f32 --out {BOUND}")
    out, port = ports(millrace)
    receiver, samples = client(out), array.array("f", b"\n\n\n?" * 300)
    for tail in (b"\n\n", b""):
        with client(port) as sender:
            stream = samples.tobytes() + tail
            for at in range(0, len(stream), 7):
                sender.sendall(stream[at : at + 7])
    millrace.process.send_signal(SIGTERM)
    got = array.array("f", receive_all(receiver))
    assert millrace.process.wait() == 1
    millrace.expect("it was cut off after 2 bytes")
    assert list(got) == pytest.approx(list(samples) * 2, rel=1e-5)


def test_a_backlog_of_samples_comes_whole_and_is_cut_between_them(start, client):
    """It is received straight into the ring."""
    Path("taps").write_text("1\n")
    millrace = start(f"--in {BOUND} --stage fir:taps,format=f32 --out raw:out --ring 256KiB")
    samples = list(range(1000)) * 500
    stream = array.array("f", samples).tobytes()
    with client(*ports(millrace)) as sender:
        sender.sendall(stream[:7])
        sender.sendall(stream[7:])
        sender.shutdown(socket.SHUT_WR)
        assert receive_all(sender) == b""
    millrace.finish(signal=SIGTERM)
    assert list(map(round, array.array("f", Path("out").read_bytes()))) == samples


def test_raw_bytes_are_refused_for_a_stage_that_skips_a_header_in_each_message():
    done = run("run", "--backend", "cpu", "--in", BOUND, "--stage", "spectrum:64,skip=48")
    assert done.returncode == 2 and b"frame=u32be, or remove skip=" in done.stderr
