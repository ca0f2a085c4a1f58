"""From the files under a path to the splits that they make up, in every format that is there."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from daod.data import image_sets, set_files
from daod.data.builder import Subset
from daod.data.formats import cityscapes
from daod.data.formats.yolo_settings import INDEX_SUFFIXES, Settings, SettingsFinder, read_index
from daod.data.image_sets import UNLABELLED, ImageSet, Members
from daod.data.inventory import Inventory, ancestors, is_image, is_within, parent, stem, suffix
from daod.data.pairing import branch, label_folders, pair
from daod.data.signatures import LABEL_SUFFIXES, label_kind
from daod.data.split_lists import ListReader, index_subset, list_root, listed_subsets
from daod.data.splits import split_in_name
from daod.errors import DaodError

ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z")
BY_FOLDER = {("labels", ".txt"): "yolo", ("label_2", ".txt"): "kitti", ("annotations", ".xml"): "voc"}
"""The format of label files whose content does not tell, because all of them are empty or broken."""


def _labels_by_format(inventory: Inventory, files: Iterable[str]) -> dict[str, list[str]]:
    """Group label files by format. Files of one folder and suffix share that of the first recognisable one.

    So a broken or empty label file is still read, and its fault reported.
    """
    groups = defaultdict(list)
    for file in files:
        if suffix(file) in LABEL_SUFFIXES:
            groups[parent(file), suffix(file)].append(file)
    found: dict[str, list[str]] = defaultdict(list)
    for (folder, ending), group in groups.items():
        shown = (kind for kind in map(label_kind, group) if kind in image_sets.FORMATS)
        usual = (BY_FOLDER.get((part, ending)) for part in inventory.below_root(folder).lower().split("/")[-2:])
        kind = next(shown, None)
        by_folder = next(filter(None, usual), None)
        if kind is None or (kind, by_folder) == ("yolo", "kitti"):  # KITTI's classes can be numbers too
            kind = by_folder
        if kind:
            found[kind] += group
    return found


def _image_sets(inventory: Inventory, images: Sequence[str], files: Iterable[str]) -> list[ImageSet]:
    """Pair `images` with their label files, and return an image set for each format among `files`.

    A file without an image is an orphan only if it holds labels and lies among those that have images. Others, such
    as a copy in `labels_old`, are reported as left out.
    """
    found = []
    for format_name, labels in _labels_by_format(inventory, files).items():
        pairs = pair(images, labels)
        roots = {branch(parent(label), parent(image)) for image, label in pairs.labels.items()}
        pairs.orphans = [
            file
            for file in pairs.orphans
            if (not roots or not roots.isdisjoint(ancestors(file))) and label_kind(file) == format_name
        ]
        if pairs.labels or pairs.orphans:
            found.append(ImageSet(inventory, format_name, pairs))
    return found


def _index_subsets(inventory: Inventory, settings: Settings) -> list[Subset]:
    """The splits of a YOLO index. It can name images outside the inventory, whose labels are found too."""
    unlabelled = ImageSet(inventory)
    listed = (file for key in settings.splits for file in index_subset(unlabelled, settings, key).files or ())
    images = list(dict.fromkeys([*filter(is_image, listed), *inventory.images]))
    folders = list(dict.fromkeys(map(parent, images)))
    folders += [mirror for folder in folders for mirror in label_folders(inventory, folder)]
    files = dict.fromkeys(
        [*inventory.other_files, *(file for folder in folders for file in inventory.files_in(folder))]
    )
    found = _image_sets(inventory, images, (file for file in files if suffix(file) == ".txt"))
    image_set = next((one for one in found if one.format == "yolo"), unlabelled)
    return [index_subset(image_set, settings, key) for key in settings.splits]


def _indexes(inventory: Inventory) -> list[Settings]:
    """The YOLO indexes that name splits. One below the folder of another is some tool's output, and is skipped."""
    finder = SettingsFinder(inventory)
    found: list[Settings] = []
    for folder in sorted({parent(file) for file in inventory.other_files if suffix(file) in INDEX_SUFFIXES}):
        if not any(is_within(folder, parent(index.file)) for index in found):
            found += [index for index in finder.indexes_in(folder) if index.splits]
    return found


def _labels_outside(inventory: Inventory) -> list[ImageSet]:
    """The labels of a root such as `images/train`, which lie outside it, in a folder such as `labels/train`."""
    files = [file for folder in label_folders(inventory, inventory.root) for file in inventory.walk(folder)]
    return [found for found in _image_sets(inventory, inventory.images, files) if found.pairs.labels]


def unlabelled_subsets(inventory: Inventory) -> list[Subset]:
    """The images under a folder, whatever other files lie there."""
    return cityscapes.find_subsets(inventory) or ImageSet(inventory).subsets_by_folder()


def folder_subsets(inventory: Inventory) -> list[Subset]:
    """Every way to read the labels under a folder, split by split; or else its images alone."""
    city = [subset for subset in cityscapes.find_subsets(inventory) if subset.format != UNLABELLED]
    label_folder = f"/{cityscapes.LABELS}/"
    files = [file for file in inventory.other_files if not (city and label_folder in file)]
    found = _image_sets(inventory, inventory.images, files)
    paired = {label for image_set in found for label in image_set.pairs.labels.values()}
    kinds = {file: label_kind(file) for file in files if suffix(file) == ".json" and file not in paired}
    subsets = city + set_files.find_subsets(inventory, kinds)

    if subsets or paired:  # then label files without any image are strays, and not the set
        found = [image_set for image_set in found if image_set.pairs.labels]
    indexed: list[Subset] = []
    if not (subsets or found) or any(image_set.format == "yolo" for image_set in found):
        for index in _indexes(inventory):
            of_index = _index_subsets(inventory, index)
            # An index that leads nowhere is this set's only if it lies above the labels, and not in some tool's folder.
            above_labels = all(is_within(label, parent(index.file)) for label in paired)
            if above_labels or not all(subset.absent for subset in of_index):
                indexed += of_index
        found = [image_set for image_set in found if not (indexed and image_set.format == "yolo")]
    if not (subsets or found or any(not subset.absent for subset in indexed)):
        found = _labels_outside(inventory)
    for image_set in found:
        subsets += listed_subsets(image_set, loose=True) or image_set.subsets_by_folder()
    return subsets + indexed or listed_subsets(ImageSet(inventory), loose=False) or unlabelled_subsets(inventory)


def _list_subsets(file: str) -> list[Subset]:
    """The images of one list, with the labels of the set around it."""
    inventory = Inventory(list_root(file))
    found = [found for found in _image_sets(inventory, inventory.images, inventory.other_files) if found.pairs.labels]
    return [
        image_set.subset(
            split_in_name(stem(file)), file, ListReader(image_set, inventory.root).members([file]), declared=True
        )
        for image_set in found or [ImageSet(inventory)]
    ]


def file_subsets(inventory: Inventory, file: str) -> list[Subset]:
    """The splits that one file gives: an image, a label file of a whole set, an index or a list."""
    if is_image(file):
        return [ImageSet(inventory).subset(None, file, Members([(file, stem(file))]), declared=False)]
    if suffix(file) in INDEX_SUFFIXES:
        settings = read_index(inventory, file)
        if settings.splits:
            return _index_subsets(inventory, settings)
        return folder_subsets(Inventory(parent(file)))
    if suffix(file) in ARCHIVES:
        raise DaodError(f"{file}: is an archive; unpack it, and name the folder")
    kind = label_kind(file)
    if suffix(file) == ".json" and (kind is None or kind in set_files.FORMATS):
        return [set_files.file_subset(inventory, file, kind or "coco")]
    if suffix(file) == ".txt" and kind is None:
        return _list_subsets(file)
    if kind in image_sets.FORMATS:
        raise DaodError(f"{file}: holds the labels of one image; name the folder of the whole set")
    raise DaodError(
        f"{file}: is {kind + ', which is not read' if kind else 'no image, and no labels in a known format'}"
    )
