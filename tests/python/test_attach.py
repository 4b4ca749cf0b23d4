"""Pipelines that attach to an shm server: forked workers, and hand-off on the device."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import millrace
from kit import BACKEND, PATIENCE_S, STAGES, run_script

SCRAMBLE = f"custom:{STAGES / 'scramble.c'}"

BORROWER = """
    import sys, numpy, millrace
    rows = numpy.random.default_rng(1).integers(0, 256, (600, 1000), numpy.uint8)
    library = __import__("cupy") if sys.argv[1] == "cuda" else numpy
    with millrace.Pipeline(attach="shm:gpu", max_message=1000) as pipeline:
        writer, reader = pipeline.open_writer(), pipeline.open_device_reader()
        sums = []
        for first in range(0, len(rows), 20):  # several laps of the ring
            writer.write(rows[first : first + 20])
            while len(sums) < first + 20:
                tensor = None
                tensor = library.from_dlpack(reader.read())
                sums += tensor.sum(axis=1).tolist()
        assert sums == (rows + 1).sum(axis=1).tolist()
        print("holding", flush=True)
        try:
            reader.read()
        except millrace.TransportError as error:
            print(error)
        assert tensor[-1].tolist() == (rows[-1] + 1).tolist()
"""


def test_forked_workers_of_the_server_attach_to_it():
    code = f"""
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # for a fork among threads

        def work(number):
            messages = [bytes([number]) * size for size in range(300)]
            with millrace.Pipeline(attach="shm:gpu") as pipeline:
                results = [each.data for each in pipeline.map(messages)]
            return pipeline.backend, results == [bytes([number + 1]) * size for size in range(300)]

        with millrace.Pipeline(backend=BACKEND) as server:
            server.add_stage({SCRAMBLE!r})
            server.add_server("shm:gpu,max_message=1KiB")
            server.start()
            with multiprocessing.get_context("fork").Pool(3) as workers:
                assert workers.map(work, range(6)) == [(BACKEND, True)] * 6
        assert server.counters().passed == 1800
    """
    run_script(code)


@pytest.mark.parametrize("first_to_die", ["server", "borrower"])
def test_another_process_borrows_on_the_device_and_either_may_die_first(first_to_die):
    if BACKEND == "cuda":
        pytest.importorskip("cupy")
    serve = [sys.executable, "-m", "millrace", "run", "--backend", BACKEND, "--serve", "shm:gpu"]
    borrow = [sys.executable, "-c", textwrap.dedent(BORROWER), BACKEND]
    with subprocess.Popen([*serve, "--stage", SCRAMBLE], stderr=subprocess.PIPE) as server:
        try:
            assert b"ready" in server.stderr.readline()
            with subprocess.Popen(borrow, stdout=subprocess.PIPE, text=True) as borrower:
                assert borrower.stdout.readline() == "holding\n"
                (server if first_to_die == "server" else borrower).kill()
                said = borrower.communicate(timeout=PATIENCE_S)[0]
            if first_to_die == "server":
                assert (borrower.returncode, said) == (0, "the server has gone\n")
            else:
                with millrace.Pipeline(attach="shm:gpu") as other:
                    assert [each.data for each in other.map([b"HAL"])] == [b"IBM"]
        finally:
            server.kill()


def test_the_server_counts_its_clients(make):
    server = make()
    server.add_server("shm:gpu,max_message=1KiB")
    server.start()
    with millrace.Pipeline(attach="shm:gpu") as client:
        rows = np.arange(60, dtype=np.uint8).reshape(6, 10)
        assert b"".join(each.data for each in client.map(rows)) == rows.tobytes()
        assert server.counters().attached == 1
        with pytest.raises(millrace.StateError, match="for the server"):
            client.pause()
