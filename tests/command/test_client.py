"""A kernel as a client, from the application's side: the example, and the header under NVRTC."""

import ctypes
import subprocess
import zlib
from pathlib import Path

import pytest

from harness import EXAMPLES, MILLRACE, PATIENCE_S

INCLUDE = (Path(__file__).parent / "../../include").resolve()

KERNEL = b"""
#include <millrace/client.h>
extern "C" __global__ void ask(mr_mailbox *mailbox, int *out)
{
    mr_answer answer;
    *out = mr_ask(mailbox, out, 4, 0, 1000, &answer) < 0 ? -1 : mr_answer_part(&answer, 0).data[0];
}
"""


def test_the_example_walks_the_same_chain_as_zlib(backend, monkeypatch):
    if backend != "cuda":
        pytest.skip("the example is a CUDA program")
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    text = b"millrace"
    for _ in range(1000):
        text = b"%08x" % zlib.adler32(text)
    command = [Path(MILLRACE).with_name("example_client"), EXAMPLES / "checksum.c"]
    assert subprocess.check_output(command, timeout=PATIENCE_S) == text + b" after 1000 steps\n"


@pytest.fixture
def nvrtc():
    if not INCLUDE.is_dir():
        pytest.skip("the headers are not at hand")
    try:
        return ctypes.CDLL("/usr/local/cuda/lib64/libnvrtc.so")
    except OSError:
        pytest.skip("no CUDA toolkit")


def test_the_header_compiles_with_no_c_library_as_under_cupy(nvrtc):
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    words = (ctypes.c_char_p * 2)(b"-arch=sm_75", b"-I" + bytes(INCLUDE))
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), KERNEL, b"ask.cu", 0, None, None) == 0
    result = nvrtc.nvrtcCompileProgram(program, len(words), words)
    nvrtc.nvrtcGetProgramLog(program, log)
    assert result == 0 and not log.value, log.value.decode()
