"""Writes the taps of the FM receiver, channel.txt and audio.txt, in the current folder."""

import numpy as np
from scipy.signal import firwin, firwin2  # type: ignore[import-untyped]

RATE = 2_048_000
CHANNEL_RATE = RATE // 8
INTERPOLATE = 3  # and then decimate by 16, to 48 kHz
DE_EMPHASIS_S = 75e-6  # in the Americas; 50e-6 in most other places

np.savetxt("channel.txt", firwin(201, 110e3, window=("kaiser", 7), fs=RATE))

# One filter undoes the station's treble boost, stops the stereo pilot at 19 kHz, and resamples.
# It runs at the interpolated rate, and its gain makes up for the zeros between the samples.
fast_rate = CHANNEL_RATE * INTERPOLATE
hertz = np.linspace(0, fast_rate / 2, 4097)
gains = INTERPOLATE * (hertz < 17e3) / np.hypot(1, 2 * np.pi * hertz * DE_EMPHASIS_S)
np.savetxt("audio.txt", firwin2(961, hertz, gains, nfreqs=4097, window=("kaiser", 7), fs=fast_rate))
