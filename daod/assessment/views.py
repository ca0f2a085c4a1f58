"""A detector's detections in images as they are, and in changed copies that should give the same boxes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from daod.data import Dataset, read_image
from daod.inference.batched import Variant, detect
from daod.inference.found import Found
from daod.inference.inputs import load_inputs
from daod.inference.prefetching import prefetched
from daod.model import Model
from daod.runtime.progress import track


class View(NamedTuple):
    """A test-time augmentation: a change of scale, gamma or direction that preserves the objects."""

    zoom: float = 1.0
    gamma: float = 1.0
    flipped: bool = False

    def apply(self, image: Image.Image) -> Image.Image:
        """Flip the image and change its gamma. The zoom is left to the detector, which resizes the image anyway."""
        tones = [round(255 * (value / 255) ** self.gamma) for value in range(256)]
        return (ImageOps.mirror(image) if self.flipped else image).point(3 * tones)

    def restore_boxes(self, found: Found, width: int) -> Found:
        """Map detections in this view back to the unchanged image, which is `width` pixels wide."""
        if not self.flipped:
            return found
        left, top, right, bottom = found.boxes.T
        return found._replace(boxes=np.column_stack([width - right, top, width - left, bottom]))


VIEWS = (View(), View(zoom=0.8, flipped=True), View(zoom=1.2, gamma=0.7))
"""The first is the image as it is."""


def _in_view(model: Model, images: Dataset, view: View) -> Iterator[Found]:
    detector = model.detector.with_settings(model.detector.settings.zoomed(view.zoom))
    changed = prefetched(lambda sample: view.apply(read_image(sample.path)), images.samples)
    results = detect(load_inputs(changed, detector.settings), [Variant(detector)], half=model.half)
    for sample, result in zip(images.samples, results, strict=True):
        yield view.restore_boxes(result.detections[0], sample.width)


def detections_by_view(model: Model, images: Dataset) -> list[list[Found]]:
    """For each image, what the model finds in each of `VIEWS`."""
    by_view = [
        list(track(_in_view(model, images, view), f"Assessing, view {number} of {len(VIEWS)}", total=len(images)))
        for number, view in enumerate(VIEWS, 1)
    ]
    return [list(views) for views in zip(*by_view, strict=True)]
