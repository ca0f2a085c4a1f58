"""COCO's twelve measures, by pycocotools."""

import contextlib
import io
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


def _indexed(truth: Dataset, annotations: list[dict[str, Any]]) -> COCO:
    for number, annotation in enumerate(annotations, 1):  # pycocotools takes id 0 for "unmatched"
        annotation["id"] = number
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(truth))],
        "categories": [{"id": label} for label in range(len(truth.classes))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def coco_evaluator(truth: Dataset, results: Results) -> COCOeval:
    # pycocotools breaks ties in score by image id, so the new ids keep the order of the file's own.
    keys = [id_key(sample.id) for sample in truth.samples]
    ids = np.argsort(sorted(range(len(keys)), key=lambda image: (isinstance(keys[image], str), keys[image])))
    objects = []
    for image, sample in zip(ids.tolist(), truth.samples, strict=True):
        for row, (box, label, kind) in enumerate(
            zip(as_xywh(sample.boxes), sample.labels.tolist(), sample.kinds.tolist(), strict=True)
        ):
            # An area outside every size range is how pycocotools ignores a single object.
            area = -1 if kind == Kind.DIFFICULT else box[2] * box[3] if sample.areas is None else sample.areas[row]
            objects += [
                {"image_id": image, "category_id": one, "bbox": box, "area": area, "iscrowd": int(kind == Kind.CROWD)}
                for one in (range(len(truth.classes)) if label == EVERY_CLASS else [label])
            ]
    columns = ids[results.images].tolist(), results.labels.tolist(), as_xywh(results.corners), results.scores.tolist()
    detections = [
        {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], "score": score}
        for image, label, box, score in zip(*columns, strict=True)
    ]
    return COCOeval(_indexed(truth, objects), _indexed(truth, detections), "bbox")


def coco_scores(truth: Dataset, results: Results) -> dict[str, float | None]:
    """A measure is None where no true box is in its size range."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = coco_evaluator(truth, results)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {name: None if value < 0 else 100 * float(value) for name, value in zip(NAMES, evaluator.stats, strict=True)}
