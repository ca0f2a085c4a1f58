"""Boxes drawn on images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SHOWN_SCORE = 0.5


def caption(image: Image.Image, corner: tuple[float, float], text: str, colour: tuple[int, ...]) -> None:
    """Write one line above a corner. At the image's top or right edge it moves inwards, so that it stays whole."""
    font = ImageFont.load_default(max(11, image.width // 55))
    line = " ".join(text.split())
    left = max(min(corner[0], image.width - font.getlength(line) - 1), 0)
    bottom = max(corner[1], font.getbbox("Ag")[3] + 2)
    ImageDraw.Draw(image).text((left, bottom), line, colour, font, "ld", stroke_width=1, stroke_fill="black")


def outline(image: Image.Image, box: np.ndarray, colour: tuple[int, ...], text: str = "") -> None:
    ImageDraw.Draw(image).rectangle(box.tolist(), outline=colour, width=max(2, image.width // 500))
    caption(image, (box[0], box[1]), text, colour)


def draw_box(image: Image.Image, box: np.ndarray, label: int, text: str) -> None:
    """Draw a captioned box in the colour of its class."""
    colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.382 % 1, 0.6, 1))
    outline(image, box, colour, text)


def draw_detections(
    image: Image.Image,
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    *,
    classes: Sequence[str],
    min_score: float = SHOWN_SCORE,
) -> Image.Image:
    """A copy of the image with the detections that reach `min_score`. Earlier ones are drawn on top."""
    drawn = image.copy()
    for box, label, score in zip(boxes[::-1], labels[::-1], scores[::-1], strict=True):
        if score >= min_score:
            draw_box(drawn, box, label, f"{classes[label]} {score:.2f}" if len(classes) > 1 else f"{score:.2f}")
    return drawn
