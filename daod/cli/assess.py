"""`daod assess`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from daod.cli.running import JsonFlag, check_min_score, table
from daod.data import Dataset, open_dataset
from daod.data.dataset import spread_over
from daod.errors import DaodError
from daod.reporting.drawing import SHOWN_SCORE
from daod.runtime.device import DetectingMachine, keep_freed_memory
from daod.runtime.files import ASSESSMENT, COMPARISON, LABEL_NEXT, model_file, owning, write_json
from daod.runtime.progress import say

FORMAT = 1


@dataclass(frozen=True)
class Assess:
    """Without labels: say which of two models is probably better, and which images are most worth labelling."""

    model: Positional[Path]
    """A model.safetensors that `daod train` wrote, its folder, or a checkpoint."""
    images: Positional[Path]
    """Images or videos, as for `daod train --target`. Their labels are never read."""
    out: Path
    """A new folder for assessment.json, the images to label, and the page of a comparison."""
    against: Path | None = None
    """Another model, to compare with."""
    label_next: int = 50
    """How many images to suggest for labelling."""
    min_score: float = SHOWN_SCORE
    """Of the boxes that those images come with."""
    max_images: int | None = None
    """Assess at most this many, evenly spaced. By default all are."""
    json: JsonFlag = False
    machine: DetectingMachine = field(default_factory=DetectingMachine)

    def _check_options(self) -> None:
        check_min_score(self.min_score)
        for option, count in (("--label-next", self.label_next), ("--max-images", self.max_images)):
            if count is not None and count < 1:
                raise DaodError(f"{option} must be at least 1, not {count}")
        for name in (ASSESSMENT, LABEL_NEXT, *[COMPARISON] * bool(self.against)):
            if (self.out / name).exists():
                raise DaodError(f"{self.out / name}: exists already; choose another --out, or delete it")

    def _assess(self, files: list[Path], images: Dataset) -> dict[str, Any]:
        """Write everything but assessment.json, and give what that holds."""
        from daod.assessment.assessing import NO_ACCURACY, Comparison, assess, shared_labels
        from daod.assessment.label_next import file_names, worth_labelling, write_for_labelling
        from daod.assessment.page import write_comparison_page
        from daod.model import Model

        keep_freed_memory()
        model, *others = (Model.load(file, self.machine) for file in files)
        labels = [shared_labels(model, other) for other in others]
        some = spread_over(images, self.max_images or len(images))
        own = assess(model, str(self.model), some)
        results: dict[str, Any] = {
            "format": FORMAT,
            "images": len(some),
            "score": own.stability.score,
            "classes": dict(zip(own.classes, own.stability.by_class().tolist(), strict=True)),
            "against": None,
            "better": None,
            "verdict": f"{NO_ACCURACY}. Give a second model with --against.",
        }
        if others:
            comparison = Comparison((own, assess(others[0], str(self.against), some)), labels[0])
            results["against"] = comparison.models[1].stability.score
            results["better"] = None if (winner := comparison.winner) is None else comparison.models[winner].name
            results["verdict"] = f"{comparison.verdict()} {NO_ACCURACY}."
            write_comparison_page(self.out / COMPARISON, "Two models on the same images", comparison, some)
            say(f"Wrote {self.out / COMPARISON}, which shows both models' detections")

        names = dict(zip(images.samples, file_names(images), strict=True))
        rows = [
            (names[some.samples[place]], some.samples[place], own.found[place].reaching(self.min_score))
            for place in worth_labelling(some, own.stability, self.label_next)
        ]
        write_for_labelling(self.out / LABEL_NEXT, rows, own.classes)
        say(f"Wrote {self.out / LABEL_NEXT}, with {len(rows):,} images to label and the model's boxes in them")
        return results | {"label_next": [name for name, _, _ in rows]}

    def run(self) -> None:
        self._check_options()
        files = [model_file(path) for path in (self.model, self.against) if path]
        images = open_dataset(self.images, "target")
        with owning(self.out):
            results = self._assess(files, images)
            write_json(self.out / ASSESSMENT, results)
        if self.json:
            print(json.dumps(results))
            return
        rows = [*map(list, results["classes"].items()), ["Mean", results["score"]]]
        print(table(rows, ["Class", "Stability"]), results["verdict"], sep="\n\n")
