"""Setting up, steering and ending."""

import os
import re
import struct
from pathlib import Path

import pytest
import zmq

import main_job
import millrace
from kit import BACKEND, HERE, PATIENCE_S, STAGES, fill, numbered

SHIFT = r"""
#define MR_STAGE_OPTIONS(X) X(int, add, "0", "what to add") X(text, note, "", "words, if any")
#include <millrace/stage.h>

/* Commas, a backslash, "quotes" and é reach the compiler as they are. */
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call), note = mr_option(call, note);
    if (in.size == 0)
        return MR_FAIL;
    struct mr_buffer out = mr_rewrite(call, in.size);
    for (uint64_t i = 0; i < out.size; i++)
        out.data[i] = i < note.size ? note.data[i]
                      : in.data[i] == '\\' ? ',' : in.data[i] + mr_option(call, add);
    return MR_PASS;
}
"""


def data(messages):
    return [message.data for message in messages]


def test_the_main_job_agrees_with_grep():
    main_job.main([])


def test_the_version_is_the_projects():
    project = (HERE / "../../CMakeLists.txt").read_text()
    assert millrace.__version__ == re.search(r"project\(millrace\s+VERSION\s+(\S+)", project)[1]


def test_options_take_numbers_or_text(make):
    cpus = os.sched_getaffinity(0)
    pipeline = make(lease=5e-3, idle="off", ring=4096, max_message="1KiB", blocks=2, cpus=cpus)
    writer, _ = pipeline.open_writer(), pipeline.open_reader()
    assert pipeline.backend == BACKEND and "as asked" in pipeline.backend_detail
    assert fill(writer, b"") == 4096 // 256
    with pytest.raises(millrace.TooBigError, match="1025 bytes is over the limit of 1024"):
        writer.send(bytes(1025))


def test_a_device_is_an_index_or_a_list(make):
    assert make(device=0).backend_detail.startswith("device 0: ")
    pipeline = make(device=[0, 0])
    assert pipeline.backend_detail.startswith("devices 0, 0: ")
    assert [result.data for result in pipeline.map([b"a", b"b", b"c"])] == [b"a", b"b", b"c"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ring": 5000}, "not a power of two"),
        ({"lease": "soon"}, "'soon' is not a time"),
        ({"stop_timeout": -1}, "'-1s' is not a time"),
        ({"backend": "tpu"}, "not one of auto|cuda|cpu"),
    ],
)
def test_a_wrong_option_is_named(options, text):
    with pytest.raises(millrace.InvalidError, match=re.escape(text)):
        millrace.Pipeline(**options)


def test_errors_carry_the_librarys_message_and_leave_the_pipeline_usable(make):
    pipeline = make()
    with pytest.raises(ValueError, match=r"unknown stage 'nope'; the stages are .*match"):
        pipeline.add_stage("nope")
    with pytest.raises(millrace.Error, match=r"no\\xff.txt"):
        pipeline.add_stage(millrace.spec("match", b"no\xff.txt"))
    with pytest.raises(ValueError, match="null"):
        pipeline.add_stage("pass\0,more")
    assert data(pipeline.map([b"a"])) == [b"a"]
    with pytest.raises(millrace.StateError, match="cannot follow the pipeline's start"):
        pipeline.add_stage("pass")


def test_a_failed_start_is_final(make):
    pipeline = make()
    writer = pipeline.open_writer()
    with pytest.raises(millrace.StateError, match="no sink or reader"):
        writer.send(b"a")
    with pytest.raises(millrace.StateError, match="failed to start"):
        writer.send(b"a")


def test_spec_keeps_text_as_it_is(make):
    name = Path("a,b\\,c=d:e.txt")
    name.write_text("yes\n")
    pipeline = make(millrace.spec("match", name, nocase=True, invert=False, part=None))
    assert data(pipeline.map([b"YES", b"no"])) == [b"YES"]
    assert millrace.spec("sub", "x", topic=["a", b"b"], hwm=3) == "sub:x,topic=a,topic=b,hwm=3"
    with pytest.raises(millrace.InvalidError, match="ends in a backslash"):
        millrace.spec("match", "a\\", invert=True)


def test_a_stage_from_a_string_runs_and_updates(make):
    pipeline = make(millrace.custom(SHIFT, add=1))
    assert data(pipeline.map([b"a\\b"])) == [b"b,c"]
    pipeline.update_stage(0, millrace.custom(SHIFT, note="\\,\\"))
    assert data(pipeline.map([b"....a"])) == [b"\\,\\.a"]
    with pytest.raises(millrace.InvalidError, match="old version stays"):
        pipeline.update_stage(0, millrace.custom(SHIFT, add="x"))


def test_a_compile_error_shows_the_line(make):
    with pytest.raises(millrace.InvalidError, match=r"(?s)\.c[:(]3\b.*no such thing"):
        make(millrace.custom("\n\n#error no such thing\n#include <absent.h>"))


def test_source_is_not_kept_where_others_can_write(monkeypatch, tmp_path):
    (tmp_path / "python").mkdir()
    (tmp_path / "python").chmod(0o777)
    monkeypatch.setenv("MILLRACE_CACHE", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", 'a "quote"')
    monkeypatch.delenv("HOME", raising=False)
    path = Path(millrace.custom("code", cuda_cpp=True).removeprefix("custom:"))
    assert path.read_text() == "code" and path.suffix == ".cu"
    assert tmp_path not in path.parents and path.parent.stat().st_mode & 0o077 == 0


def test_verdicts_follow_outputs_and_failures_are_logged(make, expect_note):
    Path("patterns").write_text("x\n")
    pipeline = make("match:patterns,invert", millrace.custom(SHIFT))
    with pipeline.open_writer() as writer:
        both = pipeline.open_reader(verdicts=True)
        verdicts = pipeline.open_reader(outputs=False, verdicts=True)
        writer.write([b"a", b"x", b""], tags=[7, 8, 9])
    expected = [("OUTPUT", 7), ("PASSED", 7), ("FILTERED", 8), ("FAILED", 9)]
    assert [(each.status.name, each.tag) for each in both] == expected
    assert [(each.status.name, each.tag, *each.parts) for each in verdicts] == expected[1:]
    expect_note("fail")


def test_an_update_rereads_files(make):
    Path("patterns").write_text("")
    pipeline = make("match:patterns,allow_empty")
    assert data(pipeline.map([b"a", b"b"])) == []
    Path("patterns").write_text("b\n")
    pipeline.update_stage(0)
    assert data(pipeline.map([b"a", b"b"])) == [b"b"]


def test_branches_have_their_own_readers(make):
    Path("patterns").write_text("a\n")
    pipeline = make()
    with pipeline.open_writer() as writer:
        pipeline.add_branch("match:patterns")
        first = pipeline.open_reader()
        pipeline.add_branch("pass")
        rest = pipeline.open_reader()
        writer.write([b"a", b"b", b"ab"])
    assert (data(first), data(rest)) == ([b"a", b"ab"], [b"b"])


def test_each_tee_gets_every_message(make):
    Path("patterns").write_text("a\n")
    pipeline = make()
    with pipeline.open_writer() as writer:
        pipeline.add_tee()
        pipeline.add_stage("match:patterns")
        some = pipeline.open_reader()
        pipeline.add_tee()
        every = pipeline.open_reader()
        writer.write([b"a", b"b"])
    assert (data(some), data(every)) == ([b"a"], [b"a", b"b"])


def test_a_writer_with_memory_takes_only_views_of_it(make):
    pipeline = make(millrace.custom(SHIFT, add=1))
    pool = bytearray(b"HAL, HAL")
    with pytest.raises(millrace.InvalidError, match="writable"):
        pipeline.open_writer(memory=bytes(pool))
    reader = pipeline.open_reader()
    with pipeline.open_writer(memory=pool) as writer:
        writer.write([memoryview(pool)[5:]])
        writer.write(memoryview(pool).cast("B", (2, 4)))
        with pytest.raises(millrace.InvalidError, match="not within"):
            writer.send(b"HAL")
    with pytest.raises(BufferError):
        pool.clear()
    assert data(reader) == [b"IBM", b"IBM-", b"!IBM"]
    pipeline.close()
    pool.clear()


def test_a_server_answers(make):
    pipeline = make(millrace.custom(SHIFT, add=1))
    pipeline.add_server("router:ipc://ask,bind")
    pipeline.start()
    with zmq.Context() as context, context.socket(zmq.REQ) as asker:
        asker.rcvtimeo, asker.linger = PATIENCE_S * 1000, 0
        asker.connect(b"ipc://ask")
        asker.send(b"HAL")
        assert asker.recv_multipart()[-1] == b"IBM"


def test_a_pause_holds_messages_and_loses_none(make):
    pipeline = make()
    writer, reader = pipeline.open_writer(), pipeline.open_reader()
    pipeline.start()
    pipeline.pause()
    writer.send(b"held")
    assert not pipeline.counters().resident
    with pytest.raises(TimeoutError):
        reader.read(0.02)
    pipeline.resume()
    assert reader.read().data == b"held"


def test_cancel_and_abort_count_what_they_drop(make):
    pipeline = make(millrace.spec("custom", STAGES / "endless.c"))
    writer, reader = pipeline.open_writer(), pipeline.open_reader(verdicts=True)
    writer.send(b"endless", tag=1)
    pipeline.cancel()
    assert reader.read().status is millrace.Status.DROPPED
    writer.send(b"endless", tag=2)
    with pytest.raises(millrace.TimedOutError):
        pipeline.wait(0.01)
    pipeline.stop(abort=True)
    pipeline.wait()
    assert [each.tag for each in reader] == [2] and pipeline.counters().dropped == 2
    with pytest.raises(millrace.ClosedError):
        writer.send(b"late")


def test_map_gives_what_is_flushed_at_a_close(make):
    pipeline = make(millrace.spec("custom", STAGES / "total.c", absorb=True))
    assert data(pipeline.map([b"abc"])) == []
    assert data(pipeline.map([b"de"], close=True)) == [struct.pack("Q", 5)]


def test_wait_sees_a_file_through(make):
    Path("in").write_bytes(b"\n".join([*numbered(2000), b""]))
    with make() as pipeline:
        pipeline.add_source("lines:in")
        pipeline.add_sink("lines:out")
        pipeline.wait()
    assert Path("out").read_bytes() == Path("in").read_bytes()
    source = pipeline.counters().sources[0]
    assert (source.name, source.accepted, source.read_bytes) == ("lines:in", 2000, 18000)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, LookupError])
def test_leaving_with_finishes_what_was_accepted(make, kind):
    pipeline = make()
    pipeline.add_sink("lines:out")
    writer = pipeline.open_writer()
    pipeline.start()
    pipeline.pause()
    writer.write(numbered(100))
    with pytest.raises(kind), pipeline:
        raise kind
    assert Path("out").read_bytes().split() == numbered(100)


def test_an_abandoned_reader_does_not_hold_up_a_close(make):
    Path("in").write_bytes(b"\n".join(numbered(5000)))
    with make() as pipeline:
        pipeline.add_source("lines:in")
        pipeline.add_sink("lines:out")
        pipeline.open_reader().read()
    assert Path("out").read_bytes().split() == numbered(pipeline.counters().accepted)


def test_the_failure_of_a_run_is_raised_once(make, expect_note):
    def failing():
        pipeline = make()
        pipeline.add_sink("lines:/dev/full")
        pipeline.open_writer().send(b"a")
        return pipeline

    with pytest.raises(OSError, match="No space left"), failing():
        pass
    with failing() as pipeline:
        pipeline.stop()
        with pytest.raises(millrace.TransportError, match="No space left"):
            pipeline.wait()
    with pytest.raises(LookupError), failing():
        raise LookupError
    expect_note("No space left")
