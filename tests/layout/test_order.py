"""Each folder uses only those that order.py allows it. MILLRACE_BUILD names a finished build."""

import json
import os
import subprocess
from pathlib import Path

import order
import pytest
from order import Violation

ROOT = Path(__file__).resolve().parents[2]


def assert_none(violations):
    assert not violations, "\n".join(sorted(map(str, violations)))


@pytest.fixture(scope="module")
def build():
    return Path(os.environ["MILLRACE_BUILD"]).resolve()


def test_every_folder_has_a_place_in_the_order():
    assert order.unplaced_folders(ROOT) == set()


def test_includes_keep_to_the_order():
    assert_none(order.bad_includes(ROOT))


def test_symbols_keep_to_the_order(build):
    folders = {order.folder_of(source) for source, _ in order.objects(ROOT, build)}
    assert folders >= {*order.CORE[1:], "transport", "ingress", "egress", "runtime/pipeline", "cli"}
    assert_none(order.bad_symbols(ROOT, build))


def test_only_its_own_folder_sees_the_pipeline():
    assert_none(order.bad_pipeline_uses(ROOT))


# ---- Planted violations ----


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def compile_all(root):
    build = root / "build"
    (build / "CMakeFiles").mkdir(parents=True)
    entries = []
    for number, source in enumerate(sorted(root.rglob("*.c"))):
        command = f"cc -o CMakeFiles/{number}.o -c '{source}'"
        subprocess.run(command, shell=True, cwd=build, check=True)
        entries.append({"directory": str(build), "command": command, "file": str(source)})
    (build / "compile_commands.json").write_text(json.dumps(entries))
    return build


@pytest.mark.parametrize(
    ("user", "owner", "name", "is_allowed"),
    [
        ("runtime/launch", "runtime/queue", "mr_private", True),
        ("runtime/queue", "runtime/launch", "mr_private", False),
        ("runtime/queue", "runtime/pipeline", "mr_public", False),
        ("ingress", "runtime/queue", "mr_public", True),
        ("ingress", "runtime/queue", "mr_private", False),
        ("egress", "ingress", "mr_private", False),
        ("cli", "runtime/pipeline", "mr_public", True),
        ("cli", "runtime/base", "mr_private", False),
    ],
)
def test_a_call_with_no_include_is_judged(tmp_path, user, owner, name, is_allowed):
    files = {
        "include/millrace/millrace.h": "MR_API void mr_public(void);\n",
        f"{owner}/callee.c": f"void {name}(void) {{}}\n",
        f"{user}/caller.c": f"void {name}(void);\nvoid caller(void) {{ {name}(); }}\n",
    }
    plant(tmp_path, files)
    expected = set() if is_allowed else {Violation(f"{user}/caller.c", name, owner)}
    assert order.bad_symbols(tmp_path, compile_all(tmp_path)) == expected


@pytest.mark.parametrize(
    ("user", "include", "header"),
    [
        ("runtime/backend/cuda/a.c", "<runtime/stage/b.h>", "runtime/stage/b.h"),
        ("runtime/base/a.h", '"../queue/b.h"', "runtime/queue/b.h"),
        ("kernels/stages/x/a.c", '"../../b.h"', "kernels/b.h"),
        ("include/millrace/a.h", "<kernels/b.h>", "kernels/b.h"),
        ("bench/a.cu", '"runtime/base/b.h"', "runtime/base/b.h"),
        ("cli/a.c", "<tests/b.h>", "tests/b.h"),
    ],
)
def test_a_planted_include_is_caught(tmp_path, user, include, header):
    plant(tmp_path, {user: f"#include <stdio.h>\n# include {include}\n", header: ""})
    assert order.bad_includes(tmp_path) == {Violation(user, header, str(Path(header).parent))}


def test_a_planted_pipeline_and_a_new_folder_are_caught(tmp_path):
    files = {
        "runtime/queue/a.h": "struct mr_queue { mr_pipeline *pipeline; };",
        "runtime/queue/b.h": "/* Knows no mr_pipeline. */",
        "cli/a.c": "struct mr_pipeline { int run; };",
        "cli/b.c": "mr_pipeline *pipeline;",
        "runtime/new/a.c": "",
    }
    plant(tmp_path, files)
    users = {each.user for each in order.bad_pipeline_uses(tmp_path)}
    assert users == {"runtime/queue/a.h", "cli/a.c"}
    assert order.unplaced_folders(tmp_path) == {"runtime/new"}
