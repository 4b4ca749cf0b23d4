"""Asks a Millrace server to score each row of a .npy file, and saves the answers.

The server is `millrace run --serve router:ENDPOINT,bind,status --stage model:FILE`.
"""

import argparse
import sys

import numpy as np
import zmq
from numpy.typing import NDArray

TIMEOUT_S = 30


def score(server: zmq.Socket[bytes], row: NDArray[np.generic]) -> NDArray[np.float32]:
    server.send(row.astype("float32").tobytes())
    status, *parts = server.recv_multipart()
    if status != b"passed":
        raise RuntimeError(f"the server answered {status!r}; its log has the reason")
    return np.frombuffer(parts[-1], "float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoint", help="such as tcp://127.0.0.1:5555")
    parser.add_argument("rows", help="a .npy file to read")
    parser.add_argument("scores", help="a .npy file to write")
    arguments = parser.parse_args()

    with zmq.Context() as context, context.socket(zmq.REQ) as server:
        server.rcvtimeo, server.linger = TIMEOUT_S * 1000, 0
        server.connect(arguments.endpoint)
        try:
            scores = [score(server, row) for row in np.atleast_2d(np.load(arguments.rows))]
        except zmq.Again:
            sys.exit(f"{arguments.endpoint} has not answered in {TIMEOUT_S} s")
        except (OSError, RuntimeError) as error:
            sys.exit(str(error))
    np.save(arguments.scores, scores)


if __name__ == "__main__":
    main()
