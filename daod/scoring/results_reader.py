"""Reading COCO's results file."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from daod.data import Dataset
from daod.data.checks import counted
from daod.data.dataset import DROPPED_CLASS, name_key
from daod.data.formats.coco import UNNAMED, id_key
from daod.data.label_files import read_json
from daod.errors import DaodError
from daod.runtime.progress import say
from daod.scoring.image_names import ELSEWHERE, match_file_names
from daod.scoring.results import Results
from daod.scoring.voc import Matches

FROM_ONE = "If its classes count from 1, as Ultralytics writes them, add --first-class-id 1"


class Reference(NamedTuple):
    """How a detection refers to its image or its class: by an id, and perhaps by a name too."""

    id: int | str
    name: str | None

    @property
    def text(self) -> str | None:
        """Its name, or else an id that is no number, which may serve as one."""
        return self.id if self.name is None and isinstance(self.id, str) else self.name


@dataclass(frozen=True)
class ResultsFile:
    """The detections in a file, before they are matched to a data set."""

    path: Path
    images: list[Reference]
    classes: list[Reference]
    values: np.ndarray
    """`[N, 5]`: x, y, width, height and score."""

    @classmethod
    def read(cls, path: Path | str) -> "ResultsFile":
        """A list of detections, or a whole COCO file whose annotations have scores."""
        content = read_json(path)
        whole = content if isinstance(content, dict) else {"annotations": content}
        if not isinstance(whole.get("annotations"), list):
            raise DaodError(f"{path}: is not a COCO results file, which is a list of detections")
        images, classes, values = [], [], []
        place = "its list of images or categories"
        try:
            file_names = {id_key(image["id"]): image.get("file_name") for image in whole.get("images") or ()}
            class_names = {id_key(row["id"]): row["name"] for row in whole.get("categories") or ()}
            # Many rows have the same image and class, and each is looked up once.
            image_of = functools.cache(functools.partial(_reference, names=file_names))
            class_of = functools.cache(functools.partial(_reference, names=class_names))
            for number, row in enumerate(whole["annotations"]):
                place = f"detection {number}"
                images.append(image_of(row["image_id"], row.get("file_name")))
                classes.append(class_of(row["category_id"], row.get("category_name")))
                x, y, width, height = map(float, row["bbox"])
                values.append((x, y, width, height, float(row["score"])))
        except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else f"is not valid: {error}"
            raise DaodError(f"{path}: {place} {cause}") from error
        table = np.array(values, float).reshape(-1, 5)
        if len(bad := np.flatnonzero(~np.isfinite(table).all(1) | (table[:, 2:4] < 0).any(1))):
            raise DaodError(f"{path}: detection {bad[0]} has a negative size, or a number that is not finite")
        return cls(Path(path), images, classes, table)

    def class_names(self) -> list[str]:
        """The names by which the file gives classes."""
        return list(dict.fromkeys(found.text for found in dict.fromkeys(self.classes) if found.text))

    def renamed(self, new_names: Mapping[str, str]) -> "ResultsFile":
        by_key = {name_key(old): new for old, new in new_names.items()}
        table = {
            found: found._replace(name=by_key.get(name_key(found.text or ""), found.name))
            for found in set(self.classes)
        }
        return ResultsFile(self.path, self.images, [table[found] for found in self.classes], self.values)

    def _image_indices(self, truth: Dataset) -> np.ndarray:
        ids = [id_key(sample.id) for sample in truth.samples]
        counts = Counter(ids)
        by_id = {key: index for index, key in enumerate(ids) if counts[key] == 1}
        references = dict.fromkeys(self.images)
        by_name = match_file_names(dict.fromkeys(found.name for found in references if found.name), truth)
        table = {}
        for found in references:
            index = by_name.get(found.name) if found.name else by_id.get(found.id)
            if index is None and found.name and found.id in by_id:
                # The id settles it among namesakes, and where the truth gives no file names.
                own_name = truth.samples[by_id[found.id]].path.stem
                index = by_id[found.id] if own_name in (Path(found.name).stem, UNNAMED) else None
            if index is None:
                image = found.name or f"image {found.id!r}"
                number = self.images.index(found)
                raise DaodError(
                    f"{self.path}: detection {number} cannot be placed: {image} is no single image of {truth.path}"
                )
            table[found] = index
        return np.array([table[found] for found in self.images], np.int64)

    def _labels(self, truth: Dataset, first_class_id: int) -> np.ndarray:
        by_name = {name_key(name): label for label, name in enumerate(truth.classes)}
        by_id = {id_key(own): label for own, label in truth.category_ids.items()}
        table = {}
        for found in dict.fromkeys(self.classes):
            own_id = found.id - first_class_id if isinstance(found.id, int) else found.id
            if found.name is not None:
                table[found] = by_name.get(name_key(found.name), DROPPED_CLASS)
            elif own_id in by_id:
                table[found] = by_id[own_id]
            elif isinstance(own_id, str) or (not first_class_id and str(own_id) in by_name):
                table[found] = by_name.get(name_key(str(own_id)), DROPPED_CLASS)
            else:
                hint = f". {FROM_ONE}" if truth.format == "yolo" and own_id - 1 in by_id else ""
                raise DaodError(
                    f"{self.path}: detection {self.classes.index(found)} is of class {str(found.id)!r}, "
                    f"which {truth.path} does not have{hint}"
                )
        return np.array([table[found] for found in self.classes], np.int64)

    def _results(self, images: np.ndarray, labels: np.ndarray) -> Results:
        starts, sides = self.values[:, :2], self.values[:, 2:4]
        corners = np.column_stack([starts, starts + sides])
        return Results(images, corners, labels, self.values[:, 4]).select((images != ELSEWHERE) & (labels >= 0))

    def _refuse_ids_from_one(self, truth: Dataset, images: np.ndarray, results: Results) -> None:
        """Raise if the detections score better with their class ids lowered by one.

        Ultralytics numbers the classes from 0 in its labels, and from 1 in its results, which do not say so.
        """
        numbered = [found for found in set(self.classes) if found.name is None and isinstance(found.id, int)]
        if numbered and all(int(found.id) - 1 in truth.category_ids for found in numbered):
            shifted = self._results(images, self._labels(truth, 1))
            if Matches(truth, shifted).mean_ap() > Matches(truth, results).mean_ap():
                raise DaodError(
                    f"{self.path}: has no detection of class 0, and fits {truth.path} better if its classes count "
                    f"from 1. {FROM_ONE}; if they count from 0, add --first-class-id 0"
                )

    def results(self, truth: Dataset, first_class_id: int | None = None) -> Results:
        """The detections of `truth`'s images and classes. A name counts for more than an id.

        `first_class_id` is the file's number for class 0 of a YOLO set.
        """
        if first_class_id and truth.format != "yolo":
            raise DaodError(f"--first-class-id is for YOLO sets, and {truth.path} is {truth.format}")
        images = self._image_indices(truth)
        labels = self._labels(truth, first_class_id or 0)
        results = self._results(images, labels)
        if first_class_id is None and truth.format == "yolo":
            self._refuse_ids_from_one(truth, images, results)
        if elsewhere := int((images == ELSEWHERE).sum()):
            if elsewhere == len(images):
                raise DaodError(f"{self.path}: has detections only in images of other splits than {truth.path}'s")
            say(f"{self.path}: left out {counted(elsewhere, 'detection')} in images of other splits or folders")
        if len(self.values) and self.values[:, :4].max() <= 1:
            say(f"{self.path}: every box lies in the first pixel; a results file's boxes are not normalised to 0 to 1")
        self._report_unknown_classes(truth)
        return results

    def unknown_classes(self, truth: Dataset) -> list[str]:
        """The classes that the file names and `truth` does not have."""
        known = set(map(name_key, [*truth.classes, *truth.unscored_classes]))
        own_ids = set(map(id_key, truth.category_ids))
        named = (found for found in dict.fromkeys(self.classes) if found.name is not None or found.id not in own_ids)
        return list(dict.fromkeys(found.text for found in named if found.text and name_key(found.text) not in known))

    def _report_unknown_classes(self, truth: Dataset) -> None:
        names = self.unknown_classes(truth)
        unknown = set(names)
        count = sum(rows for found, rows in Counter(self.classes).items() if found.text in unknown)
        if count and count == len(self.classes):
            raise DaodError(
                f"{self.path}: has no class in common with {truth.path}: it detects {', '.join(names)}, and the data "
                f"has {', '.join(truth.classes)}. --rename OLD=NEW gives a class another name"
            )
        if count:
            say(f"{self.path}: {count:,} detections of {', '.join(names)} are not scored")


def _reference(own_id: Any, name: Any, names: Mapping[int | str, Any]) -> Reference:
    key = id_key(own_id)
    name = names.get(key) if name is None else name
    return Reference(key, None if name is None else str(name))


def read_results(path: Path | str, truth: Dataset, first_class_id: int | None = None) -> Results:
    """A COCO results file. Its ids are the truth's own, unless its rows have `file_name` or `category_name`."""
    return ResultsFile.read(path).results(truth, first_class_id)
