"""The files that describe a YOLO set: Ultralytics' `data.yaml`, Darknet's `obj.data`, and lists of class names."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from daod.data.inventory import Inventory, ancestors, is_within, name, parent, stem, suffix
from daod.data.label_files import MAX_IMAGE_LABEL_BYTES, read_json, read_lines, read_yaml
from daod.data.locating import locate_path
from daod.data.splits import split_named
from daod.errors import DaodError

INDEX_SUFFIXES = (".yaml", ".yml", ".data")
USUAL_INDEXES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml", "obj.data")
NAME_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
NO_VALUE = ("", "~", "null", "none")


@dataclass(frozen=True)
class Settings:
    """The class names, task and splits that an index or a list of names gives."""

    file: str = ""
    names: Mapping[int, str] = field(default_factory=dict)
    task: str | None = None
    """`pose` if rows end in key points, and `segment` or `obb` if they are polygons."""
    splits: Mapping[str, list[str]] = field(default_factory=dict)
    """For each key that names a split, its folders, lists or images as they are written."""
    bases: tuple[str, ...] = ()
    """The folders that those paths may be relative to."""
    files: tuple[str, ...] = ()
    """Every file that was read for this."""


def _name_list(file: str) -> dict[int, str]:
    return dict(enumerate(line for _, line in read_lines(file)))


def _names(inventory: Inventory, file: str, value: Any) -> tuple[dict[int, str], tuple[str, ...]]:
    """The classes under an index's `names`, and the file that holds them if that is another."""
    if isinstance(value, str) and value:
        if not (found := locate_path(inventory, value, [parent(file)])):
            raise DaodError(f"{file}: names must list the classes or name their file, and {value} is absent")
        return _name_list(found), (found,)
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value or ()))
    if not all(str(key).isdecimal() and isinstance(text, str) for key, text in pairs):
        raise DaodError(f"{file}: names must be a list of class names, or map numbers to them")
    return {int(key): text for key, text in pairs}, ()


def _content(file: str) -> dict[str, Any]:
    if suffix(file) == ".data":
        pairs = (line.partition("=") for _, line in read_lines(file) if not line.startswith("#"))
        return {key.strip(): value.strip() for key, _, value in pairs}
    content = read_yaml(file)
    return content if isinstance(content, dict) else {}


def _splits(content: Mapping[str, Any]) -> dict[str, list[str]]:
    """The paths under each key that names a split. CVAT allows any name, so `KEY: KEY.txt` counts as well."""
    splits = {}
    for key, value in content.items():
        values = value if isinstance(value, list) else [value]
        paths = [path for path in values if isinstance(path, str) and path.lower() not in NO_VALUE]
        if paths and (split_named(key) or paths == [f"{key}.txt"]) and key != "names":
            splits[key] = paths
    return splits


def read_index(inventory: Inventory, file: str) -> Settings:
    content = _content(file)
    names, name_files = _names(inventory, file, content.get("names"))
    root = content.get("path")
    root = locate_path(inventory, root, [parent(file)]) if root and isinstance(root, str) else None
    bases = [parent(file), root or parent(file)]
    if is_within(bases[1], bases[0]):  # otherwise it is likely the original, of which this set is a copy
        bases.reverse()
    task = "pose" if "kpt_shape" in content else content.get("task")
    task = task if task in ("pose", "segment", "obb") else None
    return Settings(file, names, task, _splits(content), tuple(bases), (file, *name_files))


def _is_index(file: str) -> bool:
    """Whether a file is a YOLO index. One with a usual name counts even if broken, so that its fault is reported."""
    if name(file).lower() in USUAL_INDEXES:
        return True
    with contextlib.suppress(DaodError):
        return "names" in _content(file)
    return False


def _label_studio_names(file: str) -> dict[int, str]:
    """The class names in Label Studio's notes.json, whose ids need not match the lines of its classes.txt."""
    with contextlib.suppress(DaodError, KeyError, TypeError, ValueError):
        return {int(row["id"]): str(row["name"]) for row in read_json(file, MAX_IMAGE_LABEL_BYTES)["categories"]}
    return {}


class SettingsFinder:
    """Finds the settings that apply to a folder."""

    def __init__(self, inventory: Inventory, chosen: Settings | None = None) -> None:
        """The `chosen` index applies to every folder."""
        self.inventory = inventory
        self.chosen = chosen

    def indexes_in(self, folder: str) -> list[Settings]:
        """The folder's index with the most usual name. If none has a usual name, all of its indexes."""
        files = [file for file in self.inventory.files_in(folder) if suffix(file) in INDEX_SUFFIXES]
        usual = [file for wanted in USUAL_INDEXES for file in files if name(file).lower() == wanted]
        return [read_index(self.inventory, file) for file in usual[:1] or filter(_is_index, files)]

    def _name_files_in(self, folder: str) -> list[Settings]:
        files = self.inventory.files_in(folder)
        lists = [file for file in files if name(file).lower() in NAME_FILES or suffix(file) == ".names"]
        for file in files:
            if stem(file) == "notes" and suffix(file) == ".json" and (names := _label_studio_names(file)):
                return [Settings(file, names, files=(file, *lists))]
        return [Settings(file, _name_list(file), files=tuple(lists)) for file in lists]

    def nearest(self, folder: str) -> Settings:
        """The settings for a folder of labels, searched for upwards as far as the set's root or two folders up."""
        if self.chosen and self.chosen.names:
            return self.chosen
        inside = [above for above in ancestors(folder) if is_within(above, self.inventory.root)]
        task = self.chosen.task if self.chosen else None
        nearest = Settings()
        for above in dict.fromkeys([*inside, *itertools.islice(ancestors(folder), 3)]):
            indexes = self.indexes_in(above)
            task = task or next((index.task for index in indexes), None)
            found = [index for index in indexes if index.names] or self._name_files_in(above)
            if found and not nearest.names:
                if any(other.names != found[0].names for other in found):
                    raise DaodError(f"{' and '.join(other.file for other in found)}: name different classes")
                nearest = found[0]
            if nearest.names and above not in inside[:-1]:
                break
        return replace(nearest, task=task)
