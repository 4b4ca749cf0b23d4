"""Results on the device. numpy can take them only from the cpu back end."""

import asyncio
import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import millrace
from kit import BACKEND, HERE, PATIENCE_S, fill, run_script

FRAMES = np.arange(2000 * 15, dtype=np.float32).reshape(2000, 3, 5)


@pytest.fixture
def make(make):
    return lambda *stages, **options: make(*stages, backend="cpu", **options)


def one_batch(pipeline, messages, *form, **options):
    reader = pipeline.open_device_reader(*form)
    with pipeline.open_writer() as writer:
        writer.write(messages, **options)
    pipeline.wait()
    return reader.read()


def test_a_batch_describes_its_messages(make):
    batch = one_batch(make(), FRAMES[:3], np.float32, (-1, 5), tags=[4, 5, 6], times_ns=[7, 8, 9])
    assert (len(batch), batch.dtype, batch.shape, batch.source) == (3, "float32", (3, 3, 5), 0)
    assert (batch.tags, batch.times_ns) == ((4, 5, 6), (7, 8, 9))
    assert (batch.sequences, batch.words) == ((0, 1, 2), (0, 0, 0))
    tensor = np.from_dlpack(batch)
    assert np.array_equal(tensor, FRAMES[:3]) and not tensor.flags.writeable
    assert np.shares_memory(tensor, np.from_dlpack(batch))


def test_a_batch_is_on_the_back_ends_device():
    with millrace.Pipeline(backend=BACKEND, ring=4096) as pipeline:
        batch = one_batch(pipeline, [b"abc"])
        assert batch.__dlpack_device__() == ({"cpu": 1, "cuda": 2}[BACKEND], 0)


def test_every_dtype_agrees_with_numpy(make):
    rows = (np.arange(64, dtype=np.uint8) % 2).reshape(2, 32)
    batch = one_batch(make(), rows)
    for dtype in map(np.dtype, "?bhilBHILefdFD"):
        tensor = np.from_dlpack(batch.view(dtype))
        assert tensor.dtype == dtype and np.array_equal(tensor, rows.view(dtype))
    assert batch.view("torch.bfloat16", (4, 4)).shape == (2, 4, 4)


def test_a_wrong_form_loses_nothing(make):
    batch = one_batch(make(), [b"12345"], "float32")
    with pytest.raises(ValueError, match=r"5 bytes are not float32 of shape \(-1,\)"):
        np.from_dlpack(batch)
    assert np.from_dlpack(batch.view("uint8")).tobytes() == b"12345"
    for form in [(">f4",), ("uint8", (-1, -1)), ("uint8", 0)]:
        with pytest.raises(millrace.InvalidError):
            batch.view(*form)


def test_sizes_and_sources_have_batches_of_their_own(make):
    pipeline = make()
    reader = pipeline.open_device_reader(max_messages=2)
    with pipeline.open_writer() as first, pipeline.open_writer() as second:
        first.write([b"", b"", b"a", [b"topic", b"bc"], b"d", b"e", b"f"])
        second.send(b"g")
    pipeline.wait()
    got = sorted((batch.source, [bytes(row) for row in np.from_dlpack(batch)]) for batch in reader)
    rows = [[b"", b""], [b"a"], [b"bc"], [b"d", b"e"], [b"f"]]
    assert got == [*((0, each) for each in rows), (1, [b"g"])]


def test_the_arguments_of_dlpack(make):
    class Old:
        def __dlpack__(self, stream=None):
            return batch.__dlpack__(stream=stream)

    batch = one_batch(make(), FRAMES[:3], "float32", (3, 5))
    assert '"dltensor"' in repr(batch.__dlpack__(max_version=(0, 8)))
    assert '"dltensor_versioned"' in repr(batch.__dlpack__(max_version=(2, 0), dl_device=(1, 0)))
    assert np.array_equal(np.from_dlpack(Old()), FRAMES[:3])
    copy = np.from_dlpack(batch, copy=True)
    assert np.array_equal(copy, FRAMES[:3]) and copy.flags.writeable
    assert not np.shares_memory(copy, np.from_dlpack(batch, copy=False))
    with pytest.raises(BufferError, match="device"):
        batch.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="takes no stream"):
        batch.__dlpack__(stream=1)


@pytest.mark.parametrize("ring", [4096, 65536])
def test_a_loop_that_keeps_its_last_tensor_goes_round_the_ring(make, threads, ring):
    def write():
        with writer:
            writer.write(FRAMES[writer.accepted - 1000 :])

    Path("patterns").write_text("unwanted\n")
    pipeline, got = make("match:patterns,invert", ring=ring), []
    writer, reader = pipeline.open_writer(), pipeline.open_device_reader("float32", (3, 5))
    unwanted = threads.submit(writer.write, [b"unwanted"] * 1000)
    while pipeline.counters().filtered < 1000:
        with pytest.raises(TimeoutError):
            reader.read(0.002)
    unwanted.result(PATIENCE_S)
    with pytest.raises(TimeoutError):
        writer.write(FRAMES, timeout=0.02)  # so the first batch could be the whole ring
    threads.submit(write)
    for batch in reader:
        tensor = np.from_dlpack(batch)
        got.append(tensor.copy())
    assert np.array_equal(np.concatenate(got), FRAMES)


def test_a_loop_in_asyncio_does_too(make):
    async def write():
        with writer:
            await writer.write_async(FRAMES)

    async def read():
        return [np.from_dlpack(batch, copy=True) async for batch in reader]

    async def main():
        return (await asyncio.gather(read(), write()))[0]

    pipeline = make()
    writer, reader = pipeline.open_writer(), pipeline.open_device_reader("float32", (3, 5))
    assert np.array_equal(np.concatenate(asyncio.run(main())), FRAMES)


def test_space_comes_back_only_after_the_oldest_tensor(make, threads, expect_note):
    pipeline = make(ring=4096)
    writer, reader = pipeline.open_writer(), pipeline.open_device_reader(max_messages=1)
    count = fill(writer, b"old")
    batch = reader.read()
    holders = [np.from_dlpack(batch)[0, 1:], batch.__dlpack__(), batch.view(), batch]
    del batch
    others = [reader.read() for _ in range(count - 1)]
    read = threads.submit(reader.read)
    expect_note("no batch has come for a while")
    others.clear()
    while len(holders) > 1:
        holders.pop()
        assert fill(writer, b"new") == 0
    write = threads.submit(writer.send, b"new")
    expect_note("a write is waiting: batches or their tensors are still held")
    assert holders[0].tobytes() == b"ld"
    holders.clear()
    write.result(PATIENCE_S)
    assert np.from_dlpack(read.result(PATIENCE_S)).tobytes() == b"new"


def test_filtered_messages_behind_a_held_batch_are_explained(make, threads, expect_note):
    Path("patterns").write_text("yes\n")
    Path("in").write_text("yes\n" + "no\n" * 100 + "yes again\n")
    pipeline = make("match:patterns", ring=4096)
    pipeline.add_source("lines:in")
    reader = pipeline.open_device_reader()
    batch = reader.read()
    read = threads.submit(reader.read)
    expect_note("Delete them before waiting for more")
    del batch
    assert read.result(PATIENCE_S).shape == (1, 9)


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_a_tensor_outlives_its_pipeline_but_not_its_sockets(make, size):
    rows = np.random.default_rng(1).integers(0, 256, (1, size), np.uint8)
    with make() as pipeline:
        pipeline.add_source("pull:ipc://in,bind")
        reader = pipeline.open_device_reader()
        pipeline.open_writer().write(rows)
        tensor = np.from_dlpack(reader.read())
    assert list(make().map([bytes(size)])) and np.array_equal(tensor, rows)
    make().add_source("pull:ipc://in,bind")


def test_a_deleter_may_run_on_another_thread_without_the_gil_after_a_close(make, threads):
    def eventfds():
        links = [entry.path for entry in os.scandir("/proc/self/fd")]
        return sum(os.path.islink(each) and "eventfd" in os.readlink(each) for each in links)

    with make() as pipeline:
        capsule = one_batch(pipeline, [b"abc"]).__dlpack__(max_version=(1, 0))
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    used = b"used_dltensor_versioned"
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), used)
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p).from_address(address + 16)
    before = eventfds()
    threads.submit(deleter, address).result(PATIENCE_S)
    assert eventfds() < before


def test_loans_go_back_in_order_after_their_consumers_streams():
    compile = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "streams.so"]
    subprocess.run([*compile, HERE / "streams.c"], check=True)
    code = """
        pipeline = millrace.Pipeline(backend="cpu", ring=4096)
        reader = pipeline.open_device_reader(max_messages=1)
        pipeline.open_writer().write([b"a"] * 9)
        for streams in [[], [None], [1], [2], [-1], [700, 700], [700, 800], [1, 700]]:
            batch = reader.read()
            tensors = [batch.__dlpack__(stream=each) for each in streams]
            if not streams:
                oldest = batch.__dlpack__(stream=600)
        batch = reader.read()
        for wrong in [{"stream": 0}, {"copy": True}, {"dl_device": (1, 0)}]:
            try:
                batch.__dlpack__(**wrong)
            except (ValueError, BufferError) as error:
                print(type(error).__name__, flush=True)
        del tensors, oldest
        print(batch.__dlpack_device__(), flush=True)
    """
    done = run_script(code, env=os.environ | {"LD_PRELOAD": "./streams.so"})
    assert done.stdout.splitlines() == [
        *["InvalidError", "BufferError", "BufferError"],
        "release 1 after 600",
        *["release 1 after 1"] * 4,
        "release 1 after 700",
        *["wait for 700", "release 1 after 800"],
        *["wait for 700", "release 1 after 1"],
        "(2, 0)",
        "release 1 after 1",
    ]
