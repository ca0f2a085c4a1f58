"""Finding the splits of the formats that have one label file for many images: COCO and BDD100K."""

import functools
import itertools
from collections.abc import Mapping

from daod.data.builder import Subset
from daod.data.formats import bdd100k, coco
from daod.data.inventory import Inventory, ancestors, name, parent, stem
from daod.data.locating import ImageFinder
from daod.data.pairing import LABEL_FOLDERS
from daod.data.splits import split_folder, split_in_name, split_named

FORMATS = {"coco": ("coco", coco.read_file), "bdd100k list": ("bdd100k", bdd100k.read_file)}
"""For each kind of file, the name of its format and its reader."""


def _image_folders(inventory: Inventory, file: str, split: str | None) -> list[str]:
    """Where COCO, BDD100K, CVAT, Label Studio, Roboflow and FiftyOne put a label file's images, the likeliest first."""
    above = itertools.islice(ancestors(parent(file)), 2)
    roots: list[str] = []
    for root in [parent(file), *(parent(folder) for folder in above if name(folder).lower() in LABEL_FOLDERS)]:
        images = inventory.subfolder(root, "images", "data", "JPEGImages")
        roots += filter(None, [root, images, images and inventory.subfolder(images, "100k")])
    inner = [folder for root in roots for folder in inventory.subfolders(root)]
    named = [folder for folder in inner if f"_{stem(file)}".endswith(f"_{name(folder)}")]
    of_split = [folder for folder in inner if split and split_named(name(folder), numbered=True) == split]
    return named + of_split + roots


def file_subset(inventory: Inventory, file: str, kind: str) -> Subset:
    """The subset that one label file holds. Its folder's name decides the split, or else a word in its own name."""
    format_name, read = FORMATS[kind]
    split = split_folder(inventory.below_root(parent(file)))[0] or split_in_name(stem(file))
    finder = ImageFinder(inventory, _image_folders(inventory, file, split), split)
    declared = split is not None and split == split_in_name(stem(file))
    return Subset(format_name, split, file, functools.partial(read, file, finder), declared=declared)


def find_subsets(inventory: Inventory, kinds: Mapping[str, str | None]) -> list[Subset]:
    """A subset for each COCO or BDD100K label file. `kinds` says what each JSON file holds."""
    files = {file: kind for file, kind in kinds.items() if kind and kind in FORMATS}
    with_instances = {parent(file) for file in files if name(file).startswith("instances_")}
    return [
        file_subset(inventory, file, kind)
        for file, kind in files.items()
        if not (parent(file) in with_instances and name(file).startswith(coco.OTHER_TASKS))
    ]
