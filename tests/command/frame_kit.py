"""A detector's frames, compressed by liblz4 and tagged as include/millrace/frame.h describes."""

import ctypes
import struct
from pathlib import Path

import numpy as np

import recordings

START, END = 0x7553E71E << 32, 0x7653E71E << 32
ENCODINGS = ["none", "bslz4", "lz4"]


def lz4(data):
    out = ctypes.create_string_buffer(len(data) + len(data) // 255 + 16)
    size = ctypes.CDLL("liblz4.so.1").LZ4_compress_default(data, out, len(data), len(out))
    return out.raw[:size]


def chunk(size, block_bytes, blocks):
    sized = (struct.pack(">I", len(block)) + block for block in blocks)
    return struct.pack(">QI", size, block_bytes) + b"".join(sized)


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def shuffle(block, pixel_bytes):
    pixels = np.frombuffer(block, np.uint8).reshape(-1, pixel_bytes)
    bits = np.unpackbits(pixels, axis=1, bitorder="little")
    return np.packbits(bits.T, axis=1, bitorder="little").tobytes()


def bslz4(pixels, block_bytes=8192):
    data, whole = pixels.tobytes(), pixels.size // 8 * 8 * pixels.itemsize
    blocks = [lz4(shuffle(each, pixels.itemsize)) for each in pieces(data[:whole], block_bytes)]
    return chunk(len(data), block_bytes, blocks) + data[whole:]


def framed_lz4(pixels, block_bytes=1 << 30):
    blocks = [min(each, lz4(each), key=len) for each in pieces(pixels.tobytes(), block_bytes)]
    return chunk(pixels.nbytes, block_bytes, blocks)


def tag_of(pixels, encoding):
    high = (0x70 | ENCODINGS.index(encoding)) << 24 | (0x20 | pixels.itemsize) << 16
    return (high | pixels.shape[1]) << 32 | pixels.nbytes


def frame(pixels, encoding="none", data=None):
    if data is None:
        data = {"none": np.ndarray.tobytes, "bslz4": bslz4, "lz4": framed_lz4}[encoding](pixels)
    return recordings.Message([b'{"type":"image"}', data], 1, tag_of(pixels, encoding))


def series(frames):
    start = recordings.Message([b'{"type":"start"}', b"a mask", b""], 1, START)
    return [start, *frames, recordings.Message([b'{"type":"end"}', b""], 1, END)]


def save(messages, path="in.rec"):
    Path(path).write_bytes(recordings.encode(messages))


def load(path="out.rec"):
    return recordings.decode(Path(path).read_bytes())


def picture(seed, shape, dtype=np.uint16):
    """Faint counts, a blank band, and a few pixels that are invalid or use every bit."""
    random, most = np.random.default_rng(seed), np.iinfo(dtype).max
    pixels = random.poisson(0.4, shape).astype(dtype)
    pixels[shape[0] // 2 : shape[0] * 3 // 4] = 0
    few = pixels.size // 300 + 1
    pixels.flat[random.integers(pixels.size, size=few)] = random.integers(most, size=few)
    pixels.flat[random.integers(pixels.size, size=few)] = most
    return pixels


def profile(pixels, bins):
    """Exact while a sum is under 2^53."""
    counted = (bins >= 0) & (pixels != np.iinfo(pixels.dtype).max)
    sums = np.bincount(bins[counted], pixels[counted], bins.max() + 1)
    sizes = np.bincount(bins[counted], minlength=len(sums))
    return (sums / np.maximum(sizes, 1)).astype(np.float32)
