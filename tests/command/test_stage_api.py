"""What a stage can use: metrics, the log, required options, floats and the FFT; and its bounds."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import join, run, shared_stage, split
from watching import METRICS, address, await_status, get

# With job=text, a message's first byte says what to do.
STAGE = r"""
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS 64
#define MR_STAGE_SETUP
#define MR_STAGE_WORKSPACE_BYTES (256 * sizeof(struct mr_complex))
#define MR_STAGE_SCRATCH_BYTES sizeof(struct totals)
#define MR_STAGE_OPTIONS(X) \
    X(choice, job, MR_REQUIRED "text|floats|fft", "what to do") X(table, twiddles, "", "")
#define MR_STAGE_METRICS(X) \
    X(counter, bytes, "Bytes \"seen\".") X(gauge, ratio, "3 over the size.") X(gauge, never, "")
#include <millrace/fft.h>

struct totals {
    double sum, least, greatest;
    float single;
    uint32_t count;
};

MR_FN void on_text(struct mr_call *call, struct mr_bytes in)
{
    mr_count(call, bytes, in.size);
    mr_set_gauge(call, ratio, 3.0 / in.size);
    switch (in.size ? in.data[0] : 0) {
    case 'l':
        mr_log(call, "%llu bytes, %d, %.2f, %#x; 100%% \x1b%s%n\n", in.size, -7, 2.5f, 255u);
        mr_log(call, "%d %5.1f %u %c", 0.25, 3, UINT64_MAX, in.data[0]);
        mr_log(call, "plain");
        break;
    case 'b': mr_append(call, in.size); mr_append(call, 1); break;
    case 'h': mr_count(call, bytes, 1ULL << 63); break;
    case 'm': mr_rewrite_many(call, 1000, 0); break;
    case 'o': mr_forward(call, 0); mr_emit(call); mr_forward(call, 0); break;
    case 'p': mr_forward(call, 0); mr_forward(call, 0); break;
    case 'r': mr_forward_range(call, 0, 2, 40); break;
    }
}

MR_FN void on_floats(struct mr_call *call, const float *in, uint32_t count)
{
    struct totals *shared = (struct totals *)mr_scratch(call);
    const struct totals start = {0, NAN, NAN, 0, 0};
    struct totals own = {0, INFINITY, -INFINITY, 0, 0};
    if (mr_lane(call) == 0)
        *shared = start;
    mr_sync(call);
    for (uint32_t i = mr_lane(call); i < count; i += mr_width(call)) {
        own.sum += in[i];
        own.least = fmin(own.least, (double)in[i]);
        own.greatest = fmax(own.greatest, (double)in[i]);
        mr_atomic_add_double(&shared->sum, in[i]);
        mr_atomic_min_double(&shared->least, in[i]);
        mr_atomic_max_double(&shared->greatest, in[i]);
        mr_atomic_add_float(&shared->single, in[i]);
        mr_atomic_add_u32(&shared->count, 1);
    }
    mr_sync(call);
    const double all[] = {mr_sum(call, own.sum), mr_least(call, own.least),
                          mr_greatest(call, own.greatest), shared->sum, shared->least,
                          shared->greatest, shared->single, (double)shared->count};
    struct mr_buffer out = mr_rewrite(call, sizeof all);
    if (mr_lane(call) == 0)
        memcpy(out.data, all, out.size);
}

MR_FN void on_samples(struct mr_call *call, const struct mr_complex *in)
{
    struct mr_fft fft = mr_fft_make(mr_workspace(call), mr_option(call, twiddles), 128, 2);
    struct mr_complex *out = (struct mr_complex *)mr_rewrite(call, 256 * sizeof *out).data;
    for (uint32_t i = mr_lane(call); i < 256; i += mr_width(call))
        *mr_fft_point(fft, i / 128, i % 128) = in[i];
    mr_sync(call);
    mr_fft_forward(call, fft);
    for (uint32_t i = mr_lane(call); i < 256; i += mr_width(call))
        out[i] = mr_fft_bin(fft, i / 128, i % 128);
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    if (mr_option(call, job) == 0)
        on_text(call, in);
    else if (mr_option(call, job) == 1)
        on_floats(call, (const float *)in.data, (uint32_t)in.size / 4);
    else
        on_samples(call, (const struct mr_complex *)in.data);
    return MR_PASS;
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    return mr_fft_make_twiddles(setup, 128, &options->twiddles);
}
#endif
"""


@pytest.fixture
def stage():
    return shared_stage("api.c", STAGE)


def test_metrics_are_in_the_summary_the_pages_and_top(start, stage):
    millrace = start(f"{METRICS} --cpu-width 2 --lease off --idle off --stage {stage},job=text")
    millrace.feed(b"12345\n" * 100)
    wanted = {"ratio": 0.6, "never": 0}
    await_status(
        millrace,
        lambda status: (status["stages"][0]["counters"], status["stages"][0]["gauges"])
        == ({"bytes": 500}, wanted),
    )
    page = get(millrace, "/metrics")[1]
    labels = '{stage="0",spec="custom:api.c",name='
    assert f'millrace_stage_events_total{labels}"bytes"}} 500\n' in page
    assert f'millrace_stage_value{labels}"ratio"}} 0.6\n' in page
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=page.encode(), check=True)
    screen = " ".join(run("top", address(millrace), "--once").stdout.decode().split())
    assert '500 bytes: Bytes "seen". 0.6 ratio: 3 over the size.' in screen

    (entry,) = millrace.finish(b"\n")["stages"]
    assert (entry["counters"], entry["gauges"]) == ({"bytes": 500}, {"ratio": None, "never": 0})
    assert "api.c: bytes 500\n" in millrace.notes and "api.c: ratio inf\n" in millrace.notes


def test_a_counter_keeps_all_of_its_64_bits(start, stage):
    millrace = start(f"{METRICS} --cpu-width 2 --lease off --idle off --stage {stage},job=text")
    millrace.feed(b"huge\nsum\n")
    count = 2**63 + 7
    await_status(millrace, lambda status: status["stages"][0]["counters"] == {"bytes": count})
    assert f'name="bytes"}} {count}\n' in get(millrace, "/metrics")[1]
    screen = run("top", address(millrace), "--once").stdout.decode()
    assert "9223.4P bytes:" in " ".join(screen.split())
    assert millrace.finish()["stages"][0]["counters"] == {"bytes": count}


def test_a_counter_is_exact_over_blocks_and_launches(start, stage):
    lines = [b"x" * (i % 50) for i in range(5000)]
    millrace = start(f"--blocks 3 --lease 1ms --ring 16KiB --stage {stage},job=text")
    assert millrace.finish(join(lines))["stages"][0]["counters"] == {"bytes": sum(map(len, lines))}


def test_the_log_prints_each_number_as_its_own_type_and_leaves_the_data_alone(start, stage):
    millrace = start(f"--cpu-width 2 --stage {stage},job=text")
    millrace.feed(b"first\nlog\n")
    millrace.expect("plain\n")
    millrace.finish()
    heading = "millrace: custom:api.c: message 1 of source 0: "
    logged = [line for line in millrace.notes.splitlines() if line.startswith(heading)]
    assert [line.removeprefix(heading) for line in logged] == [
        "3 bytes, -7, 2.50, 0xff; 100%  %s%n",
        "0.25   3.0 18446744073709551615 l",
        "plain",
    ]
    assert split(millrace.output) == [b"first", b"log"]


def test_a_flood_of_lines_is_limited_and_counted(start, stage):
    millrace = start(f"--stage {stage},job=text")
    millrace.finish(b"log\n" * 2000)
    shown = millrace.notes.count(" of source 0: ")
    assert 32 <= shown < 1000
    assert f"left out {6000 - shown} lines of its log" in millrace.notes


def test_a_required_option_is_asked_for(stage, backend):
    done = run("run", "--backend", backend, "--stage", stage)
    assert done.returncode == 2 and b"it needs the option job=, giving what to do" in done.stderr
    done = run("run", "--backend", backend, "--stage", f"{stage},job=none")
    assert done.returncode == 2 and b" text|floats|fft" in done.stderr


def test_each_bound_gives_its_numbers_and_the_setting_to_raise(start, stage):
    millrace = start(f"--stage {stage},job=text")
    assert millrace.finish(b"bytes\nmany\noutputs\nparts\nrange\n", status=1)["failed"] == 5
    for words in [
        "its output of 6 bytes is past the bound of 5; raise MR_STAGE_GROWTH or",
        "its 2 outputs are past the bound of 1; raise MR_STAGE_OUTPUTS",
        "the 2 parts of its outputs are past the bound of 1; raise MR_STAGE_EXTRA_PARTS",
        "forwarded up to byte 42 of a part that has 5",
    ]:
        assert words in millrace.notes


def through(start, stage, rows):
    np.save("in.npy", rows)
    start(f"--cpu-width 4 --in npy:in.npy --stage {stage} --out raw:out").wait()
    return Path("out").read_bytes()


def test_reductions_and_atomics_of_floats_agree_with_numpy(start, stage):
    rows = np.random.default_rng(1).integers(-4000, 4000, (3, 300)).astype(np.float32) / 8
    rows[1] -= 600
    rows[2] += 600
    got = np.frombuffer(through(start, f"{stage},job=floats", rows)).reshape(3, 8)
    wanted = [rows.sum(1), rows.min(1), rows.max(1)] * 2 + [rows.sum(1), np.full(3, 300)]
    np.testing.assert_array_equal(got.T, wanted)


def test_the_fft_agrees_with_numpy(start, stage):
    rows = np.random.default_rng(1).normal(size=(3, 512)).astype(np.float32).view(np.complex64)
    got = np.frombuffer(through(start, f"{stage},job=fft", rows), np.complex64)
    np.testing.assert_allclose(got, np.fft.fft(rows.reshape(6, 128)).ravel(), atol=2e-5)
