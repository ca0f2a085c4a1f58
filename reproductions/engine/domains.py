"""The data that a scenario runs on: the paper's own, or a stand-in."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from daod.data import Dataset, ReadOptions, checked, read_dataset
from daod.data.official import OFFICIAL
from daod.data.proposals import with_proposals
from daod.data.translated import with_translated_images
from daod.errors import DaodError
from daod.runtime.progress import say
from reproductions.tables import Scenario

PLAIN_FOLDERS = ("train", "training", "images", "source", "target", "data", "annotations")


@dataclass(frozen=True, kw_only=True)
class Domains:
    """The data sets of one scenario."""

    source: Dataset
    target: Dataset
    """It has no labels."""
    labelled_target: Dataset | str
    """The target with its labels, for oracles alone. If it has none, this says so."""
    test: Dataset
    differences: tuple[str, ...] = ()
    """How this is not the paper's data. It is empty if it is."""
    stand_in_name: str | None = None
    """What tables call a stand-in, such as day → fog."""
    translated: Dataset | None = None
    """The source with the target's look."""

    def with_given_files(self, translated: Path | None, proposals: Path | None) -> "Domains":
        changed = self
        if proposals:
            sets = {name: data for name, data in vars(self).items() if isinstance(data, Dataset)}
            attached: dict[str, Any] = {name: with_proposals(data, proposals) for name, data in sets.items()}
            changed = replace(self, **attached)
        return replace(changed, translated=with_translated_images(changed.source, translated) if translated else None)

    @property
    def corrections(self) -> list[str]:
        """The publishers' known errors that were mended in reading."""
        return list(dict.fromkeys(line for data in (self.source, self.target, self.test) for line in data.corrections))

    def record(self) -> dict[str, Any]:
        """What results.json says of the data."""
        sets = {"source": self.source, "target": self.target, "test": self.test, "translated": self.translated}
        facts = {
            name: {"images": len(data), "fingerprint": data.fingerprint, **data.variant}
            for name, data in sets.items()
            if data
        }
        return {**facts, "classes": list(self.source.classes), "name": self.stand_in_name}


class MissingDataError(DaodError):
    """A scenario's data set is not under the root."""


def _labelled_target(read: Callable[[], Dataset], classes: Sequence[str]) -> Dataset | str:
    try:
        labelled = read()
        if labelled.problems:
            raise DaodError(labelled.problems[0])
        return labelled.for_training(classes)
    except DaodError as error:
        return f"an oracle needs the target's labels: {error}"


def pair_name(source: Path, target: Path) -> str:
    """Such as `day → fog`, for `data/day/train` and `data/fog/train`."""
    paths = [Path(os.path.abspath(path)) for path in (source, target)]  # noqa: PTH100
    telling = [[part for part in path.with_suffix("").parts if part.lower() not in PLAIN_FOLDERS][-1] for path in paths]
    if telling[0] == telling[1]:
        return f"{telling[0]}: {paths[0].stem} → {paths[1].stem}"
    return " → ".join(telling)


def stand_in(paths: tuple[Path, Path, Path], classes: Sequence[str], options: ReadOptions, difference: str) -> Domains:
    """A user's source, target and test set."""
    source_path, target_path, test_path = paths
    source = read_dataset(source_path, "source", options)
    target = read_dataset(target_path, "target", options)
    test = read_dataset(test_path, "test", options)
    checked(source, target, test)
    source = source.for_training(classes)
    return Domains(
        source=source,
        target=target,
        labelled_target=_labelled_target(lambda: read_dataset(target_path, "source", options), source.classes),
        test=test.for_testing(source.classes),
        differences=(difference,),
        stand_in_name=pair_name(source_path, target_path),
    )


def official(scenario: Scenario, root: Path, options: ReadOptions) -> Domains:
    """The paper's own sets under its protocol: no ignored regions, and difficult objects count in training only."""
    sources, targets = OFFICIAL[scenario.source], OFFICIAL[scenario.target]
    splits = (sources, "train"), (targets, "train"), (targets, scenario.test_split)
    if missing := {found.title: found.missing(root, split) for found, split in splits if not found.parts(root, split)}:
        raise MissingDataError("\n".join(missing.values()))
    source = sources.read(root, "train", "source", options)
    target = targets.read(root, "train", "target", options)
    test = targets.read(root, scenario.test_split, "test", options)
    checked(source, target, test)
    differences = []
    for (found, split), dataset in zip(splits, (source, target, test), strict=True):
        if (partial := found.shortfall(split, dataset)) and partial not in differences:
            say(f"{partial}. {found.advice(root)}")
            differences.append(partial)

    def read_labelled_target() -> Dataset:
        return targets.read(root, "train", "source", options).without_regions(use_difficult=True)

    return Domains(
        source=source.without_regions(use_difficult=True).for_training(scenario.classes),
        target=target,
        labelled_target=_labelled_target(read_labelled_target, scenario.classes),
        test=test.without_regions(use_difficult=False).for_testing(scenario.classes),
        differences=tuple(differences),
    )
