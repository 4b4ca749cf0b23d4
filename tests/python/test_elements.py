"""Typed buffers are refused where their bytes would be read as another type."""

import array
import asyncio
import ctypes
from pathlib import Path

import numpy as np
import pytest

import millrace

ROWS = np.arange(128).reshape(2, 64)
F32 = "spectrum:64,format=f32"

WAYS = {
    "send": lambda writer, rows: writer.send(rows[0]),
    "rows": lambda writer, rows: writer.write(rows),
    "scattered rows": lambda writer, rows: writer.write(rows[::-1]),
    "list": lambda writer, rows: writer.write(list(rows)),
    "iterator": lambda writer, rows: writer.write(iter(rows)),
    "parts": lambda writer, rows: writer.send([b"topic", rows[0]]),
    "send_async": lambda writer, rows: asyncio.run(writer.send_async(rows[0])),
    "write_async": lambda writer, rows: asyncio.run(writer.write_async(rows)),
}


def open_writer(pipeline, **options):
    pipeline.add_sink("record:/dev/null")
    return pipeline.open_writer(**options)


def test_every_way_of_writing_refuses_another_type_and_takes_the_right_one(make):
    writer = open_writer(make(F32))
    for write in WAYS.values():
        before = writer.accepted
        with pytest.raises(TypeError, match=r'holds f64, .* read as f32; .*astype\("float32"\)'):
            write(writer, ROWS.astype("f8"))
        assert writer.accepted == before
        write(writer, ROWS.astype("f4"))
        assert writer.accepted > before


def test_map_gives_the_results_before_the_array_that_it_refuses(make):
    results = make("spectrum:64").map([np.ones(64, "c8"), np.ones(64, "c16")])
    assert np.frombuffer(next(results).data, "f4").argmax() == 0
    with pytest.raises(TypeError, match=r'holds cf64, .* read as cf32; .*astype\("complex64"\)'):
        next(results)


def test_a_stage_reads_the_type_that_is_declared(make):
    [wide] = make("spectrum:64").map(ROWS[:1].astype("f8"), element="f64")
    [narrow] = make(F32).map(ROWS[:1].astype("f4"))
    assert wide.data == narrow.data


def test_real_samples_are_not_taken_for_pairs_by_a_stages_default(make):
    floats = np.ones(128, "f4")
    guessing = make("chunk:512", "spectrum:64")
    with pytest.raises(TypeError, match='element="f32" for real samples'):
        list(guessing.map([floats]))
    assert len(list(guessing.map([floats.view("f4,f4"), floats.view("c8"), floats.tobytes()]))) == 3
    assert len(list(make("spectrum:64").map([floats], element="f32"))) == 2
    assert len(list(make("spectrum:64,format=cf32").map([floats]))) == 1


def test_registered_memory_is_checked_too(make):
    memory = np.zeros(256, "f8")
    writer = open_writer(make(F32), memory=memory)
    with pytest.raises(TypeError, match="holds f64"):
        writer.send(memory[:32])
    writer.send(memory.view("f4")[:64])
    assert writer.accepted == 1


def zeros(*types):
    return [np.zeros(4, each) for each in types]


@pytest.mark.parametrize(
    ("element", "right", "wrong"),
    [
        (
            "f32",
            [*zeros("f4", "u1", "S4", "V4", "f4,f4"), array.array("f"), (ctypes.c_float * 2)()],
            [*zeros(">f4", "f2", "i4", "c8", "?", "g", "i8,f4"), array.array("d")],
        ),
        ("cf32", zeros("c8", "f4"), [*zeros("c16", ">c8", "f8"), np.complex128(1)]),
        (
            "ci16",
            zeros("i2", "i2,i2", [("f", ">u8"), ("d", "<i2", (4, 2))]),
            zeros("u2", "i4", "c8", "i2,>i2", [("f", "i2"), ("d", "f8", 4)]),
        ),
        ("i64", [*zeros("l", "q"), (ctypes.c_long * 2)()], zeros("u8", "f8")),
        ("u8", zeros("u1", "?"), zeros("i1", "u2")),
    ],
)
def test_what_fits_a_declared_type(make, element, right, wrong):
    writer = open_writer(make(), element=element)
    for buffer in wrong:
        with pytest.raises(TypeError, match=f"read as {element};"):
            writer.send(buffer)
    writer.write([*right, b"raw", bytearray(8)])
    assert writer.accepted == len(right) + 2


@pytest.mark.parametrize(
    "stages", [("pass", F32), ("chunk:256", F32), ("chunk:256,format=f32",)], ids=str
)
def test_the_type_is_seen_through_stages_that_only_move_bytes(make, stages):
    with pytest.raises(TypeError, match="read as f32"):
        list(make(*stages).map(ROWS))


@pytest.mark.parametrize("stages", [(), ("chunk:256",)], ids=str)
def test_a_sinks_format_counts(make, stages):
    with make(*stages) as pipeline:
        pipeline.add_sink("npy:out.npy,format=f32")
        writer = pipeline.open_writer()
        with pytest.raises(TypeError, match="read as f32"):
            writer.write(ROWS.astype("f8"))
        writer.write(ROWS.astype("f4"))
    assert np.array_equal(np.load("out.npy"), ROWS)


def test_a_sink_of_bytes_or_of_dead_letters_takes_any_array(make):
    pipeline = make()
    pipeline.add_sink("npy:out.npy,format=u8")
    pipeline.add_dead_letter_sink("npy:dead.npy,format=f32")
    pipeline.open_writer().write(ROWS)


def test_any_array_is_bytes_where_no_type_is_known(make):
    assert [each.data for each in make("chunk:512").map(ROWS)] == [row.tobytes() for row in ROWS]


def test_only_the_part_that_is_read_is_checked(make):
    samples, label = np.zeros(64, "f4"), np.int64(7)
    writer = open_writer(make(f"{F32},part=0"))
    writer.send([samples, label])
    with pytest.raises(TypeError, match="holds i64"):
        writer.send([label, samples])


def test_a_stage_in_a_tee_counts(make):
    pipeline = make()
    pipeline.add_tee()
    pipeline.add_stage(F32)
    with pytest.raises(TypeError, match="read as f32"):
        open_writer(pipeline).write(ROWS)


def test_an_update_may_change_the_type(make):
    pipeline = make("spectrum:64,format=ci8")
    assert list(pipeline.map([np.zeros(128, "i1")]))
    pipeline.update_stage(0, "spectrum:64,format=ci16")
    assert list(pipeline.map([np.zeros(128, "i2")]))
    with pytest.raises(TypeError, match=r'astype\("int16"\) on pairs'):
        list(pipeline.map([np.zeros(128, "i1")]))


def save_relu(*shape):
    """Gives the spec of an ONNX model whose input is float32 of [n, *shape]."""

    def field(number, *contents):
        content = b"".join(contents)
        return bytes([number << 3 | 2, len(content)]) + content

    axes = [field(1, field(2, b"n"))] + [field(1, bytes([8, size])) for size in shape]
    tensor = field(2, field(1, b"\x08\x01", field(2, *axes)))
    node = field(1, field(1, b"x"), field(2, b"y"), field(4, b"Relu"))
    graph = field(7, node, field(11, field(1, b"x"), tensor), field(12, field(1, b"y"), tensor))
    Path("relu.onnx").write_bytes(b"\x08\x08" + field(8, b"\x10\x11") + graph)
    return "model:relu.onnx"


def test_every_way_of_writing_refuses_swapped_axes(make):
    writer = open_writer(make(save_relu(3, 4, 5)))
    images = np.ones((2, 3, 4, 5), "f4")
    for write in WAYS.values():
        before = writer.accepted
        with pytest.raises(millrace.InvalidError, match=r"shape \(4, 5, 3\), .* of \(3, 4, 5\)"):
            write(writer, images.transpose(0, 2, 3, 1))
        assert writer.accepted == before
        write(writer, images)
        assert writer.accepted > before


@pytest.mark.parametrize(("dtype", "element"), [("f4", None), ("u1", "u8")])
@pytest.mark.parametrize("row", [(2, 3), (3,)])
def test_map_refuses_swapped_axes(make, row, dtype, element):
    pipeline, arrays = make(save_relu(*row)), np.arange(24, dtype=dtype).reshape(4, 2, 3)
    for swapped in (arrays.swapaxes(1, 2), list(arrays.swapaxes(1, 2))):
        with pytest.raises(millrace.InvalidError, match=r"has the shape \(3, 2\)"):
            list(pipeline.map(swapped, element=element))
    as_bytes = arrays.view("u1").reshape(4, -1, 1)
    for fitting in (arrays, arrays.reshape(4, 6), [arrays], as_bytes):
        output = b"".join(each.data for each in pipeline.map(fitting))
        assert output == arrays.astype("f4").tobytes()
