"""Which image each label file belongs to, in the formats that have one file for each image."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from posixpath import commonpath

from daod.data.dataset import name_key
from daod.data.inventory import Inventory, ancestors, is_image, name, parent, stem
from daod.data.splits import split_named

IMAGE_FOLDERS = ("images", "jpegimages", "pngimages", "image_2")
LABEL_FOLDERS = ("labels", "annotations", "xmls", "label_2")
MAX_NAMESAKES = 100  # more images of one name are not compared one by one, which keeps pairing linear


@dataclass
class Pairs:
    """The label files of one format, each with its image."""

    labels: dict[str, str] = field(default_factory=dict)
    """The label file of each image that has one."""
    orphans: list[str] = field(default_factory=list)
    """The label files that have no image."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """A message for each image whose label file is not certain."""


@functools.lru_cache(maxsize=1024)
def folder_key(folder: str) -> str:
    """What a folder of images has in common with its folder of labels: `set/train` for `set/images/train`."""
    return "/".join(part for part in name_key(folder).split("/") if part not in IMAGE_FOLDERS + LABEL_FOLDERS)


def label_folders(inventory: Inventory, folder: str) -> list[str]:
    """Where tools put the labels of a folder of images: at the same path, with `labels` or the like for `images`."""
    for above in ancestors(folder):
        if name(above).lower() in IMAGE_FOLDERS:
            siblings = [path for path in inventory.subfolders(parent(above)) if name(path).lower() in LABEL_FOLDERS]
            if siblings:
                return [sibling + folder[len(above) :] for sibling in siblings]
    return []


@functools.lru_cache(maxsize=1024)
def branch(folder: str, other: str) -> str:
    """The topmost ancestor of `folder` that `other` does not share: `set/xml` for `set/xml/day` and `set/jpg/day`."""
    shared = commonpath([folder, other])
    return next((above for above in ancestors(folder) if parent(above) == shared), folder)


def _normalised(folder_name: str) -> str:
    return split_named(folder_name) or name_key(folder_name)


@functools.lru_cache(maxsize=1024)
def _correspond(label_folder: str, image_folder: str) -> bool:
    """Whether two folders differ only where they part, as `xml/val` and `photos/valid` do, or one of them is flat."""
    depth = len(commonpath([label_folder, image_folder]).split("/"))
    ours, theirs = (folder.split("/")[depth:] for folder in (label_folder, image_folder))
    splits = [next(filter(None, map(split_named, parts)), None) for parts in (ours, theirs)]
    if all(splits) and splits[0] != splits[1]:
        return False
    ours, theirs = (list(map(_normalised, parts[1:])) for parts in (ours, theirs))
    return ours == theirs or not ours or not theirs


def _image_stem(label: str) -> str:
    """The stem of the image that a label file is named after. Both `a.txt` and `a.jpg.txt` give `a`."""
    return name_key(stem(stem(label)) if is_image(stem(label)) else stem(label))


def _by_usual_folders(images: Iterable[str], labels: Iterable[str]) -> dict[str, list[str]]:
    """For each label file, the images of its name beside it or in the folder that mirrors its own."""
    named = defaultdict(list)
    for image in images:
        named[folder_key(parent(image)), name_key(stem(image))].append(image)
    found = {}
    for label in labels:
        key = folder_key(parent(label))
        found[label] = named.get((key, name_key(stem(label)))) or named.get((key, _image_stem(label)), [])
    return found


def _by_any_folders(images: Iterable[str], labels: Iterable[str]) -> dict[str, list[str]]:
    """For each label file, the images of its name in a folder that corresponds to its own."""
    named, named_in = defaultdict(list), defaultdict(list)
    for image in images:
        named[name_key(stem(image))].append(image)
        named_in[_normalised(name(parent(image))), name_key(stem(image))].append(image)
    found = {}
    for label in labels:
        key = _image_stem(label)
        alike = named_in.get((_normalised(name(parent(label))), key), [])
        if len(named[key]) <= MAX_NAMESAKES:
            alike = named[key]
        found[label] = [image for image in alike if _correspond(parent(label), parent(image))]
    return found


def _narrowed(label: str, images: list[str]) -> list[str]:
    """Of several images that a label file could be for, those that its exact name or its folder singles out."""
    images = [image for image in images if stem(label) in (stem(image), name(image))] or images
    return [image for image in images if parent(image) == parent(label)] or images


def pair(images: Sequence[str], labels: Sequence[str]) -> Pairs:
    """Pair files by their names. Folders of unusual names pair only if none of their files pairs the usual way."""
    candidates = _by_usual_folders(images, labels)
    if not all(candidates.values()):
        settled = {parent(path) for label, found in candidates.items() if found for path in (label, *found)}
        occupied = settled | set(map(parent, images))
        candidates |= _by_any_folders(
            (image for image in images if parent(image) not in settled),
            (label for label in labels if parent(label) not in occupied),
        )
    return _as_pairs(candidates)


def pair_by_name(images: Sequence[str], labels: Sequence[str]) -> Pairs:
    """Pair the files of two folders that are known to belong together, wherever they lie."""
    named = defaultdict(list)
    for image in images:
        named[name_key(stem(image))].append(image)
    return _as_pairs({label: named[_image_stem(label)] for label in labels})


def _as_pairs(candidates: dict[str, list[str]]) -> Pairs:
    pairs = Pairs()
    for label, found in candidates.items():
        if not found:
            pairs.orphans.append(label)
        found = _narrowed(label, found) if len(found) > 1 else found
        for image in found:
            if len(found) > 1:
                pairs.conflicts[image] = f"{label}: could be the labels of {' or of '.join(found)}"
            elif image in pairs.labels:
                pairs.conflicts[image] = f"{image}: has two label files, {pairs.labels[image]} and {label}"
            pairs.labels[image] = label
    return pairs
