"""Charts without a display, whose labels are never read as formulas."""

import io
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

COLOURS = matplotlib.color_sequences["tab10"]
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.prop_cycle": cycler(ls=["-", "--"]) * cycler(color=COLOURS),
}


def chart(panels: int, *, width: float = 11, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    """A figure with `panels` axes in a row. Draw and save it under `matplotlib.rc_context(STYLE)`."""
    figure = Figure((width, height), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False)[0])


def encoded(figure: Figure, kind: str = "png") -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script shows as boxes
        figure.savefig(file := io.BytesIO(), format=kind, dpi=110)
    return file.getvalue()
