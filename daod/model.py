"""A trained detector, as its users hold it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from daod.data import Dataset, ReadOptions, open_dataset
from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.weights import read_model, restore
from daod.errors import DaodError
from daod.inference.batched import Variant, detect
from daod.inference.evaluation import Evaluation, evaluate
from daod.inference.inputs import Picture, each_picture, load_inputs
from daod.runtime import extras
from daod.runtime.device import Machine
from daod.runtime.files import model_file
from daod.runtime.progress import say

Prediction = dict[str, Tensor]
OVERLAP_WARNINGS = {
    "source": "{shared:,} of the {total:,} test images are in the source too, so the score will flatter",
    "target": "{shared:,} of the {total:,} test images are in the target too, without their labels",
}


def warn_of_shared_images(test: Dataset, training_images: Mapping[str, Iterable[str]]) -> None:
    """`training_images` has the digests of the `source` and of the `target`."""
    for domain, digests in training_images.items():
        seen = set(digests)
        if shared := sum(sample.digest in seen for sample in test.samples):
            say(OVERLAP_WARNINGS[domain].format(shared=shared, total=len(test)))


class Model:
    """Finds objects in images. `daod.train` and `daod.load` give one."""

    def __init__(
        self, detector: FasterRcnn, *, half: bool = False, training_images: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self.detector = detector
        self.half = half
        self.training_images = training_images or {}

    @classmethod
    def load(cls, path: Path, machine: Machine, max_detections: int | None = None, *, tiles: bool = True) -> Self:
        path = model_file(path)
        tensors, header = read_model(path)
        detector = restore(tensors, header, path, machine)
        if max_detections is not None:
            if max_detections < 1:
                raise DaodError(f"--max-detections must be at least 1, not {max_detections}")
            settings = detector.settings.with_max_detections(max_detections)
            detector.settings = replace(settings, head=replace(settings.head, more_for_tiles=False))
        if not tiles:
            detector.settings = replace(detector.settings, image_size=None)
        return cls(detector, half=machine.half, training_images=header.get("training_images"))

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that a prediction's labels index."""
        return self.detector.settings.classes

    def stream(self, images: Picture | Iterable[Picture]) -> Iterator[Prediction]:
        """As `predict`, but lazily, so that memory does not grow with the number of images."""
        inputs = load_inputs(each_picture(images), self.detector.settings)
        for result in detect(inputs, [Variant(self.detector)], half=self.half):
            (found,) = result.detections
            prediction = {
                "boxes": torch.from_numpy(found.boxes).float(),
                "labels": torch.from_numpy(found.labels),
                "scores": torch.from_numpy(found.scores),
            }
            if result.moment:
                number, time = result.moment
                prediction |= {"frame": torch.tensor(number), "time": torch.tensor(time, dtype=torch.float64)}
            yield prediction

    def predict(self, images: Picture | Iterable[Picture]) -> list[Prediction]:
        """For each image: `boxes`, as `[N, 4]` corners in its upright pixels; `labels`; and `scores`, best first.

        An image is a path, a PIL image, an `[H, W, 3]` or `[H, W]` NumPy array, or a `[3, H, W]` tensor. Channels are
        in RGB order, so reverse those of OpenCV. A further first axis makes a batch.

        The path of a video gives a prediction for each frame, which also has its `frame` number and `time` in seconds.
        """
        return list(self.stream(images))

    def test(self, dataset: Dataset, classes: Sequence[str] = ()) -> Evaluation:
        """The scores on a labelled data set, and the detections that they come from."""
        warn_of_shared_images(dataset, self.training_images)
        return evaluate(self.detector, dataset, [classes] if isinstance(classes, str) else classes, half=self.half)

    def evaluate(
        self,
        data: str | PathLike[str] | Dataset,
        read_options: ReadOptions | None = None,
        *,
        classes: Sequence[str] = (),
    ) -> dict[str, Any]:
        """The scores that `daod evaluate --json` prints, in percent, of all classes or of these alone."""
        dataset = data if isinstance(data, Dataset) else open_dataset(Path(data), "test", read_options)
        return self.test(dataset, classes).scores

    def export(
        self,
        path: str | PathLike[str],
        *,
        batch: int | Literal["any"] | None = None,
        size: tuple[int, int] | None = None,
        half: bool = False,
    ) -> None:
        """Write the whole model, from resizing to suppression, as one ONNX file.

        By default it takes one image of any size. With a `batch`, or a fixed `size` as (width, height), it takes a
        batch of images and pads its outputs. With `half`, its layers are in float16.
        """
        extras.require("export", "Exporting to ONNX")
        from daod.inference.onnx_export import GraphOptions, export_onnx  # the exporter takes seconds to import

        export_onnx(self.detector, Path(path), GraphOptions(batch=batch, size=size, half=half))
