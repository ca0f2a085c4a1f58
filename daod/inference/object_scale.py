"""Finds, without labels, the zoom at which a data set's objects have the sizes that a detector knows.

The sizes of the detections at one zoom say little, since a detector finds the sizes that it expects. So the images are
searched at several zooms, and an object counts only if two of them agree on its box.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torchvision.ops import batched_nms, box_iou

from daod.data import Dataset, Kind
from daod.data.dataset import median_size, spread_over
from daod.data.geometry import box_sides
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.settings import DetectorSettings
from daod.inference.evaluation import detect_at
from daod.inference.tiles import SAME_SCALE
from daod.loading.images import input_pixels, input_zoom
from daod.runtime.progress import say
from daod.scoring import Results

ZOOM_STEP = math.sqrt(2)  # between two zooms that are tried
MOST_ZOOM_STEPS = 4
MOST_IMAGES, FEWEST_IMAGES = 32, 4
PIXELS = 24_000_000  # that are searched at the first zoom
USUAL_PASSES = 6  # all zooms together usually have about this many times the pixels of the first
MIN_SCORE = 0.5
AGREEMENT_IOU = 0.6
SAME_OBJECT_IOU = 0.3
FEWEST_OBJECTS = 10
TRIAL_SHARE = 0.25  # of the images, on which a larger zoom is tried first while too few objects are found
PERCENTILES = (10, 50, 90)
UNCHANGED = (0.62, 1.12)  # the factors that are not applied; too large an image does less harm than too small a one


def _zooms(dataset: Dataset, settings: DetectorSettings) -> np.ndarray:
    return np.array([input_zoom(sample, settings) for sample in dataset.samples])


def _log_sides(dataset: Dataset, settings: DetectorSettings) -> dict[int, np.ndarray]:
    """For each class, the logarithms of its small, its median and its large side in the resized images."""
    boxes = dataset.boxes()
    sides = box_sides(boxes.corners) * _zooms(dataset, settings)[boxes.images]
    labels = np.where(boxes.kinds == Kind.OBJECT, boxes.labels, -1)
    return {label: np.percentile(np.log(sides[labels == label]), PERCENTILES) for label in set(labels.tolist()) - {-1}}


def _confirmed(by_zoom: list[Results]) -> Results:
    """Each object that was found at two zooms or more, once."""
    likely = [results.select(results.scores >= MIN_SCORE) for results in by_zoom]
    zooms = np.repeat(np.arange(len(likely)), [len(results.scores) for results in likely])
    found = Results(*map(np.concatenate, zip(*likely, strict=True)))
    _, groups = np.unique(np.stack([found.images, found.labels]), axis=1, return_inverse=True)
    agreed = np.zeros(len(zooms), bool)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        boxes = torch.from_numpy(found.corners[rows])
        same_box = box_iou(boxes, boxes).numpy() > AGREEMENT_IOU
        agreed[rows] = (same_box & (zooms[rows, None] != zooms[rows])).any(1)
    candidates = (torch.from_numpy(column[agreed]) for column in (found.corners, found.scores, groups))
    once = batched_nms(*candidates, SAME_OBJECT_IOU)
    return found.select(np.flatnonzero(agreed)[once.numpy()])


def _wanted_factor(found: Results, images: Dataset, settings: DetectorSettings, known: dict[int, np.ndarray]) -> float:
    """The further zoom that gives the objects the `known` sizes. Classes count by the root of their numbers."""
    sides = np.log(box_sides(found.corners) * _zooms(images, settings)[found.images])
    labels, counts = np.unique(found.labels, return_counts=True)
    gaps = [known[label] - np.percentile(sides[found.labels == label], PERCENTILES) for label in labels.tolist()]
    by_small, by_median, by_large = np.exp(np.average(gaps, 0, np.sqrt(counts))).tolist()
    # A hard domain hides small objects first, which makes the rest look large. So all sizes must agree on shrinking.
    return by_median if by_median >= 1 else min(max(by_small, by_median, by_large), 1)


def measured_images(target: Dataset, image_pixels: float) -> int:
    """How many of the target's images are searched at each zoom."""
    return min(max(round(PIXELS / image_pixels), FEWEST_IMAGES), MOST_IMAGES, len(target))


def _some_images(target: Dataset, settings: DetectorSettings) -> Dataset:
    pixels = math.prod(median_size(target)) * settings.usual_zoom**2
    return spread_over(target, measured_images(target, pixels))


def _starting_point(detector: FasterRcnn, target: Dataset, *, half: bool) -> DetectorSettings:
    """A target of another size shows either the source's view or its detail. The surer detections say which."""
    same_view = replace(detector.settings, image_size=median_size(target))
    same_detail = same_view.zoomed(detector.settings.usual_zoom / same_view.usual_zoom)
    if 1 / SAME_SCALE <= same_detail.short_side / same_view.short_side <= SAME_SCALE:
        return same_view
    images = _some_images(target, max(same_view, same_detail, key=lambda settings: settings.short_side))

    def certainty(settings: DetectorSettings) -> float:
        scores = detect_at(detector, settings, images, half=half).scores
        return np.sort(scores)[-2 * len(images) :].sum()

    return max(same_view, same_detail, key=certainty)


def _is_promising(
    detector: FasterRcnn, settings: DetectorSettings, images: Dataset, trial_pixels: float, *, half: bool
) -> bool:
    """Whether a part of the images shows some of the objects that are needed. A large zoom costs much."""
    affordable_images = trial_pixels / input_pixels(images, settings)
    part = spread_over(images, max(math.ceil(min(TRIAL_SHARE * len(images), affordable_images)), 1))
    scores = detect_at(detector, settings, part, half=half).scores
    return int((scores >= MIN_SCORE).sum()) >= math.floor(TRIAL_SHARE * FEWEST_OBJECTS)


def settings_for_target(
    detector: FasterRcnn, source: Dataset, target: Dataset, *, half: bool, trial_pixels: float = math.inf
) -> DetectorSettings:
    """The detector's settings, with the size at which the target's objects are as large as the source's.

    While too few objects are found, each larger zoom is first tried on about `trial_pixels` at most.
    """
    known = _log_sides(source, detector.settings)
    start = _starting_point(detector, target, half=half)
    if not known:  # there is no source
        return start
    images = _some_images(target, start)
    by_step: dict[int, Results] = {}
    tried: set[int] = set()
    lowest, highest = -1, 1
    factor = 1.0
    found_too_few = False
    while untried := set(range(max(lowest, -MOST_ZOOM_STEPS), min(highest, MOST_ZOOM_STEPS) + 1)) - tried:
        for step in sorted(untried):
            zoomed = start.zoomed(ZOOM_STEP**step)
            if step < 0 or not found_too_few or _is_promising(detector, zoomed, images, trial_pixels, half=half):
                by_step[step] = detect_at(detector, zoomed, images, half=half)
        tried |= untried
        found = _confirmed(list(by_step.values()))
        found_too_few = len(found.scores) < FEWEST_OBJECTS
        if found_too_few:
            lowest, highest = lowest - 1, highest + 1
            continue
        factor = _wanted_factor(found, images, start, known)
        wanted_step = math.log(factor, ZOOM_STEP)
        lowest = min(lowest, round(wanted_step - 1))
        highest = max(highest, math.ceil(wanted_step + 1))
    if UNCHANGED[0] <= factor <= UNCHANGED[1]:
        return start
    limited = min(max(factor, ZOOM_STEP**-MOST_ZOOM_STEPS), ZOOM_STEP**MOST_ZOOM_STEPS)
    if limited != factor:
        say(f"Warning: the target needs a zoom of {factor:.2g}, and gets {limited:.2g}. Resize its images first")
    return start.zoomed(limited)
