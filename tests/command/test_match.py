"""The stage match:FILE, against grep."""

import codecs
import random
import time
from pathlib import Path
from signal import SIGHUP, SIGINT

import pytest
import zmq

from harness import free_endpoints, grep, join, run, split

SIFTING = "--cpu-width 2"  # a group of one thread does without the sieve


def words(rng, alphabet, count, shortest, longest):
    return [bytes(rng.choices(alphabet, k=rng.randint(shortest, longest))) for _ in range(count)]


def test_real_logs_between_sockets_give_what_grep_gives(start, peer, real_logs):
    Path("patterns.txt").write_bytes(b"WARN\nFailed\nblk_-1\nFound block rdd_2\nterminating\n")
    inlet, outlet = free_endpoints(2)
    millrace = start(f"--in pull:{inlet},bind --stage match:patterns.txt --out push:{outlet},bind")
    sender, receiver = peer(zmq.PUSH, connect=inlet, sndhwm=0), peer(zmq.PULL, connect=outlet)
    lines = [*split(real_logs), b"WARN: the last line"]
    expected = split(grep("patterns.txt", join(lines)))
    assert 100 < len(expected) < len(lines) / 2
    for line in lines:
        sender.send(line)
    assert [receiver.recv() for _ in expected] == expected
    summary = millrace.finish(signal=SIGINT)
    assert (summary["accepted"], summary["passed"]) == (len(lines), len(expected))


@pytest.mark.parametrize(
    ("seed", "options", "flags", "settings"),
    [
        (1, "", [], ""),
        (2, ",invert", ["-v"], SIFTING),
        (3, ",nocase", ["-i"], "--ring 4KiB --lease 200us"),
        (4, ",nocase,invert", ["-iv"], "--blocks 3 --lease 1ms"),
    ],
)
def test_random_text_gives_what_grep_gives(start, seed, options, flags, settings):
    """A tiny alphabet makes patterns overlap, share prefixes and nearly match."""
    rng = random.Random(seed)
    alphabet = b"abAB@`" if "nocase" in options else b"abAB\xc9\xe9"
    patterns = words(rng, alphabet, 60, 5, 9)
    # On a busy machine, each barrier of a wide cpu group can cost a time slice.
    count = 500 if "--cpu-width" in settings else 3000
    lines = words(rng, alphabet, count, 0, 300)
    for _ in range(count // 50):
        pattern = rng.choice(patterns)
        edge = rng.choice([256, 8192, 16384, 24576, 40000]) - rng.randint(0, len(pattern))
        planted = pattern[: rng.choice([-1, None])]
        line = b"x" * edge + planted + b"x" * rng.choice([0, 1, 20000])
        lines.insert(rng.randrange(len(lines)), line)
    Path("patterns").write_bytes(join(patterns))
    expected = grep("patterns", join(lines), *flags)
    assert 30 < len(split(expected)) < len(lines) - 30
    millrace = start(f"--stage match:patterns{options} {settings}")
    millrace.finish(join(lines))
    assert split(millrace.output) == split(expected)


def assert_gives_what_grep_gives(start, patterns, lines, options="", flags=()):
    Path("patterns").write_bytes(join(patterns))
    expected = split(grep("patterns", join(lines), *flags))
    assert len(lines) / 10 < len(expected) < len(lines) * 9 / 10
    millrace = start(f"--stage match:patterns{options} {SIFTING}")
    millrace.finish(join(lines))
    assert split(millrace.output) == expected


@pytest.mark.parametrize("shortest", range(1, 10))
def test_short_patterns_of_any_bytes_are_found_at_any_place(start, shortest):
    """Each line has one pattern, whole or nearly so, and little else that could pass the sieve."""
    rng = random.Random(shortest)
    alphabet = bytes(range(14, 128 if shortest % 3 else 256)).replace(b" ", b"\x01")
    patterns = [
        word for size in range(shortest, 11) for word in words(rng, alphabet, 2, size, size)
    ]
    lines = []
    for pattern in patterns:
        other_bit_5 = bytes([pattern[0] ^ 0x20]).replace(b"\n", b"") + pattern[1:]
        for planted in (pattern, pattern.swapcase(), pattern[1:], pattern[:-1], other_bit_5):
            lines += [b"\0" * at + planted + b"\0" * rng.choice([0, 0, 1, 7]) for at in range(5)]
    options, flags = [("", []), (",nocase", ["-i"]), (",nocase,invert", ["-iv"])][shortest % 3]
    assert_gives_what_grep_gives(start, patterns, lines, options, flags)


@pytest.mark.parametrize("shared", [20, 245, 300])
def test_a_pattern_is_found_across_a_border_from_its_rarest_bytes(start, shared):
    """Patterns differ only at their ends. An end alone misleads the sieve, and widens windows."""
    rng = random.Random(shared)
    prefix = (b"https://" * 40)[:shared]
    ends = words(rng, b"0123456789", 50, 10, 10)
    # Long lines widen their windows early, since each window costs a barrier.
    widening = b"".join(ends[0].ljust(size, b".") for size in (256, 512, 7424))
    lines = []
    for border in (256, 768, 8192, 16384):
        for before in {*range(-1, 3), *range(shared - 8, shared + 12)} & {*range(-1, border - 10)}:
            pattern = prefix + rng.choice(ends)
            head = rng.choice([b"", rng.choice(ends)]).ljust(border - before, b".")
            tail = b"." * rng.choice([0, 9])
            if border > 1000:
                head = (widening * 2).ljust(border - before, b".")[: border - before]
                tail = rng.choice([b"", widening.ljust(9000, b".")])
            lines += [head + pattern + tail, head + pattern[1:] + tail]
    assert_gives_what_grep_gives(start, [prefix + end for end in ends], lines)


TRIM = """
#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    uint32_t skipped = in.data[0] - '0';
    mr_forward_range(call, 0, skipped, in.size - skipped - 1);
    return MR_PASS;
}
"""


def test_a_piece_of_a_part_is_searched_to_its_ends_and_no_further(start):
    patterns = [b"ab", b"cdefg", b"hijklmnop"]
    lines = [
        b"%d" % skipped + b"." * before + pattern + b"." * after
        for pattern in patterns
        for skipped in range(1, 6)
        for before in [*range(max(skipped - 2, 0), skipped + 4), *range(250, 266)]
        for after in range(3)
    ]
    Path("patterns").write_bytes(join(patterns))
    Path("trim.c").write_text(TRIM)
    millrace = start(f"--stage custom:trim.c --stage match:patterns {SIFTING}")
    millrace.finish(join(lines))
    assert millrace.output == grep("patterns", join(line[int(line[:1]) : -1] for line in lines))


def test_a_million_patterns(start):
    """Patterns and ids are of one length, so a set tells what grep would take seconds to."""
    rng = random.Random(7)
    text = rng.randbytes(4_000_000).hex("\n", 4).encode()
    patterns = text.split()
    ids = rng.sample(patterns, 500) + rng.randbytes(2000).hex(" ", 4).encode().split()
    listed = set(ids).intersection(patterns)
    Path("patterns").write_bytes(text)
    millrace = start(f"--stage match:patterns {SIFTING}")
    millrace.finish(join(b"id=%s;" % each for each in ids))
    assert split(millrace.output) == [b"id=%s;" % each for each in ids if each in listed]


def test_a_hundred_thousand_patterns(start):
    rng = random.Random(5)
    patterns = [rng.randbytes(rng.randint(4, 10)).hex().encode() for _ in range(100_000)]
    lines = [b"id=%s;" % rng.choice(patterns)[rng.randint(0, 1) :] for _ in range(5000)]
    Path("patterns").write_bytes(join(patterns))
    millrace = start("--stage match:patterns")
    summary = millrace.finish(join(lines))
    assert millrace.output == grep("patterns", join(lines))
    assert min(summary["passed"], summary["filtered"]) > 2000


def test_a_chain_gives_what_piped_greps_give(start):
    text = join(words(random.Random(6), b"abcC", 5000, 0, 40))
    expected = text
    for name, patterns, flags in [
        ("1", b"ab\n", []),
        ("2", b"aaa\n", ["-v"]),
        ("3", b"cc\n", ["-i"]),
    ]:
        Path(name).write_bytes(patterns)
        expected = grep(name, expected, *flags)
    millrace = start("--stage match:1 --stage match:2,invert --stage match:3,nocase")
    assert millrace.finish(text)["passed"] > 100
    assert millrace.output == expected


def test_any_part_can_match_but_no_match_spans_two(start, peer):
    Path("patterns").write_bytes(b"needle\n")
    hay = b"." * 30000
    kept = [[b"needle", b"", b"x"], [b"", b"a needle"], [hay, hay + b"needle", hay], [b"needle"]]
    filtered = [[b"nee", b"dle"], [b"", b""], [hay + b"nee", b"dle" + hay], [b"nee", b"", b"dle"]]
    millrace = start("--in pull:ipc://in,bind --stage match:patterns --out push:ipc://out,bind")
    sender, receiver = peer(zmq.PUSH, connect="ipc://in"), peer(zmq.PULL, connect="ipc://out")
    for miss, hit in zip(filtered, kept, strict=True):
        sender.send_multipart(miss)
        sender.send_multipart(hit)
    assert [receiver.recv_multipart() for _ in kept] == kept
    assert millrace.finish(signal=SIGINT)["filtered"] == len(filtered)


CLEAN = "first\nnaïve café\n last \n"
SAVED_AS = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank-lines": ("\n" + CLEAN.replace("\n", "\n\n \t\n")).encode(),
    "no-final-newline": CLEAN[:-1].encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_pattern_file_means_the_same_however_it_was_saved(form):
    """The host reads the file, so one back end is enough."""
    Path("clean").write_bytes(CLEAN.encode())
    Path("saved").write_bytes(SAVED_AS[form])
    text = "the first\nno\n\na naïve café\nat last \nlast\n \t\n".encode()
    done = run("run", "--backend", "cpu", "--stage", "match:saved", text=text)
    assert (done.returncode, done.stdout) == (0, grep("clean", text))


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (b"", "", "no patterns; add allow_empty"),
        (codecs.BOM_UTF8 + b"\r\n \t\n", ",invert", "no patterns; add allow_empty"),
        (b"a\nb\0c\n", "", "line 2 has a NUL byte"),
        ("a\nnaïve\n".encode("latin-1"), ",nocase", "line 2 is not UTF-8"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(content, options, words):
    Path("patterns").write_bytes(content)
    done = run("run", "--backend", "cpu", "--stage", f"match:patterns{options}")
    assert done.returncode == 2 and words in done.stderr.decode()


def test_with_allow_empty_no_patterns_match_nothing(start):
    Path("patterns").write_bytes(b"\n")
    assert start("--stage match:patterns,allow_empty").finish(b"a\n\nb\n")["filtered"] == 3


def test_a_reload_takes_no_emptied_or_half_written_file(start):
    Path("deny").write_text("password\n")
    millrace = start("--stage match:deny,invert")
    Path("deny").write_text("")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("no patterns")
    with open("deny", "w") as file:
        print("token", file=file, flush=True)
        millrace.process.send_signal(SIGHUP)
        millrace.expect("still being written")
        asked = time.monotonic()
        millrace.process.send_signal(SIGHUP)
        print("password", file=file)
    if time.monotonic() - asked > 1:  # the reload waits for a writer, but not for one so slow
        millrace.process.send_signal(SIGHUP)
    millrace.expect("updated")
    millrace.finish(b"password=1\ntoken=2\nfine\n")
    assert millrace.output == b"fine\n"


@pytest.mark.parametrize("part", [1, -2])
def test_part_picks_the_one_to_search(start, peer, part):
    Path("patterns").write_bytes(b"needle\n")
    hay = b"." * 30000
    kept = [[b"", b"needle", b""], [hay, hay + b"needle", hay]]
    filtered = [[b"needle", b"", b"needle"], [hay + b"needle", b"", b"needle"]]
    stage = f"match:patterns,part={part}"
    millrace = start(f"--in pull:ipc://in,bind --stage {stage} --out push:ipc://out,bind")
    sender, receiver = peer(zmq.PUSH, connect="ipc://in"), peer(zmq.PULL, connect="ipc://out")
    for message in filtered + kept:
        sender.send_multipart(message)
    assert [receiver.recv_multipart() for _ in kept] == kept
    assert millrace.finish(signal=SIGINT)["filtered"] == len(filtered)


def simple_folding(text):
    """Where a letter's full folding is several letters, its simple one is its small form."""
    forms = ((c.casefold(), c.lower(), c) for c in text)
    return "".join(next(form for form in each if len(form) == 1) for each in forms)


@pytest.mark.parametrize("settings", ["", SIFTING])
def test_nocase_matches_the_simple_foldings_of_any_letters(start, settings):
    """Some of these letters fold to more bytes, and some to fewer."""
    rng = random.Random(8)
    families = ["σςΣ", "kK\u212a", "ßẞ", "\u023a\u2c65", "éÉ", "\U00010400\U00010428"]
    families += ["iI", "İ", "\u0131"]
    patterns = [rng.choices(families, k=5) for _ in range(20)]
    lines = []
    for i in range(300):
        planted = rng.choice(patterns)[: rng.choice([4, 5])] + rng.choices(families, k=2)
        edge = rng.randrange(20) if i % 10 else 3 * 8192 - rng.randrange(14)
        lines.append("." * edge + "".join(map(rng.choice, planted)))
    patterns = ["".join(map(rng.choice, each)) for each in patterns]
    Path("patterns").write_text("\n".join(patterns), "utf-8")
    folded = [simple_folding(pattern) for pattern in patterns]
    kept = [line for line in lines if any(map(simple_folding(line[-9:]).__contains__, folded))]
    assert 100 < len(kept) < 200
    millrace = start(f"--stage match:patterns,nocase {settings}")
    millrace.finish(join(line.encode() + b"\xc3" for line in lines))
    assert split(millrace.output) == [line.encode() + b"\xc3" for line in kept]


@pytest.mark.parametrize("settings", ["", SIFTING])
def test_a_pattern_longer_than_a_slice_is_told_from_its_near_misses(start, settings):
    run_of = b"a" * 100_000
    Path("patterns").write_bytes(run_of + b"b\n")
    kept = [b"a" * before + run_of + b"b" for before in (0, 1, 100_000, 100_001, 250_000)]
    millrace = start(f"--stage match:patterns {settings}")
    millrace.finish(join([run_of * 5, run_of[1:] + b"b" + run_of, *kept]))
    assert [len(line) for line in split(millrace.output)] == [len(line) for line in kept]
