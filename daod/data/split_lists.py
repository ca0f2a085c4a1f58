"""The files that declare a set's splits: `data.yaml`, `obj.data`, VOC's `ImageSets`, and lists such as `train.txt`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from daod.data.builder import Subset
from daod.data.dataset import name_key
from daod.data.formats.yolo_settings import Settings
from daod.data.image_sets import ImageSet, Members, image_id
from daod.data.inventory import Inventory, ancestors, is_image, is_within, name, parent, stem, suffix
from daod.data.label_files import read_lines
from daod.data.locating import ImageFinder, locate_path
from daod.data.splits import split_in_name, split_named
from daod.errors import DaodError


def list_root(file: str) -> str:
    """The folder of the set that a list describes."""
    sets = [folder for folder in list(ancestors(parent(file)))[:2] if name(folder).lower() == "imagesets"]
    return parent(sets[0] if sets else file)


class ListReader:
    """Reads the lists of the set in one folder. A line is an image's path, or its id."""

    def __init__(self, image_set: ImageSet, root: str) -> None:
        self.image_set = image_set
        self.root = root

    @cached_property
    def _by_id(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        roots = self.image_set.roots
        for image in self.image_set.inventory.images:
            if parent(image) in roots and is_within(image, self.root):
                found[name_key(image_id(image, roots[parent(image)]))].append(image)
        return found

    def _images_of(self, line: str, finder: ImageFinder) -> list[tuple[str, str]]:
        """The images that a line could mean, each with its id."""
        written = _image_path(line)
        if written and (image := finder.find(written)):
            return [(image, stem(image))]
        return [(image, line) for image in self._by_id.get(name_key(line.replace("\\", "/")), ())]

    def members(self, files: Sequence[str]) -> Members:
        members = Members(lists=list(files))
        for file in files:
            finder = ImageFinder(self.image_set.inventory, [parent(file), self.root], split_in_name(stem(file)))
            for number, line in read_lines(file):
                found = self._images_of(line, finder)
                if len(found) == 1:
                    members.ids += found
                else:
                    cause = f"could be {' or '.join(image for image, _ in found)}" if found else "is absent"
                    members.problems.append(f"{file}: line {number}: the image {line} {cause}")
        return members


def _image_path(line: str) -> str | None:
    """The path on a line of a list. PaddleDetection's lists have the label file's after it."""
    return next(filter(is_image, (line, line.split()[0])), None)


def _lists_image_paths(file: str) -> bool:
    with contextlib.suppress(DaodError):
        return any(_image_path(line) for _, line in read_lines(file)[:1])
    return False


def _split_files(files: Iterable[str]) -> dict[str, str]:
    """The lists of splits among `files`, each with its split.

    A list of ids must be named for its split alone, since VOC's `car_train.txt` is a list of something else.
    """
    named = {
        file: split
        for file in files
        if (split := split_in_name(stem(file))) and (split_named(stem(file)) or _lists_image_paths(file))
    }
    trainval = list(filter(_is_trainval, named))
    if trainval and "test" in named.values():
        return {file: split for file, split in named.items() if file in trainval or split == "test"}
    if list(named.values()).count("train") > len(trainval):
        return {file: split for file, split in named.items() if file not in trainval}
    return named


def _is_trainval(file: str) -> bool:
    return "trainval" in stem(file).lower()


def _candidate_lists(image_set: ImageSet, *, loose: bool) -> dict[str, list[str]]:
    """By folder, the text files that may be lists of splits. Only with `loose` do those outside `ImageSets` count."""
    inventory = image_set.inventory
    sets = [folder for folder in inventory.folders if name(folder).lower() == "imagesets"]
    files = [file for folder in sets for file in inventory.files_in(inventory.subfolder(folder, "Main") or folder)]
    label_files = set(image_set.pairs.labels.values())
    found = defaultdict(list)
    for file in files or (inventory.other_files if loose else ()):
        if file not in label_files and suffix(file) == ".txt":
            found[parent(file)].append(file)
    return found


def listed_subsets(image_set: ImageSet, *, loose: bool) -> list[Subset]:
    """A subset for each list of a split's images. With `loose`, lists outside an `ImageSets` folder count too."""
    subsets = []
    for folder, candidates in _candidate_lists(image_set, loose=loose).items():
        splits = _split_files(candidates)
        root = list_root(candidates[0])
        in_image_sets = root != folder
        reader = ListReader(image_set, root if in_image_sets else image_set.inventory.root)
        lists = {file: reader.members([file]) for file in splits}
        validation = {image for file in splits if splits[file] == "val" for image, _ in lists[file].ids}
        for file, members in lists.items():
            if _is_trainval(file):  # where `val` is the test set, it cannot be trained on too
                members.ids = [(image, id) for image, id in members.ids if image not in validation]
            if members.ids or (members.problems and (in_image_sets or _lists_image_paths(file))):
                subsets.append(image_set.subset(splits[file], file, members, declared=True))
    return subsets


def index_places(inventory: Inventory, settings: Settings, key: str) -> dict[str, str | None]:
    """Where each path under a key of an index is, or None if it is absent."""
    finder = ImageFinder(inventory, settings.bases, split_named(key))
    return {
        written: finder.find(written) if is_image(written) else locate_path(inventory, written, settings.bases)
        for written in settings.splits[key]
    }


def index_subset(image_set: ImageSet, settings: Settings, key: str) -> Subset:
    """The split under one key of a `data.yaml` or an `obj.data`."""
    members = Members()
    places = index_places(image_set.inventory, settings, key)
    for written, place in places.items():
        if place is None:
            found = Members(problems=[f"{settings.file}: {key} names {written}, which is absent"])
        elif is_image(written):
            found = Members([(place, stem(place))])
        elif Path(place).is_dir():
            found = image_set.folder_members(place)
            found.problems += [] if found.ids else [f"{settings.file}: {key} names {written}, which holds no images"]
        else:
            found = ListReader(image_set, settings.bases[0]).members([place])
        members.ids += found.ids
        members.problems += found.problems
        members.lists += found.lists
    first = next(filter(None, places.values()), f"{settings.file} ({key})")
    return image_set.subset(split_named(key), first, members, declared=True, settings=settings)
