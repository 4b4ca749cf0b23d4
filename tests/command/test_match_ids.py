"""match:FILE,ids, against a plain search in Python."""

import codecs
import random
from pathlib import Path
from signal import SIGHUP

import pytest

from harness import join, run
from recordings import Message, decode, encode

SIFTING = "--cpu-width 2"  # a group of one thread does without the sieve


def ids_of(patterns, parts, fold=bytes):
    parts = [fold(part) for part in parts]
    found = (
        b"%d" % number
        for number, pattern in enumerate(patterns, 1)
        if pattern and any(fold(pattern) in part for part in parts)
    )
    return b",".join(found)


def through(start, patterns, messages, arguments, status=0):
    """Gives the parts of each output, and the run."""
    Path("rules").write_bytes(join(patterns))
    Path("in").write_bytes(encode([Message(parts, 1, 0) for parts in messages]))
    millrace = start(f"--in record:in --stage match:rules,ids{arguments} --out record:out")
    millrace.wait(status)
    return [each.parts for each in decode(Path("out").read_bytes())], millrace


def labelled(patterns, messages, fold=bytes, part_count=None):
    outputs = [[ids_of(patterns, parts[:part_count], fold), *parts] for parts in messages]
    return [each for each in outputs if each[0]]


def word(rng, alphabet, shortest, longest):
    return bytes(rng.choices(alphabet, k=rng.randint(shortest, longest)))


@pytest.mark.parametrize(
    ("seed", "options", "settings"),
    [
        (1, "", ""),
        (2, "", SIFTING),
        (3, ",nocase", "--ring 4KiB --lease 200us"),
        (4, ",nocase", "--cpu-width 8 --blocks 3"),
        (5, ",part=0", "--blocks 3 --lease 1ms"),
    ],
)
def test_random_messages_get_the_ids_that_a_plain_search_finds(start, seed, options, settings):
    """A tiny alphabet makes patterns overlap, repeat and lie inside one another."""
    rng = random.Random(seed)
    alphabet = b"abAB" if "nocase" in options else b"ab\xe9"
    patterns = [word(rng, alphabet, 2, 11) for _ in range(90)] + [b""] * 20
    patterns += rng.sample(patterns, 10)
    rng.shuffle(patterns)

    def part(is_long):
        if not is_long:
            return word(rng, alphabet + b"\0", 0, rng.choice([2, 12, 300]))
        text = b""
        for border in (256, 768, 8192, 16384, 24576):
            pattern = rng.choice(patterns)
            text = text.ljust(border - rng.randint(0, len(pattern)), b".") + pattern
        return text

    count = {"": 300, SIFTING: 80}.get(settings, 20 if "width" in settings else 200)
    messages = [[part(i % 10 == 0) for _ in range(rng.randint(1, 3))] for i in range(count)]
    messages += [[b""], [b"." * 20000]]
    fold = bytes.lower if "nocase" in options else bytes
    expected = labelled(patterns, messages, fold, 1 if "part" in options else None)
    assert len(messages) / 3 < len(expected) < len(messages)
    assert through(start, patterns, messages, f"{options} {settings}")[0] == expected


def test_nocase_lists_letters_beyond_ascii_whose_foldings_change_size(start):
    rng = random.Random(6)
    letters = "\u03c3ςΣkK\u212a\u023a\u2c65"

    def text(shortest, longest):
        return "".join(rng.choices(letters, k=rng.randint(shortest, longest))).encode()

    patterns = [text(1, 5) for _ in range(60)]
    messages = [[b"." * (i % 8 == 0) * 16370 + text(0, 12)] for i in range(60)]
    expected = labelled(patterns, messages, lambda each: each.decode().casefold())
    assert through(start, patterns, messages, f",nocase {SIFTING}")[0] == expected


TEXT = "\nfirst\n \t\ncafé\n\nfirst\nlast"
SAVED_AS = {
    "crlf-and-bom": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_ids_are_the_line_numbers_that_an_editor_shows(start, form):
    Path("rules").write_bytes(SAVED_AS[form])
    millrace = start("--stage match:rules,ids --out lines:-,part=0")
    millrace.finish("last café\nnone \t\nfirst\n".encode())
    assert millrace.output == b"4,7\n2,6\n"


def test_thousands_of_ids_fit_by_default(start):
    patterns = [b"%d" % i for i in range(1, 20001)] + [b"a" * size for size in range(1, 301)]
    messages = [[b" ".join(patterns[19999::-1])], [b"a" * 50000]]
    outputs, _ = through(start, patterns, messages, " --blocks 3")
    lists = [[int(each) for each in parts[0].split(b",")] for parts in outputs]
    assert lists == [list(range(1, 20001)), list(range(20001, 20301))]


@pytest.mark.parametrize("settings", ["", "--cpu-width 4 --blocks 3"])
def test_a_message_has_all_its_ids_or_fails(start, settings):
    """The file is long beside room=, so ids contend for cells. The last two have too many."""
    rng = random.Random(7)
    patterns = [b"<%d>" % i for i in range(1, 5001)] + [b"z"] * 100
    messages = []
    for i in range(24):
        near = rng.choice([range(5000), range(400), range(4600, 5000)])
        gap = b"." * (3000 if i % 4 == 0 else 0)
        messages.append([gap.join(patterns[each] for each in rng.sample(near, 8))])
    crowded = [[b"".join(patterns[:5000:40])], [b"z"]]
    arguments = f",room=8 --dead-letter record:dead {settings}"
    outputs, millrace = through(start, patterns, messages + crowded, arguments, status=1)
    assert outputs == labelled(patterns, messages)
    assert [each.parts for each in decode(Path("dead").read_bytes())] == crowded
    assert "it holds over 8 patterns, and their ids do not fit; raise room=" in millrace.notes


def test_an_update_may_bring_a_far_longer_file(start):
    Path("rules").write_text("one\n")
    millrace = start("--stage match:rules,ids --out lines:-,part=0")
    Path("rules").write_text("two\n" + "\n" * 99_998 + "one\n")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("updated")
    millrace.finish(b"one two\n")
    assert millrace.output == b"1,100000\n"


def test_a_later_match_searches_ids_only_if_asked(start):
    Path("rules").write_text("a\nb\n")
    Path("digits").write_text("2\n")
    stages = "--stage match:rules,ids --branch match:digits --out lines:text"
    Path("in").write_text("a\na2\nb\n")
    millrace = start(f"--in lines:in {stages} --branch match:digits,part=0 --out lines:ids")
    millrace.wait(outputs=1)
    assert (Path("text").read_text(), Path("ids").read_text()) == ("a2\n", "b\n")


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("match:rules,ids,invert", b"remove one of them"),
        ("match:rules,ids,room=0", b"room: 0 is not from 1"),
        ("match_ids:rules", b"unknown stage"),
    ],
)
def test_what_makes_no_sense_is_refused(spec, words):
    Path("rules").write_text("a\n")
    done = run("run", "--backend", "cpu", "--stage", spec)
    assert done.returncode == 2 and words in done.stderr
