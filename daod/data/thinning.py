"""Chooses the frames of a video that are worth training on."""

from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from daod.data.videos import Frame

CELLS = 64  # along each side of a frame. A cell's mean has little of the sensor's noise.
CELL_CONTRAST = 0.25  # a cell has changed if it differs by this share of the frame's standard deviation
NOISE_LEVELS = 4  # or by this many grey levels, if that is more
# The share of the cells that must change for a frame to be kept. It falls from the first value to the second within
# `SECONDS` of the last kept frame, so that a small object in front of a fixed camera is not missed.
SHARE_AT_ONCE = 0.25
SHARE_LATER = 0.002
SECONDS = 1.0


def _cells(frame: Frame) -> np.ndarray:
    grey = Image.fromarray(frame.pixels).convert("L")
    return np.asarray(grey.resize((CELLS, CELLS), Image.Resampling.BOX), np.float32)


def thinned(frames: Iterable[Frame]) -> Iterator[Frame]:
    """The frames that differ enough from the last one kept. The required change shrinks as that frame gets older."""
    last_cells, last_time = None, 0.0
    for frame in frames:
        cells = _cells(frame)
        if last_cells is not None:
            changed = np.abs(cells - last_cells) > max(CELL_CONTRAST * last_cells.std(), NOISE_LEVELS)
            if changed.mean() < np.interp(abs(frame.time - last_time), [0, SECONDS], [SHARE_AT_ONCE, SHARE_LATER]):
                continue
        last_cells, last_time = cells, frame.time
        yield frame
