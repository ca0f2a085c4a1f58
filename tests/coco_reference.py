"""A data set and its detections as pycocotools takes them."""

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from daod.data import Kind
from daod.data.dataset import EVERY_CLASS
from daod.scoring.results import as_xywh


def true_rows(truth):
    """A region for every class becomes one crowd for each. A difficult box gets an area that is in no size range."""
    for sample in truth.samples:
        boxes = as_xywh(sample.boxes).tolist()
        for box, label, kind in zip(boxes, sample.labels.tolist(), sample.kinds.tolist(), strict=True):
            area = -1 if kind == Kind.DIFFICULT else box[2] * box[3]
            row = {"image_id": sample.id, "bbox": box, "area": area, "iscrowd": int(kind == Kind.CROWD)}
            for category in range(len(truth.classes)) if label == EVERY_CLASS else [label]:
                yield row | {"category_id": category}


def detected_rows(truth, results):
    columns = (column.tolist() for column in (results.images, results.labels, as_xywh(results.corners), results.scores))
    for image, label, box, score in zip(*columns, strict=True):
        ids = {"image_id": truth.samples[image].id, "category_id": label}
        yield ids | {"bbox": box, "area": box[2] * box[3], "score": score}


def evaluator(truth, results, index_class=COCO, evaluator_class=COCOeval):
    """The two classes may be those of another package with the same interface."""
    indexes = []
    for rows in (true_rows(truth), detected_rows(truth, results)):
        index = index_class()
        index.dataset = {
            "images": [{"id": sample.id} for sample in truth.samples],
            "categories": [{"id": label, "name": name} for label, name in enumerate(truth.classes)],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],  # id 0 means "unmatched"
        }
        index.createIndex()
        indexes.append(index)
    return evaluator_class(*indexes, "bbox")


def twelve_measures(evaluator):
    """In percent, with None for a size range without objects."""
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return [None if value < 0 else 100 * value for value in evaluator.stats[:12]]
