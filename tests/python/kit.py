"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

BACKEND = os.environ.get("MILLRACE_TEST_BACKEND", "cpu")
PATIENCE_S = 120
HERE = Path(__file__).parent
STAGES = HERE.parent / "stages"


def run_script(code, **options):
    """Runs `code` in another interpreter."""
    start = f"import millrace\nBACKEND = {BACKEND!r}\n"
    words = [sys.executable, "-c", start + textwrap.dedent(code)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S, **options)
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done


def numbered(count, size=8):
    return [b"%0*d" % (size, i) for i in range(count)]


def fill(writer, message):
    """Writes until the ring is full, and returns how many that took."""
    before = writer.accepted
    try:
        while True:
            writer.send(message, timeout=0)
    except TimeoutError:
        return writer.accepted - before
