"""Fills the folder that it is given with small, sound messages for fuzz_dectris to start from."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent / "../command"))
from test_dectris import array, image, v1, v1_image, v2

PIXELS = np.arange(6, dtype=np.uint16).reshape(2, 3)
TABLE = {"htype": "dpixelmask-1.0", "shape": [1, 1], "type": "uint32"}

MESSAGES = [
    v2("start", flatfield={"a": array(PIXELS, "lz4")}, user_data={1: [-1, 0.5, None, True, b"b"]}),
    image(0, data={"a": array(PIXELS), "b": array(PIXELS, "none")}),
    v2("end"),
    v1({"htype": "dheader-1.0", "series": 1, "header_detail": "all"}, {}, TABLE, b"mask", b"text"),
    v1_image(0, PIXELS, "bs16-lz4<", b"pixels", b"text"),
    v1({"htype": "dseries_end-1.0", "series": 1}),
]

for number, parts in enumerate(MESSAGES):
    Path(sys.argv[1], str(number)).write_bytes(b"\n--\n".join(parts))
