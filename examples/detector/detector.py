"""A stand-in for a DECTRIS detector: it sends one series in Stream V2, and then leaves.

    pip install bitshuffle cbor2 pyzmq
    python3 detector.py tcp://127.0.0.1:31001 [IMAGES]

Every image has a faint background. In two of three, the beam also hits a powder, whose rings
shrink as the series goes on.
"""

# mypy: disable-error-code="import-untyped,import-not-found"
import struct
import sys

import bitshuffle
import cbor2
import numpy as np
import numpy.typing as npt
import zmq

Image = npt.NDArray[np.uint16]

HEIGHT, WIDTH = 514, 1030
BLOCK_BYTES = 8192
INVALID = 0xFFFF
RADII = np.hypot(*np.ogrid[-257 : HEIGHT - 257, -400 : WIDTH - 400])


def expose(number: int, count: int) -> Image:
    light = 0.2 + 2 * np.exp(-RADII / 150)
    if number % 3:
        for radius, height in ((110, 40), (180, 25), (300, 12), (420, 6)):
            light += height * np.exp(-(((RADII - radius * (1 - 0.1 * number / count)) / 4) ** 2))
    pixels: Image = np.random.default_rng(number).poisson(light).astype(np.uint16)
    pixels[:, 513:517] = INVALID  # the gap between two chips
    return pixels


def encode(pixels: Image) -> cbor2.CBORTag:
    """A shaped array of u16, whose bytes are compressed."""
    header = struct.pack(">QI", pixels.nbytes, BLOCK_BYTES)
    blocks = bitshuffle.compress_lz4(pixels, BLOCK_BYTES // pixels.itemsize).tobytes()
    compressed = cbor2.CBORTag(56500, ["bslz4", pixels.itemsize, header + blocks])
    return cbor2.CBORTag(40, [pixels.shape, cbor2.CBORTag(69, compressed)])


def main(endpoint: str, count: int) -> None:
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.bind(endpoint)

        def send(kind: str, **fields: object) -> None:
            socket.send(cbor2.dumps(cbor2.CBORTag(55799, {"type": kind, "series_id": 1, **fields})))

        send("start", number_of_images=count, image_size_x=WIDTH, image_size_y=HEIGHT)
        for number in range(count):
            send("image", image_id=number, data={"threshold_1": encode(expose(number, count))})
        send("end")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 90)
