"""White squares on black, and a stand-in for a detector's network that finds them exactly."""

import numpy as np
from PIL import Image
from scipy import ndimage

from daod.data import Dataset, Sample
from daod.inference.batched import ImageResult
from daod.inference.found import Found

SEEN_SIDES = (12, 200)  # like a real network, it misses what is too small or too large


def picture(size, boxes):
    image = Image.new("RGB", size)
    for box in boxes:
        image.paste("white", tuple(map(int, box)))
    return image


def grid(size, side, step):
    """Squares all over an image."""
    lefts, tops = (range(7, length - side, step) for length in size)
    return np.array([(left, top, left + side, top + side) for left in lefts for top in tops], float)


def dataset(folder, size, boxes, count=4):
    folder.mkdir()
    picture(size, boxes).save(folder / "a.png")
    zeros = np.zeros(len(boxes), int)
    return Dataset(folder, "", [Sample(0, folder / "a.png", *size, boxes, zeros, zeros)] * count, ("square",))


def detect_batch(inputs, variants, *, half):
    """In place of `batched._detect_batch`."""
    results = []
    for image in inputs:
        blobs = ndimage.find_objects(ndimage.label(image.pixels[0].numpy() > 127)[0])
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in blobs], float).reshape(-1, 4)
        sides = boxes[:, 2:] - boxes[:, :2]
        boxes = boxes[(sides.max(1) >= SEEN_SIDES[0]) & (sides.max(1) <= SEEN_SIDES[1])]
        found = image.in_own_pixels(Found(boxes, np.zeros(len(boxes), int), np.full(len(boxes), 0.9)))
        results.append(ImageResult(found, [found], image.moment))
    return results
