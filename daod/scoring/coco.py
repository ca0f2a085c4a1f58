"""COCO's twelve measures, by pycocotools."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from daod.data import Dataset, Kind
from daod.data.dataset import EVERY_CLASS
from daod.data.formats.coco import id_key
from daod.scoring.results import Results, as_xywh

NAMES = (
    "ap",
    "ap50",
    "ap75",
    "ap_small",
    "ap_medium",
    "ap_large",
    "ar1",
    "ar10",
    "ar100",
    "ar_small",
    "ar_medium",
    "ar_large",
)


Annotation = dict[str, Any]


def _annotations(truth: Dataset, results: Results) -> tuple[list[Annotation], list[Annotation]]:
    """The true boxes and the detections as pycocotools takes them. A region for every class keeps that label."""
    # pycocotools breaks ties in score by image id, so the new ids keep the order of the file's own.
    keys = [id_key(sample.id) for sample in truth.samples]
    ids = np.argsort(sorted(range(len(keys)), key=lambda image: (isinstance(keys[image], str), keys[image])))
    objects = []
    for image, sample in zip(ids.tolist(), truth.samples, strict=True):
        boxes = as_xywh(sample.boxes)
        areas = [box[2] * box[3] for box in boxes] if sample.areas is None else sample.areas.tolist()
        for box, area, label, kind in zip(boxes, areas, sample.labels.tolist(), sample.kinds.tolist(), strict=True):
            objects.append(
                {
                    "image_id": image,
                    "category_id": label,
                    "bbox": box,
                    "area": -1 if kind == Kind.DIFFICULT else area,  # outside every size range, and so ignored
                    "iscrowd": int(kind == Kind.CROWD),
                }
            )
    columns = ids[results.images].tolist(), results.labels.tolist(), as_xywh(results.corners), results.scores.tolist()
    detections = [
        {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "score": score}
        for image, label, box, score in zip(*columns, strict=True)
    ]
    return objects, detections


def _grouped(annotations: Iterable[Annotation], key: str) -> dict[int, list[Annotation]]:
    groups = defaultdict(list)
    for annotation in annotations:
        groups[annotation[key]].append(annotation)
    return groups


def _evaluator(label: int, objects: list[Annotation], detections: list[Annotation]) -> COCOeval:
    images = [{"id": image} for image in {annotation["image_id"] for annotation in objects + detections}]
    indexes = []
    for annotations in (objects, detections):
        index = COCO()
        index.dataset = {
            "images": images,
            "categories": [{"id": label}],
            # pycocotools takes id 0 for "unmatched".
            "annotations": [row | {"id": number, "category_id": label} for number, row in enumerate(annotations, 1)],
        }
        index.createIndex()
        indexes.append(index)
    return COCOeval(*indexes, "bbox")


def class_evaluators(truth: Dataset, results: Results) -> Iterator[COCOeval]:
    """An evaluator for each class that has a true box, on the images where it has a box or a detection.

    A single evaluator gives the same numbers, but visits every pair of an image and a class, however empty.
    """
    objects, detections = (_grouped(rows, "category_id") for rows in _annotations(truth, results))
    regions = _grouped(objects.pop(EVERY_CLASS, ()), "image_id")
    for label in sorted(objects):
        detected_in = {detection["image_id"] for detection in detections[label]}
        covering = [region for image in detected_in for region in regions.get(image, ())]
        yield _evaluator(label, objects[label] + covering, detections[label])


def coco_scores(truth: Dataset, results: Results) -> dict[str, float | None]:
    """COCO's twelve measures, in percent. A measure is None if no true box is in its size range."""
    by_class = []
    with contextlib.redirect_stdout(io.StringIO()):
        for evaluator in class_evaluators(truth, results):
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
            by_class.append(evaluator.stats)
    scores = {}
    for name, values in zip(NAMES, np.reshape(by_class, (-1, len(NAMES))).T, strict=True):
        measured = values[values >= 0]
        scores[name] = 100 * float(measured.mean()) if len(measured) else None
    return scores
