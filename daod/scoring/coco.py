"""COCO's twelve measures, with the numbers of pycocotools. All images, thresholds and sizes are matched together."""

from typing import NamedTuple

import numpy as np

from daod.data import Dataset, Kind
from daod.data.dataset import EVERY_CLASS, Boxes
from daod.data.formats.coco import id_key
from daod.scoring.overlaps import close_pairs
from daod.scoring.results import Results

THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_POINTS = np.linspace(0, 1, 101)
MAX_DETECTIONS = 100  # of one class in one image
# The least and the greatest area of each size. Both belong to it.
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


class Pairs(NamedTuple):
    """Detections and true boxes that overlap enough to match at the lowest threshold."""

    detections: np.ndarray
    boxes: np.ndarray
    overlaps: np.ndarray


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])


def _has_size(areas: np.ndarray) -> np.ndarray:
    """A `[sizes, N]` mask."""
    return np.stack([(least <= areas) & (areas <= greatest) for least, greatest in SIZES.values()])


def _true_areas(truth: Dataset) -> np.ndarray:
    areas = [_areas(sample.boxes) if sample.areas is None else sample.areas for sample in truth.samples]
    return np.concatenate([np.zeros(0), *areas])


def _keys(truth: Dataset, rows: Results | Boxes) -> np.ndarray:
    """A key stands for one class in one image."""
    return rows.images * len(truth.classes) + rows.labels


def _ranked(truth: Dataset, results: Results) -> tuple[Results, np.ndarray]:
    """The detections that count, by class and then best first. Each has its rank within its image and class."""
    # pycocotools breaks a tie in score by the image's id.
    ids = [id_key(sample.id) for sample in truth.samples]
    id_order = np.argsort(sorted(range(len(ids)), key=lambda image: (isinstance(ids[image], str), ids[image])))
    results = results.select(np.lexsort((id_order[results.images], -results.scores, results.labels)))
    keys = _keys(truth, results)
    by_key = np.argsort(keys, kind="stable")
    ranks = np.empty_like(by_key)
    ranks[by_key] = np.arange(len(keys)) - np.searchsorted(keys[by_key], keys[by_key])
    counted = ranks < MAX_DETECTIONS
    return results.select(counted), ranks[counted]


def _close_pairs(truth: Dataset, boxes: Boxes, results: Results) -> Pairs:
    """The overlap with one object is the IoU. With a region, it is the share of the detection that lies inside."""

    def pairs_with(chosen: np.ndarray, keys: np.ndarray, true_keys: np.ndarray, *, union: bool) -> Pairs:
        detections, places, overlaps = close_pairs(
            results.corners, keys, boxes.corners[chosen], true_keys[chosen], least=THRESHOLDS[0], union=union
        )
        return Pairs(detections, np.flatnonzero(chosen)[places], overlaps)

    keys, true_keys = _keys(truth, results), _keys(truth, boxes)
    crowd = boxes.kinds == Kind.CROWD
    dont_care = boxes.labels == EVERY_CLASS
    parts = (
        pairs_with(~crowd, keys, true_keys, union=True),
        pairs_with(crowd & ~dont_care, keys, true_keys, union=False),
        pairs_with(dont_care, results.images, boxes.images, union=False),
    )
    return Pairs(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _match(pairs: Pairs, ranks: np.ndarray, counts: np.ndarray, crowd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[sizes, thresholds, detections]` masks of those that match a box, and of those that match one that counts.

    Detections choose in the order of their ranks. Each takes the free box that it overlaps most, and the last one of
    equals. It takes an ignored box only if no other will do. A crowd stays free. Detections of the same rank never
    want the same object, so they all choose at once. `counts` is the `[sizes, boxes]` mask of the boxes that count.
    """
    matched = np.zeros((len(SIZES), len(THRESHOLDS), len(ranks)), bool)
    true = np.zeros_like(matched)
    free = np.ones((len(SIZES), len(THRESHOLDS), len(crowd)), bool)
    order = np.lexsort((pairs.boxes, pairs.overlaps, pairs.detections, ranks[pairs.detections]))
    pair_ranks = ranks[pairs.detections[order]]
    last_of_turns = np.flatnonzero(np.diff(pair_ranks))
    for turn in np.split(order, last_of_turns + 1):
        detections, boxes, overlaps = (column[turn] for column in pairs)
        choosers, firsts = np.unique(detections, return_index=True)
        # A later pair is preferred, and each pair whose box counts comes after all those whose box does not.
        preference = np.arange(len(turn)) + len(turn) * counts[:, None, boxes]
        possible = free[..., boxes] & (overlaps >= THRESHOLDS[:, None])
        choices = np.maximum.reduceat(np.where(possible, preference, -1), firsts, axis=-1)
        matched[..., choosers] = choices >= 0
        true[..., choosers] = choices >= len(turn)
        sizes, thresholds, _ = chose = np.nonzero(choices >= 0)
        taken = boxes[choices[chose] % len(turn)]
        free[sizes, thresholds, taken] = crowd[taken]
    return matched, true


def _average_precision(true: np.ndarray, false: np.ndarray, objects: int) -> float:
    """The mean precision at the recall points, from masks over one class's detections, best first."""
    hits = np.flatnonzero(true[true | false])
    found = np.arange(1, len(hits) + 1)
    precision = np.maximum.accumulate((found / (hits + 1))[::-1])[::-1]
    return float(np.append(precision, 0)[np.searchsorted(found / objects, RECALL_POINTS)].mean())


def _percent(values: np.ndarray) -> float | None:
    measured = values[~np.isnan(values)]
    return 100 * float(measured.mean()) if len(measured) else None


def coco_scores(truth: Dataset, results: Results) -> dict[str, float | None]:
    """COCO's twelve measures, in percent. A measure is None if no true box is in its size range."""
    boxes = truth.boxes()
    results, ranks = _ranked(truth, results._replace(corners=results.corners.astype(float)))
    counts = _has_size(_true_areas(truth)) & (boxes.kinds == Kind.OBJECT)
    matched, true = _match(_close_pairs(truth, boxes, results), ranks, counts, boxes.kinds == Kind.CROWD)
    false = ~matched & _has_size(_areas(results.corners))[:, None]

    classes = len(truth.classes)
    bounds = np.searchsorted(results.labels, np.arange(classes + 1))
    limits = (1, 10, MAX_DETECTIONS)
    precision = np.full((len(SIZES), classes, len(THRESHOLDS)), np.nan)
    recall = np.full((len(SIZES), classes, len(limits)), np.nan)
    for size in range(len(SIZES)):
        objects = np.bincount(boxes.labels[counts[size]], minlength=classes)
        for label in np.flatnonzero(objects):
            rows = slice(bounds[label], bounds[label + 1])
            at_thresholds = zip(true[size, :, rows], false[size, :, rows], strict=True)
            precision[size, label] = [_average_precision(*masks, int(objects[label])) for masks in at_thresholds]
            found = true[size, :, rows].mean(0)
            recall[size, label] = [found[ranks[rows] < limit].sum() / objects[label] for limit in limits]

    ap, ar = dict(zip(SIZES, precision, strict=True)), dict(zip(SIZES, recall, strict=True))
    measures = {
        "ap": ap["all"],
        "ap50": ap["all"][:, THRESHOLDS == 0.5],
        "ap75": ap["all"][:, THRESHOLDS == 0.75],
        "ap_small": ap["small"],
        "ap_medium": ap["medium"],
        "ap_large": ap["large"],
        "ar1": ar["all"][:, 0],
        "ar10": ar["all"][:, 1],
        "ar100": ar["all"][:, 2],
        "ar_small": ar["small"][:, 2],
        "ar_medium": ar["medium"][:, 2],
        "ar_large": ar["large"][:, 2],
    }
    return {name: _percent(values) for name, values in measures.items()}
