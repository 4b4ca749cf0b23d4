"""Looks at a run from outside, as Prometheus and systemd do."""

import http.client
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from harness import PATIENCE_S, join, shared_stage
from network import wait_until

METRICS = "--metrics 127.0.0.1:0"

# What a stage does with a message is set by its first byte.
MOODY = """\
#define MR_STAGE_REASONS "it starts with f"
#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    uint8_t mood = in.size ? in.data[0] : 0;
    uint64_t until_ns = mr_clock_ns() + (mood == 's' ? 5000000 : 0);
    until_ns = mood == 'h' || mood == 'y' ? UINT64_MAX : until_ns;
    for (uint32_t spins = 0; mr_clock_ns() < until_ns; spins++) {
        if (mood == 'y' && mr_should_yield(call))
            return mr_yield(call, 0);
        mr_pause(spins);
    }
#ifdef __CUDACC__
    if (mood == 't')
        asm volatile("trap;");
#endif
    return mood == 'f' ? mr_fail_for(call, 0) : MR_PASS;
}
"""

# The command has to exit without joining its threads, if a stage hangs.
MAY_HANG = {"TSAN_OPTIONS": os.environ.get("TSAN_OPTIONS", "") + " report_thread_leaks=0"}


def moody():
    """Fails on f, is slow on s, hangs on h, yields for ever on y, and traps on t."""
    return shared_stage("moody.c", MOODY)


def address(millrace):
    return "127.0.0.1:" + re.search(r"metrics are on port (\d+)", millrace.notes)[1]


def get(millrace, path, method="GET"):
    connection = http.client.HTTPConnection(address(millrace), timeout=PATIENCE_S)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def await_status(millrace, is_as_wanted):
    deadline = time.monotonic() + PATIENCE_S
    while not is_as_wanted(status := json.loads(get(millrace, "/status")[1])):
        assert time.monotonic() < deadline, status
        time.sleep(0.02)
    return status


def await_peers(millrace, side, count):
    """Returns the counts of the first of the `side`, which is "sources" or "sinks"."""
    return await_status(millrace, lambda now: now[side][0]["peers"] == count)[side][0]


def feed_through(millrace, lines):
    """Returns once the kernels have finished them and left, so a short time-out races neither.

    "passed" cannot tell, since it counts only as far as a sink has read.
    """
    millrace.feed(join(lines))
    await_status(millrace, lambda now: now["accepted"] == len(lines))
    await_status(millrace, lambda now: not now["sources"][0]["in_stages"] and not now["resident"])


def await_rest(pid, *names):
    """Waits for a moment at which all the threads whose names begin so are asleep."""

    def look():
        threads = []
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # the cpu back end's come and go
                status = (task / "status").read_text()
                if status.split()[1].startswith(names):
                    threads.append(re.findall(r"(?:State|ctxt_switches):\s+(\w+)", status))
        return threads

    def is_at_rest():
        threads = look()
        return all(state == "S" for state, *_ in threads) and look() == threads

    wait_until(is_at_rest)
