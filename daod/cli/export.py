"""`daod export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

import daod
from daod.errors import DaodError
from daod.runtime.files import model_file
from daod.runtime.progress import say


@dataclass(frozen=True)
class Export:
    """Write a model as one ONNX file. By default it takes an image of any size, and gives boxes, labels and scores."""

    model: Positional[Path]
    """A model.safetensors that `daod train` wrote, or its folder."""
    out: Path
    """A new file."""
    batch: Annotated[int | Literal["any"] | None, arg(metavar="COUNT|any")] = None
    """Take this many images of one size at once, or any number. The outputs are then padded to a fixed length."""
    size: Annotated[tuple[int, int] | None, arg(metavar="WIDTH HEIGHT")] = None
    """Take a batch of images of this size alone, so that the graph has fixed shapes. The batch is 1 by default."""
    half: bool = False
    """Store and run the layers in float16, for a GPU. The inputs and outputs keep their types."""
    max_detections: int | None = None
    """The most for one image. By default it is the model's own limit, which follows from its training data."""

    def run(self) -> None:
        if self.out.exists():
            raise DaodError(f"{self.out}: exists already")
        path = model_file(self.model)  # before torch is imported, which takes seconds
        model = daod.load(path, device="cpu", max_detections=self.max_detections)
        model.export(self.out, batch=self.batch, size=self.size, half=self.half)
        say(f"Wrote {self.out}")
