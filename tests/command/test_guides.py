"""The manual's console blocks run as they are printed, and print what it shows."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from signal import SIGTERM

import numpy as np
import pytest

import nats_kit
from harness import MILLRACE, PATIENCE_S, PORTS
from network import wait_until

has_nats, serve, server = nats_kit.has_nats, nats_kit.serve, nats_kit.server

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
WITH_TESTS_OF_THEIR_OWN = ["debugging", "detectors", "first-run", "logs", "models", "radios"]

pytestmark = pytest.mark.skipif(
    not (DOCS.exists() and shutil.which("jq")), reason="it needs the checkout and jq"
)


def need(*modules):
    for module in modules:
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")


def holds(path, content):
    return lambda: content in Path(path).read_bytes()


@pytest.fixture
def play(start):
    """Plays a page. Its service is stopped only once `is_done`, which a person would wait for."""
    path = f"{Path(sys.executable).parent}:{Path(MILLRACE).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    Path("examples").symlink_to(ROOT / "examples")

    def play(name, is_done=lambda: True):
        page = (DOCS / f"{name}.md").read_text()
        for address in set(re.findall(r"127\.0\.0\.1:\d+", page)):
            page = page.replace(address, f"127.0.0.1:{next(PORTS)}")
        saved = r"(?s)Save (?:this|it) as\s`(\S+)`.*?```c\n(.*?)```"
        for file, text in re.findall(saved, page):
            Path(file).write_text(text)
        session = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page)).replace("\\\n", "")
        steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session)
        assert steps
        for command, output in steps:
            if command.endswith(" &"):
                service = start(command.removeprefix("millrace run").removesuffix("&")).process
            elif command == "kill $! && wait $!":
                wait_until(is_done)
                service.send_signal(SIGTERM)
                assert service.wait(PATIENCE_S) == 0
            else:
                shell = ["bash", "-o", "pipefail", "-c", command]
                done = subprocess.run(
                    shell, env=env, capture_output=True, text=True, timeout=PATIENCE_S
                )
                assert (done.returncode, done.stdout) == (0, output), (command, done.stderr)

    return play


def pages_with_commands():
    pages = [page for page in DOCS.glob("*/*.md") if "```console" in page.read_text()]
    names = {f"{page.parent.name}/{page.stem}" for page in pages}
    return sorted(names - {f"guides/{name}" for name in WITH_TESTS_OF_THEIR_OWN})


@pytest.mark.parametrize("name", pages_with_commands())
def test_a_page_prints_what_it_shows(name, play):
    play(name)


def test_a_first_run_filters_a_pipe_and_a_socket(play):
    play("guides/first-run", holds("errors.log", b"ERROR\n"))


def test_the_detectors_hits_are_kept(play):
    need("bitshuffle", "cbor2", "pyFAI")
    play("guides/detectors", holds("hits.rec", b'"type":"end"'))
    assert np.load("frames.npy").shape == (4, 514, 1030)


def test_the_radio_plays_its_tone(play):
    need("scipy")
    play("guides/radios")
    sound = np.fromfile("sound.f32", "<f4")
    assert np.abs(np.fft.rfft(sound)).argmax() * 48000 / len(sound) == 1000


def test_a_worker_moves_matches_from_one_stream_to_another(server, start):
    """The test's own client stands in for the command `nats`."""
    page = (DOCS / "guides/many-hosts.md").read_text().replace("4222", str(server.port))
    Path("patterns.txt").write_text(re.search(r"echo (.*) > patterns.txt", page)[1])
    worker = start(re.search(r"(?s)millrace run (--in jetstream:.*?) &", page)[1].replace("\\", ""))
    subject, text = re.search(r"nats pub (\w+) '(.*)'", page).groups()
    server.client.publish(subject, [b"all is well", text.encode()])
    wait_until(lambda: server.client.count("scores"))
    assert worker.finish(signal=SIGTERM)["filtered"] == 1
    assert server.client.payloads("scores") == [text.encode()]
