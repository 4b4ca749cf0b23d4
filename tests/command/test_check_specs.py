"""`millrace check` with specs that it has to understand as the library does."""

import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

from harness import MILLRACE, PATIENCE_S, feed_slowly, run
from packet_kit import UDP, frame, ip, pcap, stamp, udp


def test_a_source_after_one_with_several_threads_is_checked_too():
    sources = "--in", "udp:127.0.0.1:0,threads=2", "--in", "lines:-"
    command = [MILLRACE, "check", *sources, "--stage", "pass"]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as check:
        try:
            feed_slowly(SimpleNamespace(process=check, feed=check.stdin.write), b"a\n")
            check.send_signal(signal.SIGINT)
            notes = check.communicate(timeout=PATIENCE_S)[1].decode()
        finally:
            check.kill()
    assert check.returncode == 0 and "1 messages: passed 1," in notes, notes


def test_flows_makes_no_periodic_reports_however_its_interval_is_written():
    packet = frame(ip("192.0.2.1", "192.0.2.2", UDP, udp(1, 2)))
    Path("in").write_bytes(pcap(stamp([packet] * 3000)))
    narrow = "--cpu-width", "1", "--blocks", "1"
    done = run("check", "--in", "pcap:in", "--stage", "flows:max=8,interval=1ms", *narrow)
    assert done.returncode == 0, done.stderr.decode()
