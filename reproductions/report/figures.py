"""The HTML report's charts and pictures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from daod.data import Dataset, Kind
from daod.data.images import read_image
from daod.reporting.drawing import draw_box, draw_detections
from daod.reporting.pages import as_jpeg
from daod.runtime import tensor_files
from daod.training.run import Run
from reproductions.engine import measuring
from reproductions.engine.cells import Cell
from reproductions.engine.results_file import Results
from reproductions.engine.sweep import Entry
from reproductions.report.charts import STYLE, chart, encoded
from reproductions.report.sheets import Section
from reproductions.tables import Paper, Strip

IMAGES = 3
SMOOTHED_POINTS = 60


class Tested(NamedTuple):
    """A row's run with the first seed, whose detections on the test set are stored."""

    entry: Entry
    run: Run
    test: Dataset


class Figures(NamedTuple):
    """The images of report.html."""

    charts: dict[tuple[int, str], list[bytes]]
    """PNG files, by table and scenario."""
    pictures: list[tuple[str, list[Strip]]]
    """Titled rows of JPEG files with their captions."""


def _plot_losses(axes: Axes, runs: Mapping[str, Run]) -> None:
    most_steps = max(sum(stage.steps for stage in run.recipe.stages) for run in runs.values())
    window = math.ceil(most_steps / SMOOTHED_POINTS)
    for name, run in runs.items():
        stored = (tensor_files.load(path, "checkpoint")[0] for path in run.checkpoints if path.exists())
        losses = np.concatenate([[], *(tensors["history"].numpy() for tensors in stored)])
        steps = np.flatnonzero(np.isfinite(losses))
        groups = [group for group in np.split(steps, range(window, len(steps), window)) if len(group)]
        axes.plot([group.mean() for group in groups], [losses[group].mean() for group in groups], label=name)
    axes.set(title="Training loss; each stage has its own terms", xlabel="Step")


def _plot_precision_recall(axes: Axes, runs: Mapping[str, Run], test: Dataset) -> None:
    """The precision-recall curves of the class with the most objects."""
    label = int(np.argmax(list(test.counts().values())))
    for run in runs.values():
        axes.plot(*measuring.measurement(run, test, ["hard"]).main.curve(label))
    axes.set(
        title=f"Class {test.classes[label]}, at IoU 0.5",
        xlabel="Recall",
        ylabel="Precision",
        xlim=(0, 1),
        ylim=(0, 1.02),
    )


def _curves(runs: Mapping[str, Run], test: Dataset) -> bytes:
    figure, (left, right) = chart(2, height=3.4 + 0.2 * (len(runs) // 3))
    _plot_losses(left, runs)
    _plot_precision_recall(right, runs, test)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return encoded(figure)


def _true_boxes_chart(cells: Sequence[Cell], titles: Mapping[str, str]) -> bytes:
    """A chart of each row's mAP with and without the true boxes among its proposals, and of its proposal recall."""
    figure, (left, right) = chart(2)
    places = np.arange(len(cells))
    names = [titles[cell["row"]] for cell in cells]
    left.barh(places - 0.2, [cell["measured"] or 0 for cell in cells], 0.4, label="As usual")
    left.barh(places + 0.2, [cell["with_true_boxes"] for cell in cells], 0.4, label="True boxes added to the proposals")
    right.barh(places, [cell["proposal_recall"] for cell in cells], 0.6, color="grey")
    for axes, title in ((left, "Figure 1a: measured mAP"), (right, "Figure 1b: measured proposal recall at IoU 0.5")):
        axes.set(title=title, yticks=places, yticklabels=names, ylim=(len(cells) - 0.5, -0.5))
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    return encoded(figure)


def _side_by_side(runs: Mapping[str, Run], test: Dataset, shown: Sequence[int]) -> Iterator[Strip]:
    """For each shown image, its true boxes and then each run's detections."""
    results = {name: measuring.stored_results(run, test)["hard"] for name, run in runs.items()}
    for index in shown:
        sample = test.samples[index]
        image = read_image(sample.path)
        truth = image.copy()
        is_object = sample.kinds == Kind.OBJECT
        for box, label in zip(sample.boxes[is_object], sample.labels[is_object], strict=True):
            draw_box(truth, box, label, test.classes[label])
        strip = [(f"{sample.path.name}, true boxes", as_jpeg(truth))]
        for name, found in results.items():
            _, boxes, labels, scores = found.select(found.images == index)
            strip.append((name, as_jpeg(draw_detections(image, boxes, labels, scores, classes=test.classes))))
        yield strip


def _charts(paper: Paper, results: Results, section: Section, tested: Sequence[Tested]) -> Iterator[bytes]:
    """The charts of one section, as PNG files. `tested` holds that section's rows."""
    first = tested[0]
    yield _curves({section.row_titles[one.entry.row.name]: one.run for one in tested}, first.test)
    own_cells = (cell for cell in results["cells"] if (cell["table"], cell["scenario"]) == section.place)
    cells = [cell for cell in own_cells if "with_true_boxes" in cell]
    if cells and first.entry.row.name in paper.pictured[:2]:  # a table that starts from source-only, and no ablation
        yield _true_boxes_chart(cells, section.row_titles)


def _pictures(paper: Paper, tested: Sequence[Tested]) -> Iterator[tuple[str, list[Strip]]]:
    """Titled rows of example detections, from the scenario that the paper pictures, or else the first one run."""
    pictured = [one for one in tested if one.entry.row.name in paper.pictured]
    if not pictured:
        return
    tests = {one.entry.scenario.name: one.test for one in pictured}
    scenario = paper.pictured_scenario if paper.pictured_scenario in tests else next(iter(tests))
    pictured.sort(key=lambda one: paper.pictured.index(one.entry.row.name))
    runs = {one.entry.row.name: one.run for one in pictured if one.entry.scenario.name == scenario}
    test = tests[scenario]
    with_objects = [index for index, sample in enumerate(test.samples) if (sample.kinds == Kind.OBJECT).any()]
    shown = with_objects[:: max(len(with_objects) // IMAGES, 1)][:IMAGES]
    yield "Detections that score 0.5 or more", list(_side_by_side(runs, test, shown))
    if paper.pictures:
        yield from paper.pictures(runs, test, shown)


@matplotlib.rc_context(STYLE)
def figures(paper: Paper, results: Results, sections: Sequence[Section], tested: Sequence[Tested]) -> Figures:
    """Curves for each section, and pictures for one scenario."""
    charts = {}
    for section in sections:
        own = [one for one in tested if (one.entry.table.number, one.entry.scenario.name) == section.place]
        if own:
            charts[section.place] = list(_charts(paper, results, section, own))
    return Figures(charts, list(_pictures(paper, tested)))
