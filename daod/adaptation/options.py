"""The options of `daod train`, and the data and the method that they name. Importing this does not import torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from tyro.conf import Suppress, arg

from daod.data import Dataset, ReadOptions, checked, combined, read_dataset
from daod.data.dataset import name_key
from daod.errors import DaodError
from daod.runtime.device import Machine
from daod.runtime.files import model_file

if TYPE_CHECKING:
    from daod.detector.settings import DetectorSettings
    from daod.methods import Method

MethodName = Literal["teacher", "source-only", "rpa", "rpa-source-only", "dapro"]
ScaleName = Literal["demo", "small", "paper"]
LABELLED_TARGET_SHARE = 1 / 3
WITHOUT_TARGET = ("source-only", "rpa-source-only")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """What to train, on which data, and where."""

    source: tuple[Path, ...] = ()
    """One or more labelled data sets, in any mix of formats."""
    target: tuple[Path, ...] = ()
    """One or more sets of images of the domain to adapt to. Their labels are never read."""
    target_labelled: tuple[Path, ...] = ()
    """Labelled images of the target's domain. However few they are, they make up a third of the labelled batches."""
    init: Path | None = None
    """A model to start from: an earlier run, or torchvision's Faster R-CNN. With it, --source may be left out."""
    out: Path | None = None
    """The folder for model.safetensors and the checkpoints."""
    method: MethodName = "teacher"
    """`source-only` is the default method's network and recipe without adaptation, and needs no target."""
    classes: tuple[str, ...] = ()
    """By default, every class that has a box in the source."""
    domains: tuple[str, str] | None = None
    """For DA-Pro's prompts: a word for the source and one for the target, such as clear foggy."""
    scale: ScaleName | None = None
    """By default `paper` on a GPU and `small` on a CPU."""
    steps: int | None = None
    """The total over all stages, which shrink in proportion."""
    set: tuple[str, ...] = ()
    """Changes to the recipe, each as KEY=VALUE, such as lr=0.0005 or backbone=resnet50. `daod settings` lists them."""
    batches: int | None = None
    """The batches whose gradients each step averages. By default, one for each process."""
    seed: int = 0
    weights: str | None = None
    """A file of the backbone's pretrained weights, in place of the download."""
    read_options: Annotated[ReadOptions, arg(name="reader")] = field(default_factory=ReadOptions)
    machine: Machine = field(default_factory=Machine)
    techniques: Suppress[tuple[Any, ...]] = ()
    """The settings of further techniques, for the last stage."""

    def check(self) -> None:
        """Refuse what no run could do. The command line checks names by itself, and Python does not."""
        if self.method not in get_args(MethodName) or self.scale not in (None, *get_args(ScaleName)):
            raise DaodError(f"There is no method {self.method!r} at scale {self.scale!r}; see `daod train --help`")
        if self.seed < 0:
            raise DaodError(f"--seed must not be negative, and is {self.seed}")
        if self.init and self.weights and "dapro" not in self.method:
            raise DaodError("--init replaces the pretrained weights, so it takes no --weights")
        if self.init and not self.has_labels and self.method != "teacher":
            raise DaodError(f"--method {self.method} needs --source; only the default method adapts without one")

    @property
    def has_labels(self) -> bool:
        return bool(self.source or self.target_labelled)

    @cached_property
    def start(self) -> "DetectorSettings | None":
        """The settings of the --init model."""
        if self.init is None:
            return None
        from daod.detector.weights import read_model, stored_settings

        path = model_file(self.init)
        return stored_settings(read_model(path)[1], path)

    def _classes_without_labels(self) -> tuple[str, ...]:
        assert self.start
        known = {name_key(name): name for name in self.start.classes}
        if unknown := [name for name in self.classes if name_key(name) not in known]:
            raise DaodError(f"{self.init}: has no class {unknown[0]!r}, and there is no --source to learn it from")
        return tuple(dict.fromkeys(known[name_key(name)] for name in self.classes)) or self.start.classes

    def read_domains(self, *others: Dataset) -> tuple[Dataset, Dataset]:
        """The labelled images and the target. Their problems are reported together with those of `others`.

        Without any labels, the first is the target's images with the classes of the --init model, and no box.
        """
        sources = [read_dataset(path, "source", self.read_options) for path in self.source]
        labelled = [read_dataset(path, "source", self.read_options) for path in self.target_labelled]
        targets = [read_dataset(path, "target", self.read_options) for path in self.target]
        checked(*sources, *labelled, *targets, *others)
        target = combined(targets or labelled or sources)
        if not self.has_labels:
            return replace(target.unlabelled(), classes=self._classes_without_labels()), target
        for dataset in labelled:
            dataset.for_training()  # which refuses a set without a box
        source = combined([*sources, *labelled]).for_training(self.classes)
        if count := sum(map(len, labelled)):
            wanted = LABELLED_TARGET_SHARE / (1 - LABELLED_TARGET_SHARE) * (len(source) - count)
            repeats = max(round(wanted / count) - 1, 0)
            source = replace(source, samples=[*source.samples, *list(source.samples[-count:]) * repeats])
        return source, target

    def recipe_options(self) -> dict[str, Any]:
        """The options from which the recipe follows, as JSON's types."""
        return {
            "method": self.method,
            "scale": self.scale or self.machine.default_scale(),
            "steps": self.steps,
            "domains": list(self.domains or ()),
            "set": sorted(self.set),
            "techniques": [technique.key for technique in self.techniques],
        }

    def method_for(self, source: Dataset | None) -> "Method":
        """Without a source, the method takes typical sizes in place of those of the data."""
        from daod.methods import Teacher, named_method
        from daod.methods.sizes import most_objects

        method = replace(
            named_method(self.method, self.domains),
            scale=self.scale or self.machine.default_scale(),
            steps=self.steps,
            weights=self.weights,
            start=self.start,
            extra_techniques=self.techniques,
            overrides=self.set,
        )
        if source is None:
            return method
        if isinstance(method, Teacher) and not self.has_labels:
            return method.for_target_alone(source)
        return replace(method.for_source(source), most_objects=most_objects(source))
