"""examples/detector against pyFAI, and a real detector's messages against its maker's decoder."""

import json
import os
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest
import zmq

import frame_kit as kit
from harness import DATA, EXAMPLES, MILLRACE, PATIENCE_S

FOLDER = EXAMPLES.parent / "detector"


def test_a_real_image_equals_what_dectris_decodes(start, peer):
    cbor2 = pytest.importorskip("cbor2")
    compression = pytest.importorskip("dectris.compression")
    paths = [DATA / "stream2_image.cbor", DATA / "stream2_end.cbor"]
    if not all(path.exists() for path in paths):
        pytest.skip(f"no detector's messages in {DATA}; set MILLRACE_TEST_DATA")
    detector = peer(zmq.PUSH, bind="ipc://detector")
    sinks = "--out npy:out.npy --out push:ipc://out,bind"
    millrace = start(f"--in dectris:ipc://detector --stage decompress {sinks}")
    out = peer(zmq.PULL, connect="ipc://out")
    for path in paths:
        detector.send(path.read_bytes())
    *images, end = (json.loads(out.recv_multipart()[0]) for _ in range(4))
    millrace.process.send_signal(signal.SIGINT)
    millrace.wait(0, [3, 4])

    message = cbor2.loads(paths[0].read_bytes())
    channels = message["data"].items()
    for got, metadata, (name, array) in zip(np.load("out.npy"), images, channels, strict=True):
        shape, typed = array.value
        algorithm, size, data = typed.value.value
        assert (got.shape, got.dtype, metadata["channel"]) == (tuple(shape), np.uint16, name)
        assert got.tobytes() == compression.decompress(data, algorithm, elem_size=size)
        assert metadata["user_data"] == list(message["user_data"])
    assert end == dict(cbor2.loads(paths[1].read_bytes()))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_the_other_tests_compress_as_the_real_libraries_do(dtype):
    compression = pytest.importorskip("dectris.compression")
    pixels = kit.picture(1, (131, 517), dtype)
    for algorithm, data in (("bslz4", kit.bslz4(pixels)), ("lz4", kit.framed_lz4(pixels, 1000))):
        decoded = compression.decompress(data, algorithm, elem_size=pixels.itemsize)
        assert decoded == pixels.tobytes()


def test_the_example_keeps_the_hits_and_its_profiles_equal_those_of_pyfai(backend, peer):
    pyfai = pytest.importorskip("pyFAI")
    pytest.importorskip("bitshuffle")
    pytest.importorskip("cbor2")
    runpy.run_path(FOLDER / "make_bins.py")["main"](str(FOLDER / "geometry.poni"))
    command = [
        FOLDER / "run",
        "ipc://detector",
        "--backend",
        backend,
        f"--stop-timeout={PATIENCE_S}s",
        "--out",
        "push:ipc://out,bind",
    ]
    environment = {**os.environ, "MILLRACE": MILLRACE}
    stand_in = [sys.executable, "-B", FOLDER / "detector.py", "ipc://detector", "4"]
    with subprocess.Popen(command, env=environment) as millrace:
        try:
            out = peer(zmq.PULL, connect="ipc://out")
            subprocess.run(stand_in, check=True, timeout=PATIENCE_S)
            while json.loads(out.recv_multipart()[0])["type"] != "end":
                continue
        finally:
            millrace.send_signal(signal.SIGINT)
    assert millrace.returncode == 0

    expose = runpy.run_path(FOLDER / "detector.py")["expose"]
    hits = [expose(number, 4) for number in (1, 2)]
    recorded = [each.parts[-1] for each in kit.load("hits.rec")]
    assert recorded == [b"", *(each.tobytes() for each in hits), b""]
    integrator = pyfai.load(str(FOLDER / "geometry.poni"))
    for got, pixels in zip(np.load("profiles.npy"), hits, strict=True):
        options = {"method": ("no", "histogram", "cython"), "correctSolidAngle": False}
        expected = integrator.integrate1d(pixels, 500, dummy=65535, unit="q_nm^-1", **options)
        np.testing.assert_allclose(np.load("q.npy"), expected.radial, rtol=1e-6)
        np.testing.assert_allclose(got, np.where(expected.count, expected.intensity, 0), rtol=1e-6)
