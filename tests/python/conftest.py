"""Gives each test a scratch folder, pipelines on the chosen back end, and the notes."""

import logging
import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

import millrace
from kit import BACKEND, PATIENCE_S


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Compiled stages are shared by the whole run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MILLRACE_CACHE", str(tmp_path_factory.getbasetemp() / "cache, shared"))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def make(threads):
    """Makes a pipeline with a small ring. It is closed before `threads` are waited for."""
    made = []

    def make(*stages, **options):
        usual = {"backend": BACKEND, "ring": "64KiB", "stop_timeout": PATIENCE_S}
        made.append(millrace.Pipeline(**usual | options))
        for stage in stages:
            made[-1].add_stage(stage)
        return made[-1]

    yield make
    for pipeline in made:
        pipeline.close(abort=True)


@pytest.fixture
def expect_note(monkeypatch):
    """Waits for a note that holds some text. Long waits are suspected sooner than usual."""
    for module in millrace._waiting, millrace._watch:
        monkeypatch.setattr(module, "STALL_S", 0.02)
    monkeypatch.setattr(millrace._waiting, "TICK_S", 0.01)
    notes = queue.SimpleQueue()
    handler = logging.Handler()
    handler.emit = lambda record: notes.put(record.getMessage())

    def expect_note(text):
        while text not in notes.get(timeout=PATIENCE_S):
            pass

    logging.getLogger("millrace").addHandler(handler)
    yield expect_note
    logging.getLogger("millrace").removeHandler(handler)
