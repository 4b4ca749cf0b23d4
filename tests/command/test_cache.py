"""The cache of compiled stages never gives stale or damaged code, and an update never claims to."""

import os
import shutil
from pathlib import Path
from signal import SIGHUP

import pytest

from harness import MILLRACE, run

BODY = """
#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call)
{
    mr_rewrite(call, 1).data[0] = VALUE;
    return MR_PASS;
}
"""

# It is quick, says what a file has as its version, and runs a file of commands before it compiles.
COMPILER = """
[ "$1" = --version ] && exec cat version
case " $* " in *" -E "*) ;; *) echo >>compilations; [ ! -e meanwhile ] || . ./meanwhile ;; esac
exec cc "$@" -O0
"""


@pytest.fixture(autouse=True)
def compiler(scratch, monkeypatch):
    Path("compiler").write_text(COMPILER)
    Path("version").write_text("1.0")
    Path("compilations").touch()
    monkeypatch.setenv("CC", "sh compiler")


@pytest.fixture
def on_host(backend):
    if backend != "cpu":
        pytest.skip("this is about the host's compiler")


def compilations():
    return Path("compilations").read_text().count("\n")


def put_value(path, value):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#define VALUE '{value}'\n")


def attempt(backend, options=""):
    return run("run", "--backend", backend, "--stage", f"custom:stage.c{options}", text=b"x\n")


def value_of(backend, options=""):
    done = attempt(backend, options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


@pytest.mark.parametrize(
    ("head", "options"),
    [
        ('/* tuning */ #include \\\n "value.h"', ""),
        ("#define Q(x) #x\n#define NAME(x) Q(x)\n#include NAME(FROM)", ",define=FROM=value.h"),
    ],
    ids=["continued", "computed"],
)
def test_a_header_counts_however_it_is_named(backend, head, options):
    Path("stage.c").write_text(head + BODY)
    for value in "12":
        put_value("value.h", value)
        assert value_of(backend, options) == value


@pytest.mark.parametrize(
    ("name", "text"), [("CPATH", "elsewhere"), ("CC", "sh compiler -isystem elsewhere")]
)
def test_a_header_counts_wherever_the_compiler_finds_it(on_host, monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    Path("stage.c").write_text("#include <value.h>" + BODY)
    for value in "12":
        put_value("elsewhere/value.h", value)
        assert value_of("cpu") == value


def test_a_new_header_that_hides_the_old_one_is_taken(backend):
    Path("stage.c").write_text('#include "value.h"' + BODY)
    put_value("far/value.h", "1")
    assert value_of(backend, ",include=far") == "1"
    put_value("value.h", "2")
    assert value_of(backend, ",include=far") == "2"


def test_a_binary_table_that_the_assembler_embeds_counts(on_host):
    head = r"""#define TABLE "table.bin"
    __asm__(".pushsection .rodata\ntable: .incbin \"" TABLE "\"\n.popsection");
    extern const char table[] __attribute__((visibility("hidden")));
    #define VALUE table[3]"""
    Path("stage.c").write_text(head + BODY)
    for value in "12":
        Path("table.bin").write_bytes(b"\xff\xfe\0" + value.encode() + b"\xd8")
        assert value_of("cpu") == value


def test_only_a_new_compiler_compiles_the_same_source_again(on_host):
    Path("stage.c").write_text("#define VALUE '1'" + BODY)
    assert value_of("cpu") == value_of("cpu") == "1" and compilations() == 1
    Path("version").write_text("1.1")
    assert value_of("cpu") == "1" and compilations() == 2


def test_a_header_saved_during_a_compilation_does_not_get_the_old_key(on_host):
    Path("stage.c").write_text('#include "value.h"' + BODY)
    put_value("value.h", "1")
    put_value("next.h", "2")
    Path("meanwhile").write_text("mv next.h value.h; rm meanwhile")
    assert value_of("cpu") == "2"
    put_value("value.h", "1")
    assert value_of("cpu") == "1"


def test_what_is_damaged_in_the_cache_is_made_again(backend):
    Path("stage.c").write_text("#define VALUE '1'" + BODY)
    assert value_of(backend) == "1"
    (entry,) = Path("cache/stages").glob("*.*")
    whole = entry.read_bytes()
    for damaged in b"", whole[:5000], whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]:
        entry.write_bytes(damaged)
        done = attempt(backend)
        assert done.stdout == b"1\n" and b"was damaged" in done.stderr
    (header,) = Path("cache/stages").glob("source-*/include/millrace/stage.h")
    header.write_bytes(b"")
    done = attempt(backend)
    assert done.stdout == b"1\n" and b"was damaged" not in done.stderr


def test_a_module_that_is_cut_short_is_refused(backend):
    Path("cut.so").write_bytes(Path(MILLRACE).with_name("scramble_module.so").read_bytes()[:5000])
    done = run("run", "--backend", backend, "--stage", "custom:cut.so")
    assert done.returncode == 2 and b"cut short" in done.stderr


def test_warnings_are_shown_from_the_cache_too_and_a_clean_stage_has_none(backend):
    Path("stage.c").write_text("#define VALUE '1'" + BODY)
    assert b"warning" not in attempt(backend).stderr
    Path("stage.c").write_text("#define VALUE 305" + BODY)
    for _ in range(2):
        done = attempt(backend)
        assert done.stdout == b"1\n" and b"warning" in done.stderr and b"stage.c" in done.stderr


def test_an_update_is_refused_while_the_code_differs(start):
    Path("stage.c").write_text('#include "value.h"' + BODY)
    put_value("value.h", "1")
    millrace = start("--stage custom:stage.c")
    put_value("value.h", "2")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("new code takes a restart")
    assert "updated" not in millrace.notes
    put_value("value.h", "1")
    shutil.rmtree("cache")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("custom:stage.c: updated")
    millrace.finish(b"x\n")
    assert millrace.output == b"1\n"


def test_an_update_is_refused_while_the_source_does_not_compile(start):
    Path("stage.c").write_text("#define VALUE '1'" + BODY)
    millrace = start("--stage custom:stage.c")
    Path("stage.c").write_text("#error half written")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("the old version stays in force")
    assert "half written" in millrace.notes and "updated" not in millrace.notes


def test_an_update_needs_no_lasting_cache(start):
    Path("stage.c").write_text("#define VALUE '1'" + BODY)
    nowhere = {"MILLRACE_CACHE": "", "XDG_CACHE_HOME": "", "HOME": "", "TMPDIR": os.getcwd()}
    millrace = start("--stage custom:stage.c", env=nowhere)
    millrace.process.send_signal(SIGHUP)
    millrace.expect("custom:stage.c: updated")
    millrace.finish()
    assert not list(Path().glob("millrace-*"))


def test_an_update_is_refused_for_a_module_that_was_replaced(start):
    module = Path(MILLRACE).with_name("scramble_module.so").read_bytes()
    Path("stage.so").write_bytes(module)
    millrace = start("--stage custom:stage.so")
    Path("next.so").write_bytes(module + b"\0")
    Path("next.so").rename("stage.so")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("new code takes a restart")
    os.remove("stage.so")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("custom:stage.so: updated")
    millrace.finish()
