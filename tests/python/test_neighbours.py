"""PyTorch, CuPy and Numba in one process with a pipeline. These need a GPU, and skip without."""

import contextlib
import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import millrace
from kit import BACKEND, PATIENCE_S, STAGES

pytestmark = [
    pytest.mark.skipif(BACKEND != "cuda", reason="the neighbours need a GPU"),
    pytest.mark.filterwarnings("default"),
]
needs_overlap = pytest.mark.skipif(
    os.environ.get("CUDA_LAUNCH_BLOCKING") == "1", reason="launches do not overlap"
)

SCRAMBLE = f"custom:{STAGES / 'scramble.c'}"
ROWS = np.random.default_rng(1).integers(0, 256, (3000, 256), np.uint8)


class Stream:
    """Keeps a pipeline with default options busy, and checks every message."""

    def __init__(self, pipeline):
        self.pipeline, self.rounds, self.is_ending = pipeline, 0, False
        self.news = threading.Condition()

    def run(self):
        while not self.is_ending:
            rows = ROWS + np.uint8(self.rounds % 256)
            assert b"".join(each.data for each in self.pipeline.map(rows)) == (rows + 1).tobytes()
            with self.news:
                self.rounds += 1
                self.news.notify_all()

    def await_round(self):
        with self.news:
            goal = self.rounds + 2  # one that begins after this call
            assert self.news.wait_for(lambda: self.rounds >= goal, PATIENCE_S)


@contextlib.contextmanager
def streaming():
    with millrace.Pipeline(backend="cuda", idle="off") as pipeline, ThreadPoolExecutor() as threads:
        pipeline.add_stage(SCRAMBLE)
        stream = Stream(pipeline)
        run = threads.submit(stream.run)
        try:
            stream.await_round()
            yield stream
            stream.await_round()
        finally:
            stream.is_ending = True
            run.result(PATIENCE_S)
        counters = pipeline.counters()
        assert counters.accepted == counters.passed == stream.rounds * len(ROWS)


@pytest.fixture
def stream():
    with streaming() as stream:
        yield stream


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def numba(monkeypatch):
    """numba-cuda 0.30 wants an alias that numpy 2.5 has dropped."""
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)
    return pytest.importorskip("numba.cuda")


def test_pytorch_starts_and_loads_its_kernels_lazily(stream, torch):
    """First in the file, so that these are the process's first uses."""
    image, weights = torch.randn(2, 3, 32, 32), torch.randn(4, 3, 3, 3)
    for use in [
        lambda x: torch.nn.functional.conv2d(x, weights.to(x.device)),
        lambda x: torch.fft.fft(x).abs(),
        lambda x: x.sort().values.cumsum(-1),
        lambda x: torch.linalg.inv(x @ x.mT + 32 * torch.eye(32, device=x.device)),
    ]:
        assert torch.allclose(use(image.cuda()).cpu(), use(image), atol=0.05)


def test_pytorch_frees_and_synchronises(stream, torch):
    for _ in range(20):
        torch.ones(1 << 26, device="cuda")
        held = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        assert torch.cuda.memory_reserved() < held


@needs_overlap
def test_pytorch_captures_a_graph_while_pipelines_are_launched_and_made(stream, torch):
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1000, device="cuda")
    with torch.cuda.graph(graph):  # in the global mode, which other threads' calls can break
        total += 1
        launches = stream.pipeline.counters().launches
        while stream.pipeline.counters().launches < launches + 5:
            stream.await_round()
        with millrace.Pipeline(backend="cuda") as other:
            assert [each.data for each in other.map([b"abc"])] == [b"abc"]
        total *= 2
    for _ in range(3):
        graph.replay()
    assert (total == 14).all()


def test_the_stream_goes_on_during_a_saturating_matmul(stream, torch):
    matrix = torch.randint(-1, 2, (8192, 8192), device="cuda").half()
    goal = stream.rounds + 20
    while stream.rounds < goal:
        for _ in range(20):
            product = matrix @ matrix
        torch.cuda.current_stream().synchronize()
    assert (product[:4].cpu().float() == matrix[:4].cpu().float() @ matrix.cpu().float()).all()


def test_cupy_compiles_frees_and_synchronises(stream, cupy):
    values = np.arange(1 << 20, dtype=np.float64)
    assert cupy.asarray(values).sum().get() == values.sum()
    assert np.allclose(cupy.fft.fft(cupy.asarray(values[:64])).get(), np.fft.fft(values[:64]))
    pool = cupy.get_default_memory_pool()
    held = pool.total_bytes()
    pool.free_all_blocks()
    cupy.cuda.Device().synchronize()
    assert pool.total_bytes() < held


@needs_overlap
def test_cupy_captures_a_graph(stream, cupy):
    total = cupy.zeros(1000)
    total += 1
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as own:
        own.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        total += 1
        stream.await_round()
        own.end_capture().launch()
        own.synchronize()
    assert (total.get() == 2).all()


def test_numba_compiles_frees_and_synchronises(stream, numba):
    @numba.jit
    def square(values):
        values[numba.grid(1)] *= values[numba.grid(1)]

    values = numba.to_device(np.arange(1 << 16))
    square[256, 256](values)
    numba.synchronize()
    assert np.array_equal(values.copy_to_host(), np.arange(1 << 16) ** 2)
    del values
    numba.current_context().deallocations.clear()


@pytest.mark.parametrize("has_own", [False, True])
def test_the_callers_context_is_left_as_it_was(has_own):
    driver = ctypes.CDLL("libcuda.so.1")

    def current():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def use():
        own = ctypes.c_void_p()
        assert driver.cuInit(0) == 0
        assert not has_own or driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
        with millrace.Pipeline(backend="cuda") as pipeline:
            for call in [
                lambda: pipeline.add_stage(SCRAMBLE),
                lambda: list(pipeline.map([b"small", bytes(20 << 20)])),
                lambda: pipeline.update_stage(0),
                pipeline.pause,
                pipeline.close,
            ]:
                call()
                assert current() == own.value
        assert not has_own or driver.cuCtxDestroy_v2(own) == 0

    with ThreadPoolExecutor() as fresh:
        fresh.submit(use).result(PATIENCE_S)


def batches_of_rows(make, threads):
    """The rows go round the ring a dozen times."""

    def write():
        with writer:
            writer.write(ROWS)

    pipeline = make(SCRAMBLE)
    writer, reader = pipeline.open_writer(), pipeline.open_device_reader("uint8", (16, 16))
    pipeline.start()
    threads.submit(write)
    return reader


def test_a_slow_pytorch_stream_reads_each_batch_before_its_space_is_reused(make, threads, torch):
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches_of_rows(make, threads):
            tensor = torch.from_dlpack(batch)
            assert tensor.is_cuda
            torch.cuda._sleep(4_000_000)  # about 2 ms, in which the ring could be rewritten
            copies.append(tensor.clone())
        assert torch.cat(copies).cpu().numpy().tobytes() == (ROWS + 1).tobytes()


def test_cupy_takes_batches(make, threads, cupy):
    copies = [cupy.from_dlpack(batch).copy() for batch in batches_of_rows(make, threads)]
    assert cupy.concatenate(copies).get().tobytes() == (ROWS + 1).tobytes()
