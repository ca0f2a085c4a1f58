"""The papers' data sets, found under one root in their publishers' own layouts."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from daod.data.builder import DatasetBuilder, Subset
from daod.data.dataset import Dataset
from daod.data.formats import bdd100k, cityscapes
from daod.data.image_sets import ImageSet, Members, orphan_problems
from daod.data.inventory import Inventory, absolute, name, parent, stem, suffix
from daod.data.loader import collect, finish
from daod.data.locating import ImageFinder
from daod.data.options import ReadOptions, Role
from daod.data.pairing import pair_by_name
from daod.data.split_lists import ListReader
from daod.errors import DaodError

PASCAL_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
ART_CLASSES = ("bicycle", "bird", "car", "cat", "dog", "person")
CITYSCAPES_CLASSES = tuple(cityscapes.CLASSES.values())
KITTI_AS_CITYSCAPES = ("Van=car", "Pedestrian=person", "Person_sitting=person", "Cyclist=rider", "Tram=train")  # RPA's
BDD100K_AS_CITYSCAPES = ("pedestrian=person", "bike=bicycle", "motor=motorcycle")  # of both releases of its labels
MISSTATED_SIZES = {"Clipart1k": ("681633840",)}  # github.com/naoto0804/cross-domain-detection/issues/39
LABEL_SUFFIX = {"voc": ".xml", "kitti": ".txt"}
SEARCH_DEPTH = 4
# The search for a set does not enter these, which hold many files and no other set.
DATA_FOLDERS = re.compile("jpegimages|annotations|image_\\d|label_2|leftimg8bit|leftimg8bit_foggy|gtfine|images|labels")


Locator = Callable[[Inventory, str], list[Subset]]
"""Finds one split of a set under the inventory's root. It gives nothing if the set is not there."""


def _folders_below(inventory: Inventory, folder: str, depth: int = SEARCH_DEPTH) -> Iterator[str]:
    inside = inventory.subfolders(folder) if depth and not DATA_FOLDERS.fullmatch(name(folder).lower()) else []
    yield from inside
    for inner in inside:
        yield from _folders_below(inventory, inner, depth - 1)


def _folder(inventory: Inventory, pattern: str) -> str | None:
    """The shallowest folder under the root whose relative path ends in `pattern`."""
    folders = _folders_below(inventory, inventory.root)
    found = [path for path in folders if re.search(f"(^|/){pattern}$", inventory.below_root(path), re.IGNORECASE)]
    return min(found, key=lambda path: path.count("/"), default=None)


def _cityscapes(folder_name: str) -> Locator:
    def locate(inventory: Inventory, split: str) -> list[Subset]:
        pictures, labels = _folder(inventory, folder_name), _folder(inventory, cityscapes.LABELS)
        folder = pictures and inventory.subfolder(pictures, split)
        return [cityscapes.subset(inventory, folder, labels)] if folder and labels else []

    return locate


def _subset(format_name: str, pictures: str, labels: str, split: str, lists: Sequence[str] = ()) -> Subset:
    """The images in `pictures` that `lists` name, or all of them. No folder is listed until they are read."""

    def read(builder: DatasetBuilder) -> None:
        inventory = Inventory(pictures)
        files = [file for file in inventory.walk(labels) if suffix(file) == LABEL_SUFFIX[format_name]]
        image_set = ImageSet(inventory, format_name, pair_by_name(inventory.images, files))
        if lists:
            members = ListReader(ImageSet(inventory), pictures).members(lists)
        else:
            members = Members([(image, stem(image)) for image in inventory.images])
            members.problems = orphan_problems(image_set.pairs.orphans) if builder.labels else []
        image_set.subset(split, pictures, members, declared=True).read(builder)

    return Subset(format_name, split, lists[0] if lists else pictures, read)


def _voc(inventory: Inventory, labels: str, split: str, lists: Sequence[str] = ()) -> Subset:
    pictures = inventory.subfolder(parent(labels), "JPEGImages") or f"{parent(labels)}/JPEGImages"
    return _subset("voc", pictures, labels, split, lists)


def _kitti(inventory: Inventory, split: str) -> list[Subset]:
    pictures, labels = _folder(inventory, "training/image_2"), _folder(inventory, "training/label_2")
    return [_subset("kitti", pictures, labels, split)] if pictures and labels else []


def _sim10k(inventory: Inventory, split: str) -> list[Subset]:
    # Its archives unpack into a folder named VOC2012, which is Pascal's own only inside VOCdevkit.
    labels = _folder(inventory, "sim_?10k(/VOC2012)?/Annotations")
    labels = labels or _folder(inventory, "(?<!VOCdevkit/)VOC2012/Annotations")
    if not labels or Path(parent(labels), "ImageSets/Main/aeroplane_val.txt").exists():
        return []
    return [_voc(inventory, labels, split)]


def _bdd100k_by_day(inventory: Inventory, split: str) -> list[Subset]:
    """The first release of the labels is taken if it is there, and otherwise that of 2020."""
    root = _folder(inventory, "bdd100k")
    if not root:
        return []
    pictures = f"{root}/images/100k/{split}"
    releases = (f"{root}/labels/bdd100k_labels_images_{split}.json", f"{root}/labels/det_20/det_{split}.json")
    file = next((file for file in releases if Path(file).is_file()), None)
    if not file or not Path(pictures).is_dir():
        return []
    finder = ImageFinder(Inventory(pictures, whole=False), [pictures], split)
    return [Subset("bdd100k", split, file, functools.partial(bdd100k.read_file, file, finder, time_of_day="daytime"))]


def _voc_by_lists(patterns: tuple[str, ...], lists: Mapping[str, tuple[str, ...]]) -> Locator:
    """A locator for sets in VOC's layout. `patterns` match their folders, and `lists` names each split's lists."""

    def locate(inventory: Inventory, split: str) -> list[Subset]:
        subsets = []
        for pattern in patterns:
            labels = _folder(inventory, f"{pattern}/Annotations")
            files = [f"{parent(labels or '')}/ImageSets/Main/{list_name}.txt" for list_name in lists[split]]
            if not labels or not all(Path(file).is_file() for file in files):
                return []
            subsets.append(_voc(inventory, labels, split, files))
        return subsets

    return locate


@dataclass(frozen=True)
class OfficialSet:
    """A published data set: how to find it, and what it should hold."""

    title: str
    sizes: Mapping[str, int]
    """Images per split; for Foggy Cityscapes, per level of fog."""
    classes: tuple[str, ...]
    locate: Locator
    where: str
    tree: tuple[str, ...]
    misstated_sizes: tuple[str, ...] = ()
    """The images for which the publisher's label file is known to state another size."""

    def parts(self, root: Path, split: str) -> list[Subset]:
        """The subsets under `root` that make up a split. The list is empty if the set is missing."""
        return self.locate(Inventory(absolute(root), whole=False), split)

    def advice(self, root: Path) -> str:
        return f"Get it from {self.where}, and unpack it as:\n" + "\n".join(f"  {root / line}" for line in self.tree)

    def missing(self, root: Path, split: str) -> str:
        return f"{root}: has no {self.title} ({split}). {self.advice(root)}"

    def _drop_misstated_sizes(self, builder: DatasetBuilder) -> list[str]:
        """Forget the image sizes that the publisher states wrongly, and return a message for each.

        Scaling such an image's boxes does not make them fit either, so they stay as they were published.
        """
        corrections = []
        for record in builder.records.values():
            if record.size and stem(record.image) in self.misstated_sizes:
                width, height = record.size
                corrections.append(
                    f"{self.title}: the labels of {name(record.image)} state a size of {width}×{height}, which is a "
                    "known error. The size is ignored, and the boxes are clipped to the image"
                )
                record.size = None
        return corrections

    def read(self, root: Path, split: str, role: Role, options: ReadOptions) -> Dataset:
        if not (parts := self.parts(root, split)):
            raise DaodError(self.missing(root, split))
        builder = collect(parts, DatasetBuilder(options, labels=role != "target", pixels=role != "truth"))
        if builder.labels:
            unlabelled = [image for image, record in builder.records.items() if not record.label_file]
            builder.problems += [f"{image}: has no label file" for image in unlabelled]
        corrections = self._drop_misstated_sizes(builder)
        dataset = finish(Path(parts[0].place), builder, parts, role)
        advice = [f"{self.title} is not whole. {self.advice(root)}"] if dataset.problems else []
        # The renames are a paper's, and cover classes that a partial set need not have.
        return dataclasses.replace(
            dataset, problems=[*advice, *dataset.problems], corrections=corrections, unused_renames=()
        )

    def shortfall(self, split: str, dataset: Dataset) -> str | None:
        """A message if the split does not have its official size."""
        size = self.sizes[split] * (3 if dataset.variant.get("fog") == "all" else 1)
        if len(dataset) == size:
            return None
        return f"{self.title} ({split}) has {len(dataset):,} images in place of {size:,}"


def _artistic_set(title: str, size: int, lists: Mapping[str, tuple[str, ...]], classes: tuple[str, ...]) -> OfficialSet:
    folder = title[:-2].lower()
    tree = tuple(
        f"{folder}/{line}" for line in ("JPEGImages/*.jpg", "Annotations/*.xml", "ImageSets/Main/{train,test}.txt")
    )
    where = "https://github.com/naoto0804/cross-domain-detection"
    locate = _voc_by_lists((f"{folder}([12]k)?",), lists)
    return OfficialSet(title, dict.fromkeys(lists, size), classes, locate, where, tree, MISSTATED_SIZES.get(title, ()))


_MASKS = "cityscapes/gtFine/{train,val}/CITY/*_gtFine_instanceIds.png"
_HALVES = {"train": ("train",), "test": ("test",)}
OFFICIAL = {
    "cityscapes": OfficialSet(
        "Cityscapes",
        {"train": 2975, "val": 500},
        CITYSCAPES_CLASSES,
        _cityscapes(cityscapes.CLEAR),
        "https://www.cityscapes-dataset.com (leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip)",
        ("cityscapes/leftImg8bit/{train,val}/CITY/*_leftImg8bit.png", _MASKS),
    ),
    "foggy-cityscapes": OfficialSet(
        "Foggy Cityscapes",
        {"train": 2975, "val": 500},
        CITYSCAPES_CLASSES,
        _cityscapes(cityscapes.FOGGY),
        "https://www.cityscapes-dataset.com (leftImg8bit_trainvaltest_foggy.zip and gtFine_trainvaltest.zip)",
        ("cityscapes/leftImg8bit_foggy/{train,val}/CITY/*_leftImg8bit_foggy_beta_0.02.png", _MASKS),
    ),
    "sim10k": OfficialSet(
        "Sim10k",
        {"train": 10000},
        ("car",),
        _sim10k,
        "https://fcav.engin.umich.edu/sim-dataset (repro_10k_images.tgz and repro_10k_annotations.tgz)",
        ("sim10k/VOC2012/JPEGImages/*.jpg", "sim10k/VOC2012/Annotations/*.xml"),
    ),
    "kitti": OfficialSet(
        "KITTI",
        {"train": 7481},
        ("person", "rider", "car", "truck", "train"),
        _kitti,
        "https://www.cvlibs.net/datasets/kitti/eval_object.php (data_object_image_2.zip and data_object_label_2.zip)",
        ("kitti/training/image_2/*.png", "kitti/training/label_2/*.txt"),
    ),
    "bdd100k": OfficialSet(
        "BDD100K by day",
        {"train": 36728, "val": 5258},
        tuple(name for name in CITYSCAPES_CLASSES if name != "train"),
        _bdd100k_by_day,
        "https://bdd-data.berkeley.edu (the 100K images, and their labels)",
        ("bdd100k/images/100k/{train,val}/*.jpg", "bdd100k/labels/bdd100k_labels_images_{train,val}.json"),
    ),
    "pascal": OfficialSet(
        "Pascal VOC 2007 and 2012",
        {"train": 5011 + 11540},
        PASCAL_CLASSES,
        _voc_by_lists(("VOCdevkit/VOC2007", "VOCdevkit/VOC2012"), {"train": ("trainval",)}),
        "http://host.robots.ox.ac.uk/pascal/VOC (VOCtrainval_06-Nov-2007.tar and VOCtrainval_11-May-2012.tar)",
        tuple(
            f"VOCdevkit/VOC{{2007,2012}}/{line}"
            for line in ("JPEGImages/*.jpg", "Annotations/*.xml", "ImageSets/Main/trainval.txt")
        ),
    ),
    # By custom, all of Clipart1k serves both as the unlabelled target and as the test set.
    "clipart": _artistic_set("Clipart1k", 1000, dict.fromkeys(("train", "test"), ("train", "test")), PASCAL_CLASSES),
    "watercolor": _artistic_set("Watercolor2k", 1000, _HALVES, ART_CLASSES),
    "comic": _artistic_set("Comic2k", 1000, _HALVES, ART_CLASSES),
}
