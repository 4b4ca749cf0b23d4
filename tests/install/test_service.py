"""The installed unit, as systemd itself reads it."""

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
