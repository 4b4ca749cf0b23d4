"""The help, and completion in bash."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import MILLRACE, run

COMPLETION = Path(__file__).parent / "../../cli/completion.bash"
FLAGS = {"Sources": "--in", "Stages": "--stage", "Sinks": "--out", "Servers": "--serve"}


def text_of(*arguments):
    done = run(*arguments)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def test_the_help_fits_two_screens():
    lines = text_of("--help").splitlines()
    assert len(lines) <= 56 and max(map(len, lines)) <= 80


def test_each_kind_explains_each_of_its_options_and_no_other():
    count = 0
    for group in text_of("list").split("\n\n"):
        flag = FLAGS[group.split()[0]]
        for kind, argument, details in re.findall(r"^  (\w+):(\w*).*((?:\n   .*)*)", group, re.M):
            page = text_of("help", kind)
            entry = re.search(rf"^{flag} {kind}\b.*\n(?:(?:  .*)?\n)+", page, re.M)[0]
            shared = "".join(re.findall(r"^- .*\n", page, re.M))
            listed = re.findall(r"(?:options:|,) (\w+)(?=,|$)", details)
            declared = re.findall(r"^ +(\w+) ", details, re.M)
            options = set(listed if "options:" in details else declared) - {argument}
            assert options <= explained_in(entry + shared), kind
            assert explained_in(entry) <= options | {"part", "checked"}, kind
            assert re.search(rf"Example: --\w+ '?{kind}\b", entry), kind
            assert max(map(len, page.splitlines())) <= 80 and "*" not in page, kind
            count += 1
    assert count > 25


def explained_in(text):
    names = re.findall(r"^ *- (.*?): ", text, re.M)
    return {re.match(r"\w+", name)[0] for each in names for name in each.split(", ")}


def test_help_takes_a_whole_spec_and_refuses_an_unknown_kind():
    assert text_of("help", "match:patterns.txt,invert") == text_of("help", "match")
    done = run("help", "matc")
    assert done.returncode == 2 and b"no kind 'matc'" in done.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ch", "check"),
        ("run --st", "--stage --stop-timeout"),
        ("run --in pu", "pull:"),
        ("run --in lines:x --out pu", "push: pub:"),
        ("run --stage flo", "flows"),
        ("run --stage match:a.txt,inv", "a.txt,invert"),
        ("run --in pull:tcp://host:1,hwm=3,cu", "3,curve_allow= 3,curve_key= 3,curve_server="),
        ("run --stage match:a", ""),
    ],
)
def test_bash_completes(line, words):
    if not COMPLETION.exists():
        pytest.skip("the script is not here")
    script = (
        'source "$1"; COMP_LINE=$3; COMP_POINT=${#3}; _millrace "$2"; echo -n "${COMPREPLY[*]}"'
    )
    command = ["bash", "-c", script, "bash", COMPLETION, MILLRACE, f"millrace {line}"]
    assert subprocess.check_output(command, text=True) == words
