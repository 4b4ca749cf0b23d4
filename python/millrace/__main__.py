"""Becomes the millrace command, which is shipped beside this file."""

import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, and that would outlive the exec.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    command = os.path.join(os.path.dirname(__file__), "bin", "millrace")
    os.execv(command, ["millrace", *sys.argv[1:]])


if __name__ == "__main__":
    main()
