"""A stage that is built with `debug`, under gdb or cuda-gdb."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import MILLRACE, PATIENCE_S, shared_stage
from wrong_stages import CRASH, line_of

REVERSE = """#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_rewrite(call, in.size);
    for (uint32_t i = mr_lane(call); i < out.size; i += mr_width(call))
        out.data[i] = in.data[in.size - 1 - i];
    return MR_PASS;
}
"""


@pytest.fixture
def debug(backend):
    """Gives the debugger its commands on a run of the stage, and returns what it printed."""
    name = "cuda-gdb" if backend == "cuda" else "gdb"
    program = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
    if not program or b"san_init" in Path(MILLRACE).read_bytes():
        pytest.skip(f"this needs {name}, and a build with no sanitizer")

    def session(commands, *arguments):
        words = [program, "-nx", "-batch", "-iex", "set debuginfod enabled off"]
        words += [f"--eval-command={command}" for command in commands]
        return subprocess.run(
            [*words, "--args", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_S,
        ).stdout

    if "exited normally" not in session(["run"], "true"):
        pytest.skip(f"{name} may not trace a program here")

    def debug(stage, text, *commands):
        Path("in").write_text(text)
        run = ["run", "--backend", backend, "--in", "lines:in", "--out", "lines:out"]
        return session(commands, MILLRACE, *run, "--stage", f"{stage},debug")

    return debug


def test_a_stage_stops_at_a_breakpoint_shows_its_variables_and_goes_on(debug):
    stop = ["set breakpoint pending on", "break mr_stage_run", "run"]
    look = ["delete", "next", "print in.size", "continue"]
    printed = debug(shared_stage("reverse.c", REVERSE), "stressed\n", *stop, *look)
    assert re.search(r"Breakpoint 1.*mr_stage_run.*reverse\.c:4", printed, re.DOTALL), printed
    assert "$1 = 8\n" in printed and "exited normally" in printed, printed
    assert Path("out").read_text() == "desserts\n"


def test_gdb_stops_at_the_line_that_crashes(debug, backend):
    if backend != "cpu":
        pytest.skip("this is about the cpu back end")
    printed = debug(shared_stage("crash.c", "#define GROUP MR_WARP" + CRASH), "!\n", "run")
    assert f"crash.c:{line_of(CRASH, 'access')}" in printed, printed
