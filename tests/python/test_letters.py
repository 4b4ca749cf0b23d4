"""Dead letters, and the counters of stages and rings."""

from pathlib import Path

import millrace


def test_failed_messages_reach_a_reader_and_a_sink_and_each_stage_has_counts(make):
    pipeline = make("pass", "pass,part=1")
    pipeline.add_dead_letter_sink("lines:dead")
    letters, writer = pipeline.open_dead_letter_reader(), pipeline.open_writer()
    writer.write([(b"topic", b"whole"), b"lacks a part"])
    writer.close()
    [letter] = letters
    assert (letter.data, letter.sequence) == (b"lacks a part", 1)
    assert letter.status == millrace.Status.FAILED
    pipeline.wait()
    assert Path("dead").read_bytes() == b"lacks a part\n"
    counters = pipeline.counters()
    assert [(each.passed, each.failed) for each in counters.stages] == [(2, 0), (1, 1)]
    assert [(each.sent, each.takes_dead_letters) for each in counters.sinks] == [(1, True)] * 2
    assert (counters.sources[0].fill, len(counters.latency_buckets)) == (0, 26)
