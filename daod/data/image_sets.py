"""Sets with one label file for each image, or with none: which images they hold, and in which split."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import commonpath

from daod.data.builder import DatasetBuilder, ImageRecord, Subset
from daod.data.formats import bdd100k, kitti, labelme, voc, yolo
from daod.data.formats.yolo_settings import Settings, SettingsFinder
from daod.data.inventory import Inventory, ancestors, is_within, name, parent
from daod.data.pairing import IMAGE_FOLDERS, Pairs, branch, folder_key
from daod.data.splits import split_folder, split_folders, split_named

UNLABELLED = "images"
"""The name of the format that has no labels."""
READERS: dict[str, Callable[[Sequence[ImageRecord], DatasetBuilder], None]] = {
    "voc": voc.read_labels,
    "kitti": kitti.read_labels,
    "labelme": labelme.read_labels,
    "bdd100k": bdd100k.read_labels,
}
FORMATS = (*READERS, "yolo")
PUBLISHERS_FOLDERS = ("jpegimages", "image_2")
"""VOC and KITTI keep their photographs in these, and masks or a second camera beside them."""


def image_id(image: str, folder: str) -> str:
    """An image's path below `folder`, without its suffix."""
    return image[len(folder) + 1 :].rpartition(".")[0]


@dataclass
class Members:
    """The images of one split."""

    ids: list[tuple[str, str]] = field(default_factory=list)
    """Each image's path and id."""
    problems: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    """The files that named them."""


@dataclass
class ImageSet:
    """Images and their label files in one format."""

    inventory: Inventory
    format: str = UNLABELLED
    pairs: Pairs = field(default_factory=Pairs)

    def subset(
        self, split: str | None, place: str, members: Members, *, declared: bool, settings: Settings | None = None
    ) -> Subset:
        images = [image for image, _ in members.ids]
        files = [*images, *filter(None, map(self.pairs.labels.get, images)), *members.lists]
        read = functools.partial(self._read, members, settings)
        return Subset(self.format, split, place, read, files, declared, absent=not images and not members.lists)

    def _read(self, members: Members, settings: Settings | None, builder: DatasetBuilder) -> None:
        records = [builder.add(ImageRecord(id, image, self.pairs.labels.get(image))) for image, id in members.ids]
        builder.used_files.update(members.lists, settings.files if settings else ())
        builder.problems += members.problems
        if not builder.labels or self.format == UNLABELLED:
            return
        builder.problems += filter(None, (self.pairs.conflicts.get(record.image) for record in records))
        labelled = [record for record in records if record.label_file]
        if self.format == "yolo":
            yolo.read_labels(SettingsFinder(self.inventory, settings), labelled, builder)
        else:
            READERS[self.format](labelled, builder)

    def folder_members(self, folder: str) -> Members:
        """Every image under `folder`. A label file that belongs with them and has no image is a problem."""
        ids = [(image, image_id(image, folder)) for image in self.inventory.images_under(folder)]
        orphans = [file for file in self.pairs.orphans if is_within(folder_key(parent(file)), folder_key(folder))]
        return Members(ids, orphan_problems(orphans))

    def _ancestor_named(self, folder: str, names: Iterable[str]) -> str | None:
        inside = (above for above in ancestors(folder) if is_within(above, self.inventory.root))
        return next((above for above in inside if name(above).lower() in names), None)

    def _labelled_roots(self) -> set[str]:
        """The folders that hold the labelled images. An image in them without a label file is a background image."""
        roots = set()
        for images, labels in {(parent(image), parent(label)) for image, label in self.pairs.labels.items()}:
            roots.add(
                self._ancestor_named(images, IMAGE_FOLDERS) or max(branch(images, labels), self.inventory.root, key=len)
            )
        in_splits = all(split_folder(self.inventory.below_root(root))[0] for root in roots)
        # A split without any label file still belongs to the set, except KITTI's `testing`, whose labels are withheld.
        if in_splits and self.format != "kitti":
            for folder in self.inventory.folders:
                if split_named(folder_key(self.inventory.below_root(folder))):
                    roots.add(self._ancestor_named(folder, IMAGE_FOLDERS) or self._image_folder_of(folder))
        return roots

    def _image_folder_of(self, folder: str) -> str:
        """A split's folder, unless that keeps its images in a folder of their own."""
        return self.inventory.subfolder(folder, *IMAGE_FOLDERS) or folder

    @cached_property
    def roots(self) -> dict[str, str]:
        """For each folder with images of the set, the folder that their ids are relative to."""
        folders = list(dict.fromkeys(map(parent, self.inventory.images)))
        if self.format == UNLABELLED:
            roots = set(filter(None, (self._ancestor_named(folder, PUBLISHERS_FOLDERS) for folder in folders)))
            roots = roots or {self.inventory.root}
        else:
            roots = self._labelled_roots()
        enclosing = {folder: [above for above in ancestors(folder) if above in roots] for folder in folders}
        return {folder: found[-1] for folder, found in enclosing.items() if found}

    def _split_places(self) -> Mapping[str, tuple[str | None, str]]:
        """For each image of the set, the split that its folder is named for, and that folder."""
        below_root = self.inventory.below_root
        by_folder = split_folders([below_root(folder) for folder in self.roots])
        places = {folder: by_folder[below_root(folder)] for folder in self.roots}
        found = {image: places[folder] for image in self.inventory.images if (folder := parent(image)) in places}
        if not any(split for split, _ in places.values()):  # the labels alone can be sorted into splits
            of_labels = functools.cache(lambda folder: split_folder(below_root(folder)))
            for image, label in self.pairs.labels.items():
                if image in found and is_within(label, self.inventory.root):
                    found[image] = of_labels(parent(label))
        return found

    def subsets_by_folder(self) -> list[Subset]:
        """A subset for each split that a folder is named after, and one more for all other images."""
        members: dict[str | None, Members] = defaultdict(Members)
        places: dict[str | None, set[str]] = defaultdict(set)
        split_places = self._split_places()
        all_in_splits = all(split for split, _ in split_places.values())
        for image, (split, relative) in split_places.items():
            place = f"{self.inventory.root}/{relative}" if split else parent(image)
            root = self.roots[parent(image)]
            if all_in_splits and len(place) > len(root) and is_within(image, place):
                root = place
            members[split].ids.append((image, image_id(image, root)))
            places[split].add(place)
        if not members and self.pairs.orphans:
            members[None] = Members()
            places[None] = {self.inventory.root}
        for file in self.pairs.orphans:
            split = split_folder(self.inventory.below_root(parent(file)))[0]
            for affected in [members[split]] if split and split in members else members.values():
                affected.problems += orphan_problems([file])
        return [
            self.subset(split, commonpath(list(places[split])), members[split], declared=False) for split in members
        ]


def orphan_problems(label_files: Iterable[str]) -> list[str]:
    """A message for each of these label files, which have no image."""
    return [f"{file}: has no image" for file in label_files]
