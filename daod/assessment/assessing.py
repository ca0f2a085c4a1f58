"""Assesses one model, or two against each other."""

from dataclasses import dataclass
from typing import Literal

from daod.assessment.stability import Stability, more_stable, stability
from daod.assessment.views import detections_by_view
from daod.data import Dataset
from daod.detector.transfer import earlier_places
from daod.errors import DaodError
from daod.inference.found import Found
from daod.model import Model

NO_ACCURACY = "Stability ranks models on the same images, and is not an accuracy"


@dataclass(frozen=True)
class Assessed:
    """A model's detections on a set of images, and their stability."""

    name: str
    classes: tuple[str, ...]
    found: list[Found]
    """The detections in each unchanged image."""
    stability: Stability


def assess(model: Model, name: str, images: Dataset) -> Assessed:
    """Run the model on every view of the images, and measure how stable its detections are."""
    by_image = detections_by_view(model, images)
    plain = [views[0] for views in by_image]
    return Assessed(name, model.classes, plain, stability(by_image, len(model.classes)))


@dataclass(frozen=True)
class Comparison:
    """Two models on the same images, and on the classes that both have."""

    models: tuple[Assessed, Assessed]
    labels: tuple[list[int], list[int]]
    """Each model's labels for the shared classes, in the same order."""

    @property
    def stabilities(self) -> list[Stability]:
        return [model.stability.of_classes(labels) for model, labels in zip(self.models, self.labels, strict=True)]

    @property
    def winner(self) -> Literal[0, 1] | None:
        return more_stable(*self.stabilities)

    def verdict(self) -> str:
        first, second = self.models
        figures = [
            f"{one.score:.1f} for {model.name}" for one, model in zip(self.stabilities, self.models, strict=True)
        ]
        basis = f"On {len(first.found):,} images, the stability is {' and '.join(figures)}"
        if len(self.labels[0]) < max(len(first.classes), len(second.classes)):
            basis += (
                f", over the classes that both have ({', '.join(first.classes[label] for label in self.labels[0])})"
            )
        if (winner := self.winner) is None:
            return f"Cannot tell which is better. {basis}."
        return f"Probably better: {self.models[winner].name}. {basis}."


def shared_labels(first: Model, second: Model) -> tuple[list[int], list[int]]:
    """Each model's labels for the classes that both have. Raises DaodError if there are none."""
    places = earlier_places(first.classes, second.classes)
    if not places:
        raise DaodError(
            f"The models share no class: one has {', '.join(first.classes)}, the other {', '.join(second.classes)}"
        )
    return list(places), list(places.values())
