"""Chooses the images that are most worth labelling, and writes them for labelling tools."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import numpy as np
from PIL import Image

from daod.assessment.stability import Stability
from daod.data import Dataset, Sample, read_image, relative_names
from daod.inference.found import Found
from daod.inference.writers import ORIGIN
from daod.runtime.files import replacing, write_json, write_text
from daod.scoring.results import as_xywh

CANDIDATES = 10  # for each image that is chosen
THUMBNAIL = (16, 16)
SIMILARITY_POWER = 4  # so that only nearly the same picture lowers an image's worth much
IMAGES = "data"
LABEL_STUDIO_VIEW = """<View>
  <Image name="image" value="$image"/>
  <RectangleLabels name="label" toName="image">
{labels}  </RectangleLabels>
</View>
"""


def _thumbnail_vector(sample: Sample) -> np.ndarray:
    """A thumbnail as a unit vector, so that the product of two is their correlation."""
    cells = np.asarray(read_image(sample.path).convert("L").resize(THUMBNAIL, Image.Resampling.BOX), float).ravel()
    centred = cells - cells.mean()
    return centred / max(np.linalg.norm(centred), 1e-9)


def worth_labelling(images: Dataset, stability: Stability, count: int) -> list[int]:
    """The indices of the `count` images with the most unstable detections.

    Every class has the same weight. An image is marked down if it looks like one that has been chosen already.
    """
    unstable = stability.weights - stability.stable
    worth = (unstable / unstable.sum(0).clip(1e-12)).sum(1)
    candidates = np.argsort(-worth, kind="stable")[: CANDIDATES * count]
    thumbnails = np.array([_thumbnail_vector(images.samples[place]) for place in candidates])
    similarity = np.zeros(len(candidates))
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        left = worth[candidates] * (1 - similarity**SIMILARITY_POWER)
        left[chosen] = -np.inf
        chosen.append(int(left.argmax()))
        similarity = np.maximum(similarity, thumbnails @ thumbnails[chosen[-1]])
    return candidates[chosen].tolist()


def file_names(images: Dataset) -> list[str]:
    """Each image's path below their common folder. A video's frame is named for the video and its number."""
    files = [sample for sample in images.samples if not sample.video]
    names = iter(relative_names(Dataset(images.path, images.format, files)) if files else ())
    videos = list(dict.fromkeys(sample.video for sample in images.samples if sample.video))
    return [
        f"video-{videos.index(sample.video) + 1}/{sample.path.name}" if sample.video else next(names).as_posix()
        for sample in images.samples
    ]


def _coco(rows: Sequence[tuple[str, Sample, Found]], classes: Sequence[str]) -> dict[str, Any]:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (name, sample, found) in enumerate(rows, 1):
        images.append({"id": number, "file_name": name, "width": sample.width, "height": sample.height})
        boxes = as_xywh(found.boxes).tolist()
        for box, label, score in zip(boxes, found.labels.tolist(), found.scores.tolist(), strict=True):
            fields = {"category_id": label + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0, "score": score}
            annotations.append({"id": len(annotations) + 1, "image_id": number, **fields})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    return {"info": {"description": ORIGIN}, "images": images, "annotations": annotations, "categories": categories}


def _label_studio_task(name: str, sample: Sample, found: Found, classes: Sequence[str]) -> dict[str, Any]:
    """One image's task. Label Studio takes boxes in percent, and local files by paths below its document root."""
    percent = as_xywh(100 * found.boxes / ((sample.width, sample.height) * 2)).tolist()
    regions = [
        {
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": sample.width,
            "original_height": sample.height,
            "value": {"x": x, "y": y, "width": width, "height": height, "rectanglelabels": [classes[label]]},
            "score": score,
        }
        for (x, y, width, height), label, score in zip(percent, found.labels, found.scores.tolist(), strict=True)
    ]
    image = f"/data/local-files/?d={quote(f'{IMAGES}/{name}', errors='surrogateescape')}"
    return {"data": {"image": image}, "predictions": [{"model_version": ORIGIN, "result": regions}]}


def write_for_labelling(folder: Path, rows: Sequence[tuple[str, Sample, Found]], classes: Sequence[str]) -> None:
    """Copy the images into `folder`, and write their detections as COCO labels and as Label Studio predictions."""
    for name, sample, _ in rows:
        with replacing(folder / IMAGES / name) as partial:
            shutil.copyfile(sample.path, partial)
    write_json(folder / "labels.json", _coco(rows, classes))
    write_json(folder / "label-studio-tasks.json", [_label_studio_task(*row, classes) for row in rows])
    labels = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in classes)
    write_text(folder / "label-studio-interface.txt", LABEL_STUDIO_VIEW.format(labels=labels))
