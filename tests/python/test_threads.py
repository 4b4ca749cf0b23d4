"""Threads and asyncio."""

import asyncio
import itertools
import threading
from pathlib import Path

import pytest

import millrace
from kit import PATIENCE_S, fill, numbered


def test_threads_share_a_writer_and_a_reader(make, threads):
    pipeline, messages = make(), numbered(3000)
    writer, reader = pipeline.open_writer(), pipeline.open_reader()
    reads = [threads.submit(list, reader) for _ in range(2)]
    writes = [
        threads.submit(writer.write, messages, tags=[0] * len(messages)),
        threads.submit(writer.write, iter(messages), tags=itertools.repeat(1)),
    ]
    for write in writes:
        write.result(PATIENCE_S)
    writer.close()
    got = sorted(reads[0].result() + reads[1].result(), key=lambda each: each.sequence)
    assert [each.sequence for each in got] == list(range(2 * len(messages)))
    for tag in 0, 1:
        assert [each.data for each in got if each.tag == tag] == messages


def test_a_close_ends_the_waits_of_other_threads(make, threads, expect_note):
    pipeline = make()
    writer, reader, _ = pipeline.open_writer(), pipeline.open_reader(), pipeline.open_reader()
    read, wait = threads.submit(list, reader), threads.submit(pipeline.wait)
    write = threads.submit(writer.write, numbered(5000))
    expect_note("full of results that nothing reads")
    pipeline.close()
    assert isinstance(write.exception(PATIENCE_S), millrace.ClosedError)
    got = [each.data for each in read.result(PATIENCE_S)]
    assert got == numbered(len(got)) and wait.result(PATIENCE_S) is None
    assert pipeline.counters().accepted == writer.accepted > 0


@pytest.mark.parametrize("size", [8, 100_000])
def test_two_closes_in_mid_stream_are_safe(make, threads, size):
    message = bytes(range(size % 256)).ljust(size, b".")
    for _ in range(5):
        pipeline = make(memory="1MiB")
        writer, reader = pipeline.open_writer(), pipeline.open_reader()
        write = threads.submit(writer.write, itertools.repeat(message))
        reader.read()
        read = threads.submit(lambda reader: {each.data for each in reader}, reader)
        close = threads.submit(pipeline.close)
        pipeline.close()
        assert isinstance(write.exception(PATIENCE_S), millrace.ClosedError)
        assert read.result(PATIENCE_S) <= {message} and close.result(PATIENCE_S) is None


def test_a_dropped_pipeline_leaves_no_thread_or_descriptor():
    def census():
        for thread in threading.enumerate():
            if thread.name == "millrace-notes":
                thread.join(PATIENCE_S)
        return len(list(Path("/proc/self/fd").iterdir()))

    before = census()
    assert len(list(millrace.Pipeline(backend="cpu", ring=4096).map([b"a"]))) == 1
    assert census() <= before


def test_tasks_write_and_read_more_than_a_ring(make):
    async def main():
        async with make() as pipeline, asyncio.TaskGroup() as tasks:
            writer, reader = pipeline.open_writer(), pipeline.open_reader()

            async def read():
                return [each.data async for each in reader]

            reads = [tasks.create_task(read()) for _ in range(2)]
            await asyncio.gather(writer.write_async(messages[1:]), writer.send_async(messages[0]))
            writer.close()
            await pipeline.wait_async()
        return reads[0].result() + reads[1].result()

    messages = numbered(3000)
    assert sorted(asyncio.run(main())) == messages


def test_a_cancelled_read_loses_nothing(make):
    async def main():
        for turns, message in zip(itertools.cycle(range(6)), numbered(120), strict=False):
            task = asyncio.create_task(reader.read_async())
            for turn in range(turns + 1):
                if turn == turns // 2:
                    writer.send(message)
                await asyncio.sleep(0)
            cancelled.append(task.cancel())
            await asyncio.wait([task])
            got.append(await reader.read_async() if task.cancelled() else task.result())

    pipeline, got, cancelled = make(), [], []
    writer, reader = pipeline.open_writer(), pipeline.open_reader()
    asyncio.run(main())
    assert [each.data for each in got] == numbered(120) and any(cancelled)


def test_a_cancelled_send_is_not_accepted(make):
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await writer.send_async(b"cancelled")

    pipeline = make()
    writer, reader = pipeline.open_writer(), pipeline.open_reader()
    count = fill(writer, b"a")
    asyncio.run(main())
    writer.close()
    assert [each.data for each in reader] == [b"a"] * count


def test_the_descriptors_wake_waiters_with_no_help_from_a_timer(make, threads, monkeypatch):
    async def read():
        return [each.data async for each in reader]

    def write():
        with writer:
            writer.write(numbered(1000))

    monkeypatch.setattr(millrace._waiting, "TICK_S", 10 * PATIENCE_S)
    pipeline = make(ring=4096)
    writer, reader = pipeline.open_writer(), pipeline.open_reader()
    threads.submit(write)
    assert asyncio.run(read()) == numbered(1000)
