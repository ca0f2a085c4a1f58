"""`daod evaluate`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from daod.cli.running import JsonFlag, check_min_score, print_scores, table
from daod.data import ReadOptions, open_dataset
from daod.errors import DaodError
from daod.runtime.device import DetectingMachine, keep_freed_memory
from daod.runtime.files import model_file
from daod.runtime.progress import say
from daod.scoring import write_results
from daod.scoring.evaluation_page import unused_page, write_evaluation_page


def _print_thresholds(thresholds: Mapping[str, Any]) -> None:
    named = list(thresholds["classes"].items())
    if len(named) > 1:
        named.append(("All together", thresholds["all"]))
    rows = [
        [name, *([best["threshold"], best["precision"], best["recall"], best["f1"]] if best else [None] * 4)]
        for name, best in named
    ]
    print("\n" + table(rows, ["Class", "Best threshold", "Precision", "Recall", "F1"], ["", "", ".1f", ".1f", ".1f"]))


@dataclass(frozen=True)
class Evaluate:
    """Run a model on a labelled data set, score it, and write a page of its thresholds and errors."""

    model: Positional[Path]
    """A model.safetensors that `daod train` wrote, its folder, or a checkpoint."""
    data: Positional[Path]
    """A labelled data set. Of several splits, the validation or test one is taken."""
    classes: tuple[str, ...] = ()
    """Score these of the model's classes alone."""
    page: Path | None = None
    """A new file for the page. By default it is evaluation.html beside the model, numbered if that name is taken."""
    no_page: bool = False
    """Write no page."""
    min_score: float | None = None
    """The threshold at which the page shows errors. By default it is the one with the best F1."""
    detections: Path | None = None
    """Also write the detections to this new file, as COCO results with the data set's own ids."""
    max_detections: int | None = None
    """The most for one image. By default it is the model's own limit, which follows from its training data."""
    no_tiles: bool = False
    """Shrink a large image as a whole. That is faster, and loses its small objects."""
    json: JsonFlag = False
    read_options: Annotated[ReadOptions, arg(name="reader")] = field(default_factory=ReadOptions)
    machine: DetectingMachine = field(default_factory=DetectingMachine)

    def _check_options(self) -> None:
        if self.no_page and (self.page or self.min_score is not None):
            raise DaodError("--no-page does not go with --page or --min-score, which are for the page")
        if self.min_score is not None:
            check_min_score(self.min_score)
        if self.page and self.detections and self.page.resolve() == self.detections.resolve():
            raise DaodError(f"{self.page}: cannot be both the --page and the --detections")
        for path in (self.page, self.detections):
            if path and path.exists():
                raise DaodError(f"{path}: exists already")

    def run(self) -> None:
        self._check_options()
        path = model_file(self.model)
        dataset = open_dataset(self.data, "test", self.read_options)
        from daod.model import Model
        from daod.runtime import processes

        keep_freed_memory()
        model = Model.load(path, self.machine, self.max_detections, tiles=not self.no_tiles)
        with processes.joined(model.detector.device):
            scores, truth, results = model.test(dataset, self.classes)
            if not processes.first():
                return
        print_scores(scores, self.json)  # first, so that a file that cannot be written does not lose them
        if not self.json:
            _print_thresholds(scores["thresholds"])
        if self.detections:
            write_results(self.detections, truth, results)
        if not self.no_page:
            with nullcontext(self.page) if self.page else unused_page(path.parent) as page:
                write_evaluation_page(page, self.model, truth, results, scores, self.min_score)
            say(f"Wrote {page}, which shows the thresholds, the errors and the worst images")
