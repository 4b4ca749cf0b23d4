"""The installed unit, as systemd itself reads it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from tools import PATIENCE_S


def test_systemd_finds_no_fault_with_the_unit(prefix):
    if not shutil.which("systemd-analyze"):
        pytest.skip("there is no systemd-analyze")
    unit = (prefix / "lib/systemd/system/millrace@.service").read_text()
    assert "\nType=notify\n" in unit and "\nWatchdogSec=" in unit
    # systemd looks for the command only under /usr and /usr/local.
    here = unit.replace("ExecStart=millrace ", f'ExecStart="{prefix}/bin/millrace" ')
    Path("millrace@feed.service").write_text(here)
    command = ["systemd-analyze", "verify", "--man=no", "./millrace@feed.service"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0 and "millrace@" not in done.stderr, done.stderr


def test_the_unit_takes_the_cpu_only_when_it_is_told_to(prefix):
    unit = (prefix / "lib/systemd/system/millrace@.service").read_text()
    line = re.search(r"^ExecStart=millrace (.*)", unit, re.M)[1]

    def start(arguments):
        command = [prefix / "bin/millrace", *line.replace("$ARGUMENTS", arguments).split()]
        no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(
            command, input=b"a\n", capture_output=True, timeout=PATIENCE_S, env=no_gpu
        )

    refused = start("")
    assert refused.returncode != 0 and b"the cuda back end cannot start" in refused.stderr
    assert start("--backend cpu").stdout == b"a\n"
