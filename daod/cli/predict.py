"""`daod predict`."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

import daod
from daod.cli.running import check_min_score
from daod.data import Dataset, checked, read_dataset, relative_names
from daod.data.checks import counted, listed
from daod.errors import DaodError
from daod.inference.prediction_folder import PredictionFolder, describe_work
from daod.reporting.drawing import SHOWN_SCORE
from daod.runtime.device import DetectingMachine, keep_freed_memory
from daod.runtime.files import DETECTIONS, model_file
from daod.runtime.progress import say


@dataclass(frozen=True)
class Predict:
    """Find objects in images and videos, and write them as COCO detections."""

    model: Positional[Path]
    """A model.safetensors that `daod train` wrote, or its folder."""
    images: Positional[Path]
    """An image, a video, a folder of them at any depth, or a data set, whose own ids the detections then have."""
    out: Path
    """The folder for detections.json. The same command goes on with unfinished work; nothing else is overwritten."""
    pictures: bool = False
    """Also write each image and video with its boxes drawn."""
    labels: tuple[Literal["yolo", "voc"], ...] = ()
    """Also write label files of the images for a labelling tool, marked as model-labelled."""
    min_score: float = SHOWN_SCORE
    """Of the boxes in pictures and label files. detections.json holds all."""
    max_detections: int | None = None
    """The most for one image. By default it is the model's own limit, which follows from its training data."""
    no_tiles: bool = False
    """Shrink a large image as a whole. That is faster, and loses its small objects."""
    machine: DetectingMachine = field(default_factory=DetectingMachine)

    def _read_images(self) -> Dataset:
        """Its `problems` are the images that cannot be read, which do not stop the others."""
        dataset = read_dataset(self.images, "predict")
        if not any(sample.digest for sample in dataset.samples):
            raise DaodError(listed(dataset.problems))
        images = [sample for sample in dataset.samples if not sample.video]
        if self.labels and not images:
            raise DaodError(f"{self.images}: --labels writes a file for each image, and none for the frames of a video")
        if self.labels and len(images) < len(dataset):
            say("--labels writes a file for each image, and none for the frames of the videos")
        if len({image.id for image in images}) < len(images):
            pairs = zip(dataset.samples, relative_names(dataset), strict=True)
            dataset = replace(dataset, samples=[replace(sample, id=name.as_posix()) for sample, name in pairs])
        return dataset

    def run(self) -> None:
        check_min_score(self.min_score)
        weights = model_file(self.model)
        outputs = ("pictures", *self.labels) if self.pictures else self.labels
        folder = PredictionFolder(self.out, tuple(dict.fromkeys(outputs)), self.min_score)
        folder.check_free()  # before the images, which can take long to check
        dataset = self._read_images()
        folder.check_names(dataset)
        keep_freed_memory()
        model = daod.load(self.model, max_detections=self.max_detections, tiles=not self.no_tiles, **vars(self.machine))
        checked(replace(dataset, classes=(), problems=()))
        with weights.open("rb") as file:
            model_digest = hashlib.file_digest(file, "sha256").hexdigest()
        settings = {
            "MODEL": model_digest,
            "IMAGES": str(self.images.resolve()),
            "--max-detections": self.max_detections,
            "--no-tiles": self.no_tiles,
        }
        outcome = folder.fill(model, dataset, settings)
        say(
            f"Wrote {counted(outcome.detections, 'detection')} in {describe_work(outcome.images, outcome.frames)} "
            f"to {self.out / DETECTIONS}"
        )
        if outcome.failures:
            raise DaodError(
                f"{listed(outcome.failures)}\n"
                "Everything else is done. Mend or remove these, and the same command will finish the rest."
            )
