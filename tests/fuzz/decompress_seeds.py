"""Fills the folder that it is given with small, sound frames for fuzz_decompress to start from."""

import struct
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent / "../command"))
import frame_kit as kit

for log, dtype in enumerate(("u1", "u2", "u4")):
    pictures = [kit.picture(1, (5, 21), dtype), np.resize(np.arange(3, dtype=dtype), (200, 201))]
    for number, pixels in enumerate(pictures):
        forms = [
            (1, kit.bslz4(pixels, 8192 if number else 64)),
            (2, kit.framed_lz4(pixels, 50000 if number else 40)),
            (2, kit.lz4(pixels.tobytes())),
        ]
        for form, (encoding, data) in enumerate(forms):
            prefix = struct.pack("<BH", 3 * encoding + log, pixels.size - 1)
            Path(sys.argv[1], f"{dtype}-{number}-{form}").write_bytes(prefix + data)
