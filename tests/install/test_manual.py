"""The installed manual pages name all that the command and the library offer."""

import re

import pytest
from tools import cached, exports, host_text, output


@pytest.fixture
def read(prefix):
    assert not cached("MILLRACE_SCDOC").endswith("NOTFOUND"), "install scdoc, and build again"

    def read(name):
        """The page's text, without its fonts and escapes."""
        roff = (prefix / f"share/man/man{name[-1]}" / name).read_text()
        return re.sub(r"\\f.|\\&|\\(?=-)", "", roff)

    return read


def test_the_commands_page_has_the_flags_and_defaults_of_the_help(prefix, read):
    help_text, page = output(prefix / "bin/millrace", "--help"), read("millrace.1")
    assert set(re.findall(r"--\w[\w-]*", page)) == set(re.findall(r"--\w[\w-]*", help_text))
    defaults = re.findall(r"^  (--[\w-]+) .*(\(.*\))$", help_text, re.M)
    assert defaults
    for flag, default in defaults:
        assert re.search(rf"^{flag} .*\n\.RS.*\n.*{re.escape(default)}", page, re.M), flag


def test_the_specs_page_has_the_examples_of_the_help(prefix, read):
    example = re.search(r"Example: .*", output(prefix / "bin/millrace", "help", "match"))[0]
    assert example in read("millrace-spec.7")


def test_the_librarys_page_has_every_function_and_error(libdir, include, read):
    page, functions = read("libmillrace.3"), exports(libdir / "libmillrace.so")
    assert set(re.findall(r"(mr_\w+)\(\)", page)) == set(functions)
    assert set(re.findall(r"MR_E\w+", page)) == set(
        re.findall(r"(MR_E\w+) = -", host_text(include))
    )
    assert {read(f"{name}.3") for name in functions} == {".so man3/libmillrace.3\n"}


def test_the_stage_reference_names_every_call(prefix, include):
    headers = "".join(
        (include / f"millrace/{name}.h").read_text()
        for name in ("stage", "tasks", "complex", "fft")
    )
    calls = set(re.findall(r"^(?:MR_FN [^(;]*?|#define )\b(mr_\w+)\(", headers, re.M))
    (page,) = prefix.glob("share/doc/*/docs/reference/stage-calls.md")
    assert len(calls) > 60
    assert calls - set(re.findall(r"mr_\w+", page.read_text())) == set()


def test_the_examples_that_the_manual_links_to_are_installed(prefix):
    (docs,) = prefix.glob("share/doc/*/docs")
    links = [
        page.parent / link
        for page in docs.rglob("*.md")
        for link in re.findall(r"\]\(([./]+examples[^)#]*)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
