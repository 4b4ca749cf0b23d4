"""Writes band.cu8, as an RTL-SDR would record three FM stations at 2.048 MS/s.

python3 synthesise.py [SECONDS]
"""

import sys

import numpy as np

RATE = 2_048_000
DEVIATION = 75e3

seconds = np.arange(int(RATE * float(sys.argv[1] if sys.argv[1:] else 1))) / RATE
stations = {  # Hz from the middle of the band, and what each plays
    -600e3: 0.8 * np.sin(2 * np.pi * 440 * seconds),
    300e3: 0.5 * np.sin(2 * np.pi * 1000 * seconds) + 0.1 * np.sin(2 * np.pi * 19e3 * seconds),
    700e3: np.sin(2 * np.pi * 3 * seconds) * np.sin(2 * np.pi * 2500 * seconds),
}
band = 0.02 * np.random.default_rng(1).standard_normal(2 * len(seconds)).view(complex)
for carrier, sound in stations.items():
    band += 0.25 * np.exp(2j * np.pi * np.cumsum(carrier + DEVIATION * sound) / RATE)
np.rint(127.5 + 128 * band.view(float)).astype(np.uint8).tofile("band.cu8")
