"""GNU Radio's side of test_gnuradio.py, for the system's Python. It works in the current folder.

It sends `samples` with tags of every type, takes back what Millrace makes of them, and saves that
beside the results of its own blocks."""

import signal
import time

import numpy as np
import pmt
from gnuradio import blocks, filter, gr, zeromq

signal.alarm(60)
CHANNELS = 8
samples, taps = np.fromfile("samples", "<c8"), np.loadtxt("taps").tolist()

KINDS = ["u8", "s8", "u16", "s16", "u32", "s32", "u64", "s64", "f32", "f64", "c32", "c64"]
values = [
    *(pmt.PMT_T, pmt.PMT_NIL, pmt.intern("text"), pmt.from_long(5), pmt.from_long(-(2**40))),
    pmt.from_complex(1 + 2j),
    pmt.make_tuple(pmt.from_uint64(7), pmt.from_double(0.5)),
    pmt.cons(pmt.PMT_T, pmt.make_vector(3, pmt.from_long(1))),
    pmt.to_pmt({"a": 1, "b": {"c": 2.5}}),
    *(getattr(pmt, f"make_{kind}vector")(3, 1) for kind in KINDS),
]
tags = [
    gr.tag_utils.python_to_tag((400 * i, pmt.intern("key"), value, pmt.PMT_F))
    for i, value in enumerate(values)
]

graph = gr.top_block()
source = blocks.vector_source_c(samples, tags=tags)
sender = zeromq.push_sink(8, 1, "ipc://in", 100, True)
sender.set_max_noutput_items(1001)
graph.connect(source, sender)
returned = blocks.vector_sink_c(CHANNELS)
graph.connect(zeromq.pull_source(8, CHANNELS, "ipc://out", 10, True), returned)

tuner = filter.freq_xlating_fir_filter_ccf(2, taps, 12_000, 96_000)
# The tuner's oscillator starts at the middle of the taps, and the resampler once it is full.
phase = blocks.multiply_const_cc(np.exp(2j * np.pi / 8 * (len(taps) - 1) / 2))
zeros = blocks.delay(8, len(taps) // 3 - 1)
resampler = filter.rational_resampler_ccf(3, 4, taps)
columns = blocks.stream_to_streams(8, CHANNELS)
bank = filter.pfb_channelizer_ccf(CHANNELS, taps, 1)
rows, own = blocks.streams_to_vector(8, CHANNELS), blocks.vector_sink_c(CHANNELS)
graph.connect(source, tuner, phase, zeros, resampler, columns)
for i in range(CHANNELS):
    graph.connect((columns, i), (bank, i), (rows, i))
graph.connect(rows, own)

wanted = len(samples) * 3 // 8
graph.start()
while len(returned.data()) < wanted or len(own.data()) < wanted * 0.9:
    time.sleep(0.01)
graph.stop()
graph.wait()
np.savez("results", returned=returned.data(), own=own.data())
