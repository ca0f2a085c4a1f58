"""What a data set holds, as numbers and as a contact sheet."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from daod.data.dataset import Dataset, Kind, spread_places
from daod.data.geometry import box_sides
from daod.data.images import read_image
from daod.errors import DaodError
from daod.reporting.drawing import caption, draw_box
from daod.runtime.files import replacing

CELL_WIDTH = 480
COLUMNS = 3
SHEET_IMAGES = 12


def summary(dataset: Dataset) -> dict[str, Any]:
    """What `daod inspect` prints. `sizes` gives each class's least, median and greatest √(box area), in pixels."""
    boxes = dataset.boxes()
    objects = boxes.kinds == Kind.OBJECT
    sides = box_sides(boxes.corners)
    counts = {name: count for name, count in dataset.counts().items() if count}
    sizes = {
        name: np.percentile(sides[objects & (boxes.labels == label)], [0, 50, 100]).round(1).tolist()
        for label, name in enumerate(dataset.classes)
        if name in counts
    }
    return {
        "format": dataset.format,
        "images": len(dataset),
        "boxes": counts,
        "ignored": int((~objects).sum()),
        "sizes": sizes,
        "problems": [*dataset.problems, *dataset.warnings],
        "split": dataset.split,
        "left_out": {reason: list(files) for reason, files in dataset.left_out.items()},
        **dataset.variant,
    }


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Evenly spaced images of the set, with each class in a colour and ignored boxes in grey."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in ("PNG", "JPEG", "WEBP"):
        raise DaodError(f"{path}: a contact sheet is a .png, .jpg or .webp file")
    if any(sample.path.name == path.name and sample.path.resolve() == path.resolve() for sample in dataset.samples):
        raise DaodError(f"{path}: is one of the set's own images")
    readable = [sample for sample in dataset.samples if sample.digest]
    shown = [readable[index] for index in spread_places(len(readable), SHEET_IMAGES)]
    tallest = max((sample.height / sample.width for sample in shown), default=1)
    cell_height = round(CELL_WIDTH * min(tallest, 1.5)) + 1
    rows = max(math.ceil(len(shown) / COLUMNS), 1)
    sheet = Image.new("RGB", (COLUMNS * CELL_WIDTH, rows * cell_height))
    for number, sample in enumerate(shown):
        image = ImageOps.contain(read_image(sample.path), (CELL_WIDTH, cell_height))
        for box, label, box_kind in zip(
            sample.boxes * image.width / sample.width, sample.labels, sample.kinds, strict=True
        ):
            if box_kind == Kind.OBJECT:
                draw_box(image, box, label, dataset.classes[label])
            else:
                ImageDraw.Draw(image).rectangle(box.tolist(), outline="grey")
        caption(image, (3, image.height - 2), sample.path.name, (255, 255, 255))
        sheet.paste(image, (number % COLUMNS * CELL_WIDTH, number // COLUMNS * cell_height))
    with replacing(path) as partial:
        sheet.save(partial, kind)
