"""What the libraries export, and that programs built against the baseline go on working."""

import re
import shutil

import abi
import pytest
from tools import declarations, dynamic, exports, output

DF_1_NODELETE = 8


@pytest.fixture(scope="module")
def symbols(libdir):
    return exports(libdir / "libmillrace.so.0")


def test_the_exports_are_the_headers_functions_and_all_have_versions(symbols, include):
    assert set(symbols) == set(declarations(include)), "see cmake/millrace.map"
    assert all(node.startswith("MILLRACE_") for node in symbols.values())


def test_the_static_library_takes_only_names_with_the_prefix(libdir):
    listing = output("nm", "-g", "--defined-only", libdir / "libmillrace.a")
    names = re.findall(r"^\w+ \w (\w+)$", listing, re.M)
    assert "mr_version" in names
    assert [name for name in names if not name.startswith(("mr_", "__"))] == []


def test_dlclose_cannot_unmap_the_library(libdir):
    [flags] = dynamic(libdir / "libmillrace.so.0", "FLAGS_1")
    assert int(flags, 16) & DF_1_NODELETE


def test_the_abi_keeps_to_the_baseline(symbols, include, libdir, tmp_path):
    [soname] = dynamic(libdir / "libmillrace.so", "SONAME")
    report = abi.breaks(abi.describe(include, symbols, soname, tmp_path), tmp_path)
    assert not report, report


def test_the_baseline_holds_no_path():
    assert not re.search("='[^']*/", abi.BASELINE.read_text())


GROWTH = (r"(struct mr_(options|counters) {.*?)\n};", r"\1 uint64_t later;\n};")
NEW_FUNCTION = (r"(?=MR_API int mr_writer_fd)", "MR_API int mr_later(void);\n")
NEW_ERROR = (r"(?=MR_EINVAL = )", "MR_ELATER = -99, ")
SWAP = (r"(uint32_t lease_us;)(.*?)(uint32_t idle_us;)", r"\3\2\1")

# The edits to the header, and a word of the report, or None if they break nothing.
CHANGES = {
    "additions": ([GROWTH, NEW_FUNCTION, NEW_ERROR], None),
    "function removed": ([(r"MR_API int mr_writer_fd.*?;", "")], "mr_writer_fd"),
    "signature": ([(r"(mr_writer_send\(.*?)size_t", r"\1uint32_t")], "mr_writer_send"),
    "enum value": ([("MR_EIO = -7", "MR_EIO = -70")], "MR_EIO"),
    "constant": ([("MR_OFF UINT32_MAX", "MR_OFF INT32_MAX")], "MR_OFF"),
    "field moved in a struct that grew": ([GROWTH, SWAP], "lease_us"),
    "field inserted": ([("(?=void \\*zmq_context;)", "void *early;")], "zmq_context"),
    "struct with no size grew": ([("(uint16_t status;.*?)\n};", r"\1 int x;\n};")], "mr_message"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_check_tells_breaks_from_additions(change, symbols, include, tmp_path):
    edits, word = CHANGES[change]
    edited = shutil.copytree(include, tmp_path / "include")
    header = edited / "millrace/millrace.h"
    for pattern, replacement in edits:
        text, count = re.subn(pattern, replacement, header.read_text(), flags=re.S)
        assert count, pattern
        header.write_text(text)
    exported = {name: symbols.get(name, "MILLRACE_LATER") for name in declarations(edited)}
    report = abi.breaks(abi.describe(edited, exported, "libmillrace.so.0", tmp_path), tmp_path)
    assert word in report if word else not report
