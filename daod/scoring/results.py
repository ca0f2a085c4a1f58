"""Detections of a whole data set, and COCO's results file."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from daod.data import Dataset
from daod.data.dataset import name_key
from daod.data.formats.coco import id_key
from daod.data.label_files import read_json
from daod.errors import DaodError
from daod.files import write_json


class Results(NamedTuple):
    """One row per detection."""

    images: np.ndarray  # indices into the data set's samples
    corners: np.ndarray  # [N, 4]
    labels: np.ndarray  # indices into its classes
    scores: np.ndarray

    def select(self, which: np.ndarray) -> "Results":
        return Results(*(column[which] for column in self))


def as_xywh(corners: np.ndarray) -> list[list[float]]:
    return np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()


def read_results(path: Path | str, truth: Dataset) -> Results:
    """A COCO results file. Its ids are the truth's own; a class may also be given by name.

    A `file_name` or `category_name`, as `daod predict` writes them, counts before the id.
    """
    rows = read_json(path := Path(path))
    rows = rows.get("annotations") if isinstance(rows, dict) else rows
    if not isinstance(rows, list):
        raise DaodError(f"{path}: is not a COCO results file, which is a list of detections")
    images = {id_key(sample.id): index for index, sample in enumerate(truth.samples)}
    labels: dict[int | str, int] = {name_key(name): label for label, name in enumerate(truth.classes)}
    labels |= {id_key(own): label for own, label in truth.category_ids.items()}
    file_names = Counter(sample.path.name for sample in truth.samples)
    ids = {sample.path.name: sample.id for sample in truth.samples if file_names[sample.path.name] == 1}
    table = []
    for number, row in enumerate(rows):
        try:
            image, category, (x, y, width, height) = id_key(row["image_id"]), id_key(row["category_id"]), row["bbox"]
            image = id_key(ids.get(str(row.get("file_name")).rpartition("/")[2], image))
            category = category if category in labels else name_key(str(category))
            if "category_name" in row and (category := name_key(str(row["category_name"]))) not in labels:
                continue
            if image not in images or category not in labels:
                unknown = f"image {image!r}" if image not in images else f"class {category!r}"
                raise DaodError(f"{path}: detection {number} is of {unknown}, which {truth.path} does not have")
            table.append(
                (images[image], labels[category], float(row["score"]), float(x), float(y), float(width), float(height))
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else f"is not valid: {error}"
            raise DaodError(f"{path}: detection {number} {cause}") from error
    values = np.array(table, float).reshape(-1, 7)
    if len(bad := np.flatnonzero(~np.isfinite(values).all(1) | (values[:, 5:] < 0).any(1))):
        raise DaodError(f"{path}: detection {bad[0]} has a negative size, or a number that is not finite")
    values[:, 5:] += values[:, 3:5]
    results = Results(values[:, 0].astype(np.int64), values[:, 3:], values[:, 1].astype(np.int64), values[:, 2])
    return results.select(results.labels >= 0)  # less the classes that were not asked for


def write_results(path: Path, truth: Dataset, results: Results) -> None:
    """A COCO results file with the data set's own ids. A class that it has no id for is left out."""
    ids = {label: own for own, label in reversed(list(truth.category_ids.items()))}
    columns = results.images.tolist(), results.labels.tolist(), as_xywh(results.corners), results.scores.tolist()
    rows = [
        {"image_id": truth.samples[image].id, "category_id": ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*columns, strict=True)
        if label in ids
    ]
    write_json(path, rows)
