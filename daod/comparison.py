"""A page that shows, without any target label, what adaptation changed."""

from pathlib import Path

import numpy as np

from daod.data import Dataset
from daod.data.drawing import SHOWN_SCORE, draw_detections
from daod.data.images import read_image
from daod.model import Model
from daod.pages import as_jpeg, write_page

IMAGES = 12


def write_comparison(path: Path, before: Model, after: Model, target: Dataset, stage: str) -> None:
    rows = []
    for index in np.linspace(0, len(target) - 1, min(IMAGES, len(target))).astype(int):
        file, pictures = target.samples[index].path, []
        image = read_image(file)
        for name, model in (("before", before), ("after", after)):
            boxes, labels, scores = (column.numpy() for column in model.predict(image)[0].values())
            drawn = draw_detections(image, boxes, labels, scores, classes=model.classes)
            pictures.append((f"{file.name}, {name}: {(scores >= SHOWN_SCORE).sum()} found", as_jpeg(drawn)))
        rows.append(pictures)
    title = "Before and after adaptation"
    write_page(path, "daod", "comparison.html", title=title, rows=rows, stage=stage, min_score=SHOWN_SCORE)
