"""docs/guides/logs.md: its commands run as they are printed."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from signal import SIGHUP, SIGTERM

import pytest

from harness import MILLRACE, PATIENCE_S, PORTS
from network import wait_until

PAGE = Path(__file__).resolve().parents[2] / "docs/guides/logs.md"

pytestmark = pytest.mark.skipif(
    not (PAGE.exists() and shutil.which("jq") and shutil.which("logger")),
    reason="it needs the checkout, jq and logger",
)


def play(session):
    env = os.environ | {"PATH": f"{Path(MILLRACE).parent}:{os.environ['PATH']}"}
    for command, output in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session):
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(shell, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
        assert (done.returncode, done.stdout) == (0, output), (command, done.stderr)


def alerts(count):
    wait_until(lambda: Path("alerts.jsonl").read_text().count("\n") == count)
    return Path("alerts.jsonl").read_text().splitlines()


def test_syslog_goes_through_the_rules_to_json(start):
    page = PAGE.read_text().replace("5514", str(next(PORTS)))
    trial, service, sending, sample, reading, editing = re.findall(r"(?ms)^```\w+\n(.*?)^```", page)
    play(trial)
    millrace = start(service.replace("\\\n", "").removeprefix("millrace run"))
    play(sending)

    def steady(line):
        return re.sub(r":\d+\"|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z", "", line.strip())

    assert steady(sample) in map(steady, alerts(2))
    play(reading)
    play(editing)
    millrace.process.send_signal(SIGHUP)
    millrace.expect("updated")
    play(sending.splitlines(keepends=True)[0])
    assert json.loads(alerts(3)[2])["parts"][0] == "5"
    assert millrace.finish(signal=SIGTERM)["filtered"] == 1
