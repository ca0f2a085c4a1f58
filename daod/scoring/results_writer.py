"""Writing COCO's results file."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from daod.data import Dataset, relative_names
from daod.data.dataset import name_key
from daod.runtime.files import replacing
from daod.scoring.results import FrameResults, Results, as_xywh

DECIMALS = 4  # of a pixel


def category_ids(dataset: Dataset, classes: Sequence[str]) -> list[int | str]:
    """The set's own id for each class that it has, and an unused number for each other."""
    own: dict[str, int | str] = {}
    for category_id, label in dataset.category_ids.items():
        if label >= 0:
            own.setdefault(name_key(dataset.classes[label]), category_id)
    numbers = [int(category_id) for category_id in dataset.category_ids if str(category_id).isdecimal()]
    unused = max(numbers, default=0) + 1
    return [own.get(name_key(name), unused + label) for label, name in enumerate(classes)]


def write_detections(
    path: Path, dataset: Dataset, classes: Sequence[str], parts: Iterable[Results | FrameResults]
) -> int:
    """Write detections whose labels index `classes`, holding one of `parts` at a time, and give their number.

    Each row has the data set's own ids, and also names its file and its class. A video's rows also have their
    `frame` and `time`, and an `image_id` of that frame's own.
    """
    ids = category_ids(dataset, classes)
    names = [name.as_posix() for name in relative_names(dataset)]
    count = 0
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("[")
        for part in parts:
            found = part.results if isinstance(part, FrameResults) else part
            boxes = as_xywh(found.corners).astype(float).round(DECIMALS)
            columns = found.images.tolist(), found.labels.tolist(), boxes.tolist(), found.scores.tolist()
            for image, label, box, score in zip(*columns, strict=True):
                row = {
                    "image_id": dataset.samples[image].id,
                    "category_id": ids[label],
                    "bbox": box,
                    "score": score,
                    "file_name": names[image],
                    "category_name": classes[label],
                }
                if isinstance(part, FrameResults):
                    row |= {"image_id": f"{row['file_name']}#{part.number}", "frame": part.number, "time": part.time}
                file.write((",\n" if count else "\n") + json.dumps(row))
                count += 1
        file.write("\n]\n")
    return count


def write_results(path: Path, truth: Dataset, results: Results) -> None:
    """Write the detections of the classes that `truth` has an id for, which are all that can be scored against it."""
    scorable = np.isin(results.labels, list(truth.category_ids.values()))
    write_detections(path, truth, truth.classes, [results.select(scorable)])
