"""The upright boxes that enclose other shapes, as corners x1, y1, x2, y2."""

import math
from collections.abc import Sequence

import numpy as np


def enclosing(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, ...]:
    return min(xs), min(ys), max(xs), max(ys)


def rotated(corners: Sequence[float], degrees: float) -> Sequence[float]:
    """The box around one that is turned about its centre."""
    if degrees % 180 == 0:
        return corners
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width = (x2 - x1) * cos + (y2 - y1) * sin
    height = (x2 - x1) * sin + (y2 - y1) * cos
    return from_centre((x1 + x2) / 2, (y1 + y2) / 2, width, height)


def from_centre(x: float, y: float, width: float, height: float) -> tuple[float, ...]:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def box_sides(corners: np.ndarray) -> np.ndarray:
    """The side of the square that has each box's area."""
    return np.sqrt((corners[:, 2:] - corners[:, :2]).prod(1))
