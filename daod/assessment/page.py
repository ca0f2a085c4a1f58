"""A page that sets two models' detections side by side."""

from pathlib import Path

import numpy as np

from daod.assessment.assessing import NO_ACCURACY, Comparison
from daod.data import Dataset, read_image
from daod.data.dataset import spread_places
from daod.inference.found import Found
from daod.reporting.drawing import SHOWN_SCORE, draw_detections
from daod.reporting.pages import PICTURE_WIDTH, as_jpeg, write_page
from daod.runtime.files import COMPARISON

PICTURES = 12


def equal_thresholds(first: np.ndarray, second: np.ndarray) -> list[float]:
    """A score threshold for each model, such that both keep equally many detections.

    A model then does not look better in the pictures merely because its scores are higher.
    """
    count = max(int((scores >= SHOWN_SCORE).sum()) for scores in (first, second))
    return [
        float(np.sort(scores)[-count:].min()) if count and len(scores) else SHOWN_SCORE for scores in (first, second)
    ]


def _of_classes(found: Found, labels: list[int]) -> Found:
    """The detections with these labels, renumbered from 0, so that a class has the same colour for both models."""
    own = found.select(np.isin(found.labels, labels))
    return own._replace(labels=np.array([labels.index(label) for label in own.labels], int))


def write_comparison_page(path: Path, title: str, comparison: Comparison, images: Dataset, note: str = "") -> None:
    models = comparison.models
    classes = [models[0].classes[label] for label in comparison.labels[0]]
    found = [
        [_of_classes(one, labels) for one in model.found]
        for model, labels in zip(models, comparison.labels, strict=True)
    ]
    thresholds = equal_thresholds(*(np.concatenate([one.scores for one in own]) for own in found))
    rows = []
    for place in spread_places(len(images), PICTURES):
        file = images.samples[place].path
        image = read_image(file)
        zoom = PICTURE_WIDTH / max(image.size)
        shown = image.resize((max(round(zoom * image.width), 1), max(round(zoom * image.height), 1)))
        pictures = []
        for model, own, threshold in zip(models, found, thresholds, strict=True):
            boxes, labels, scores = own[place].reaching(threshold)
            drawn = draw_detections(shown, zoom * boxes, labels, scores, classes=classes, min_score=0)
            pictures.append((f"{file.name}, {model.name}: {len(scores)} found", as_jpeg(drawn)))
        rows.append(pictures)
    write_page(
        path,
        "daod.reporting",
        COMPARISON,
        title=title,
        verdict=comparison.verdict(),
        note=f"{NO_ACCURACY}. {note}",
        names=[model.name for model in models],
        by_class=list(zip(classes, *(one.by_class() for one in comparison.stabilities), strict=True)),
        thresholds=thresholds,
        rows=rows,
    )
