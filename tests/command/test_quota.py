"""The threads that read a file in a container, whose CPU quota a mount namespace stands in for."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import MILLRACE, PATIENCE_S, join, numbered

IN_CONTAINER = 'mount -t tmpfs none /sys/fs/cgroup && cp cpu.max /sys/fs/cgroup && exec "$@"'


def test_a_quota_of_two_cores_leaves_one_thread(backend):
    if len(os.sched_getaffinity(0)) < 4:
        pytest.skip("with under 4 cores, a file has one thread anyway")
    Path("cpu.max").write_text("200000 100000\n")
    contained = ["unshare", "--map-root-user", "--mount", "sh", "-c", IN_CONTAINER, "sh"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    content = join(numbered(40_000, 99))
    Path("in").write_bytes(content)
    command = [MILLRACE, "run", "--backend", backend, "--in", "lines:in", "--ring", "64KiB"]
    with subprocess.Popen([*contained, *command], stdout=subprocess.PIPE) as millrace:
        first = millrace.stdout.read(8192)  # so it has begun on its chunks, and cannot finish them
        threads = [each.read_text() for each in Path(f"/proc/{millrace.pid}/task").glob("*/comm")]
        assert first + millrace.stdout.read() == content
        assert millrace.wait(PATIENCE_S) == 0
    assert "mr-read\n" not in threads
