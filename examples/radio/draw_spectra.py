"""Draws the rows of `spectrum:1024,average=16,shift,db` at 2.048 MS/s, as in the manual.

python3 draw_spectra.py spectra.npy radio.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

RATE = 2_048_000
AVERAGE = 16

spectra = np.load(sys.argv[1])
extent = (-RATE / 2e3, RATE / 2e3, spectra.size * AVERAGE / RATE, 0)
figure, axes = plt.subplots(figsize=(7, 2.6), dpi=100, layout="constrained")
colours = plt.get_cmap("viridis", 10)  # few colours keep the file small
image = axes.imshow(
    spectra, colours, aspect="auto", interpolation="nearest", vmin=-65, vmax=-15, extent=extent
)
axes.set(xlabel="kHz from the middle of the band", ylabel="seconds")
figure.colorbar(image, label="dB")
figure.savefig(sys.argv[2])
