"""The page that `daod evaluate` writes."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps

from daod.data import Dataset, Kind, read_image, relative_names
from daod.errors import DaodError
from daod.reporting.drawing import SHOWN_SCORE, outline
from daod.reporting.pages import PICTURE_WIDTH, as_jpeg, write_page
from daod.scoring.error_analysis import ErrorAnalysis, Verdict
from daod.scoring.results import Results
from daod.scoring.thresholds import ThresholdCurves, scored_labels
from daod.scoring.voc import Matches

WORST_IMAGES = 12
PLOTTED_THRESHOLDS = np.linspace(0, 1, 201)
COLOURS = {"correct": (90, 190, 255), "false": (255, 80, 80), "missed": (255, 220, 0), "ignored": (160, 160, 160)}


@contextlib.contextmanager
def unused_page(model_folder: Path) -> Iterator[Path]:
    """Reserve a new name beside the model; failing that in the current folder, and then in the temporary one."""
    for folder in (model_folder, Path(), Path(tempfile.gettempdir())):
        if path := _reserved(folder):
            break
    else:
        raise DaodError(f"{model_folder}: the page cannot be written here, nor in the current folder; give --page")
    try:
        yield path
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _reserved(folder: Path) -> Path | None:
    for number in itertools.count(1):
        path = folder / ("evaluation.html" if number == 1 else f"evaluation-{number}.html")
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError:
            break
        return path
    return None


def _chart(name: str, curves: ThresholdCurves, ap50: float) -> dict[str, Any]:
    """The values that the template needs for one chart. Each of its `lines` is a list of [threshold, percent]."""
    lines = {
        measure: np.column_stack([PLOTTED_THRESHOLDS, values])[~np.isnan(values)].tolist()
        for measure, values in curves.at(PLOTTED_THRESHOLDS).items()
    }
    return {"name": name, "objects": curves.objects, "ap50": ap50, "best": curves.best(), "lines": lines}


def _charts(matches: Matches, scores: Mapping[str, Any]) -> list[dict[str, Any]]:
    labels = scored_labels(matches)
    names = [matches.classes[label] for label in labels]
    charts = [
        _chart(name, ThresholdCurves(matches, [label]), scores["classes"][name])
        for label, name in zip(labels, names, strict=True)
    ]
    if len(labels) > 1:
        charts.insert(0, _chart("All classes together", ThresholdCurves(matches, labels), scores["ap50"]))
    return charts


def _picture(truth: Dataset, analysis: ErrorAnalysis, index: int) -> bytes:
    """One image with its errors drawn last, so that they lie on top."""
    sample = truth.samples[index]
    image = ImageOps.contain(read_image(sample.path), (PICTURE_WIDTH, PICTURE_WIDTH))
    zoom = image.width / sample.width
    names = truth.classes if len(truth.classes) > 1 else ("",)
    for box in sample.boxes[sample.kinds != Kind.OBJECT]:
        outline(image, box * zoom, COLOURS["ignored"])
    detections, objects = analysis.detections, analysis.objects
    own = analysis.scored & (detections.images == index)
    for box in detections.corners[own & (analysis.verdicts == Verdict.CORRECT)]:
        outline(image, box * zoom, COLOURS["correct"])
    for row in np.flatnonzero((objects.images == index) & ~analysis.found):
        outline(image, objects.corners[row] * zoom, COLOURS["missed"], names[objects.labels[row]])
    for row in np.flatnonzero(own & (analysis.verdicts != Verdict.CORRECT)):
        text = f"{names[detections.labels[row]]} {detections.scores[row]:.2f}"
        outline(image, detections.corners[row] * zoom, COLOURS["false"], text)
    return as_jpeg(image)


def _worst_images(truth: Dataset, analysis: ErrorAnalysis) -> list[tuple[str, bytes]]:
    false, missed = analysis.errors_by_image()
    names = relative_names(truth)
    return [
        (f"{names[index].as_posix()}: {false[index]} false, {missed[index]} missed", _picture(truth, analysis, index))
        for index in np.argsort(-(false + missed), kind="stable")[:WORST_IMAGES]
        if false[index] + missed[index]
    ]


def write_evaluation_page(
    path: Path, model: Path, truth: Dataset, results: Results, scores: Mapping[str, Any], min_score: float | None
) -> None:
    """Write the page. It shows the errors at `min_score`, or by default at the best threshold over all classes."""
    matches = Matches(truth, results)
    best = scores["thresholds"]["all"]
    threshold = min_score if min_score is not None else best["threshold"] if best else SHOWN_SCORE
    analysis = ErrorAnalysis(truth, results, matches, threshold)
    write_page(
        path,
        "daod.reporting",
        "evaluation.html",
        title=f"{model} on {truth.path}",
        image_count=len(truth),
        classes=truth.classes,
        scores=scores,
        charts=_charts(matches, scores),
        threshold=threshold,
        is_best=bool(best) and min_score is None,
        confusion=analysis.confusion_matrix().tolist(),
        detections={verdict.name: analysis.detections_by_size(verdict) for verdict in Verdict},
        found=analysis.objects_by_size(found=True),
        missed=analysis.objects_by_size(found=False),
        colours=COLOURS,
        worst=_worst_images(truth, analysis),
    )
