"""Mistakes in a user's stage that would corrupt memory are refused at the start, by name."""

from pathlib import Path

import pytest

from harness import run

STEP = "MR_FN int mr_stage_step(struct mr_call *call) { return MR_PASS; }"
KEY = "MR_FN uint64_t mr_stage_key(struct mr_call *call) { return 0; }"
SET_UP = """
#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    setup->bound.scratch_bytes = 8 * (options->omit != 0);
    setup->workspace_bytes = 8 * (options->omit != 1);
    setup->shared_state_bytes = 8 * (options->omit != 2);
    setup->source_state_bytes = 8 * (options->omit != 3);
    return 0;
}
#endif
"""


def save(settings=(), statements="", hooks=""):
    Path("stage.c").write_text(
        "".join(f"#define MR_STAGE_{setting}\n" for setting in settings)
        + f"#include <millrace/stage.h>\n{hooks}\n"
        + f"MR_FN int mr_stage_run(struct mr_call *call) {{ {statements} return MR_PASS; }}\n"
    )


def attempt(backend, options=""):
    return run("run", "--backend", backend, "--stage", f"custom:stage.c{options}", text=b"x\n")


def assert_refused(backend, words, options=""):
    done = attempt(backend, options)
    assert done.returncode == 2 and words in done.stderr.decode(), done.stderr.decode()


def use(kind):
    return f"*(char *)mr_{kind}(call) = 1;"


@pytest.mark.parametrize(
    ("kind", "settings", "hooks", "lacking"),
    [
        ("scratch", [], "", "MR_STAGE_SCRATCH_BYTES"),
        ("scratch", ["SCRATCH_BYTES 0"], "", "MR_STAGE_SCRATCH_BYTES"),
        ("workspace", ["SCRATCH_BYTES 8"], "", "MR_STAGE_WORKSPACE_BYTES"),
        ("shared_state", [], "", "MR_STAGE_SHARED_STATE_BYTES"),
        ("source_state", ["STEP"], STEP, "MR_STAGE_SOURCE_STATE_BYTES"),
        ("source_state", [], "", "MR_STAGE_STEP"),
        ("key_state", ["KEYS 8"], KEY, "MR_STAGE_KEY_STATE_BYTES"),
        ("key_state", ["KEY_STATE_BYTES 8"], "", "MR_STAGE_KEYS"),
    ],
    ids=range(8),
)
def test_memory_that_was_never_declared_does_not_compile(backend, kind, settings, hooks, lacking):
    save(settings, use(kind), hooks)
    assert_refused(backend, f"mr_{kind}() needs {lacking}")


def test_a_set_up_may_give_the_sizes_but_has_to(backend):
    kinds = ["scratch", "workspace", "shared_state", "source_state"]
    settings = ["SETUP", "STEP", 'OPTIONS(X) X(int, omit, "-1", "which size to leave at 0")']
    save(settings, 2 * "".join(map(use, kinds)), STEP + SET_UP)
    done = attempt(backend)
    assert done.stdout == b"x\n" and b"warning" not in done.stderr, done.stderr.decode()
    for index, kind in enumerate(kinds):
        assert_refused(backend, f"it calls mr_{kind}(), but its set-up", f",omit={index}")


def test_source_state_needs_a_step(backend):
    save(["SOURCE_STATE_BYTES 8"])
    assert_refused(backend, "MR_STAGE_SOURCE_STATE_BYTES needs MR_STAGE_STEP")


def test_there_may_be_32_options_and_no_more(backend):
    def options(count):
        return ["OPTIONS(X) " + " ".join(f'X(int, o{i}, "0", "")' for i in range(count))]

    save(options(32), "if (mr_option(call, o31) != 7) return MR_FILTER;")
    assert attempt(backend, ",o31=7").stdout == b"x\n"
    save(options(33))
    assert_refused(backend, "limit of 32 options")


@pytest.mark.parametrize("text", ["@options", "-MD", "1ST=1", "=1", "A B", "F(x)=x", "é"])
def test_a_definition_is_named_by_an_identifier(backend, text):
    save()
    assert_refused(backend, "is not an identifier", f",define={text}")


def test_a_definition_is_one_line(backend):
    save()
    assert_refused(backend, "more than one line", ",define=A=1\n#define B")


def test_an_error_is_shown_after_any_number_of_warnings(backend):
    save(hooks="#warning of no interest\n" * 100, statements="misspelt = 1;")
    assert_refused(backend, "misspelt")


def test_a_source_in_utf16_is_told_to_be_saved_as_utf8(backend):
    save()
    Path("stage.c").write_text(Path("stage.c").read_text(), "utf-16")
    assert_refused(backend, "save it as UTF-8")
