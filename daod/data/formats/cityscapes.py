"""Cityscapes and Foggy Cityscapes, with boxes made from `gtFine`. Groups, which mark no single object, are left out."""

import functools
from collections.abc import Mapping

import numpy as np

from daod.data.builder import DatasetBuilder, ImageRecord, Subset
from daod.data.dataset import Kind, name_key
from daod.data.file_cache import cached_map
from daod.data.images import read_mask
from daod.data.inventory import Inventory, is_image, name, parent, stem
from daod.data.label_files import MAX_IMAGE_LABEL_BYTES, numbers, read_json, read_lines
from daod.data.splits import split_named
from daod.errors import DaodError

CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
IDS = {name: number for number, name in CLASSES.items()}
CLEAR, FOGGY, LABELS = "leftImg8bit", "leftImg8bit_foggy", "gtFine"
UNSCORED_IDS = (29, 30)  # caravans and trailers, which the benchmark leaves out
CVAT_CLASS_FILES = ("label_colors.txt", "label_color.txt")


def mask_boxes(path: str) -> list[list[int]]:
    """Corners and class id of each instance. A pixel holds 1000 × class + instance, or the bare class in a group."""
    mask = read_mask(path)
    if mask.ndim != 2 or mask.dtype.itemsize < 2:
        raise DaodError(f"{path}: is not a 16-bit instance mask")
    changes = np.ones((mask.shape[0], mask.shape[1] + 1), bool)
    changes[:, 1:-1] = mask[:, 1:] != mask[:, :-1]
    rows, columns = np.divmod(np.flatnonzero(changes), changes.shape[1])
    starts = np.flatnonzero(columns < mask.shape[1])  # runs of equal pixels are far fewer than pixels
    y, left, right = rows[starts], columns[starts], columns[starts + 1]
    ids = mask[y, left]
    runs = {instance: ids == instance for instance in np.unique(ids).tolist() if instance >= 1000}
    return [
        [int(left[own].min()), int(y[own].min()), int(right[own].max()), int(y[own].max()) + 1, instance // 1000]
        for instance, own in runs.items()
    ]


def polygon_boxes(path: str) -> list[list[float]]:
    """Corners and class id of each object in a polygon file. Its points are pixel indices, so maxima gain 1."""
    boxes = []
    try:
        for found in read_json(path, MAX_IMAGE_LABEL_BYTES)["objects"]:
            if found["label"] in IDS and not found.get("deleted"):
                xs, ys = map(numbers, zip(*found["polygon"], strict=True))
                boxes.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1, IDS[found["label"]]])
    except (KeyError, TypeError, ValueError) as error:
        raise DaodError(f"{path}: is not a Cityscapes polygon file: {error!r}") from error
    return boxes


def _classes(inventory: Inventory, labels: str, builder: DatasetBuilder) -> Mapping[int, str]:
    """The class names by id: Cityscapes' own, or the lines of CVAT's colour file, whose first is the background."""
    for file in inventory.files_in(parent(labels)):
        if name(file) in CVAT_CLASS_FILES:
            builder.used_files.add(file)
            names = [line.split(maxsplit=3)[-1] for _, line in read_lines(file) if not line.startswith("#")]
            classes = dict(enumerate(names))
            if not CLASSES.items() <= classes.items():
                return {number: text for number, text in classes.items() if number}
    return CLASSES


def _scene(path: str, folder: str, marker: str) -> tuple[str, str]:
    """Split a file's name at `marker`, into the scene that an image shares with its labels, and the rest."""
    scene, _, ending = name_key(path[len(folder) + 1 :].rpartition(".")[0]).partition(f"_{marker.lower()}")
    return scene, ending


def _add_images(images: list[str], folder: str, builder: DatasetBuilder) -> dict[str, list[ImageRecord]]:
    fog = builder.options.fog
    scenes: dict[str, list[ImageRecord]] = {}
    for image in images:
        scene, ending = _scene(image, folder, CLEAR)
        if "_beta_" in ending:
            builder.variant["fog"] = fog
        if "_beta_" not in ending or fog in ("all", ending.rpartition("_")[2]):
            scenes.setdefault(scene, []).append(builder.add(ImageRecord(stem(image), image, scene=scene)))
    return scenes


def _read(inventory: Inventory, folder: str, labels: str | None, builder: DatasetBuilder) -> None:
    scenes = _add_images(inventory.images_under(folder), folder, builder)
    if not builder.labels or labels is None:
        return
    builder.variant["cityscapes_boxes"] = builder.options.cityscapes_boxes
    masks = builder.options.cityscapes_boxes == "masks"
    ending = "_gtFine_instanceIds.png" if masks else "_gtFine_polygons.json"
    label_folder = f"{labels}/{name(folder)}"
    every_file = inventory.walk(label_folder)
    builder.used_files.update(every_file)  # each scene has the same labels in four forms
    files = {
        _scene(file, label_folder, LABELS)[0]: file for file in every_file if file.lower().endswith(ending.lower())
    }
    builder.problems += [f"{file}: has no image in {folder}" for scene, file in files.items() if scene not in scenes]
    builder.problems += [f"{label_folder}/{scene}{ending}: is absent" for scene in scenes if scene not in files]
    classes = _classes(inventory, labels, builder) if masks else CLASSES
    label_of = {number: builder.label(text) for number, text in classes.items()}
    kind = int(Kind.OBJECT)
    found = cached_map(mask_boxes if masks else polygon_boxes, list(files.values()), "Making boxes")
    for (scene, file), boxes in zip(files.items(), found, strict=True):
        if isinstance(boxes, DaodError):
            builder.problems.append(str(boxes))
            continue
        if unknown := [box[4] for box in boxes if box[4] not in classes and box[4] not in UNSCORED_IDS]:
            builder.problems.append(f"{file}: has an object of class {unknown[0]}, which Cityscapes does not have")
        for record in scenes.get(scene, ()):
            record.label_file = file
            record.rows = [(x1, y1, x2, y2, label_of[n], kind) for x1, y1, x2, y2, n in boxes if n in label_of]


def subset(inventory: Inventory, folder: str, labels: str | None) -> Subset:
    """The split in `folder`, such as leftImg8bit/train, with its labels under the `gtFine` folder `labels`."""
    files = [*inventory.walk(folder), *(inventory.walk(f"{labels}/{name(folder)}") if labels else ())]
    read = functools.partial(_read, inventory, folder, labels)
    return Subset("cityscapes" if labels else "images", split_named(name(folder)), folder, read, files, declared=True)


def _label_folder(inventory: Inventory, pictures: str) -> str | None:
    """`gtFine` lies beside the images' folder, or one further up, or in the folder that its own archive made."""
    for root in (parent(pictures), parent(parent(pictures))):
        archives = [path for path in inventory.subfolders(root) if name(path).startswith(f"{LABELS}_trainval")]
        for place in (root, *archives):
            if labels := inventory.subfolder(place, LABELS):
                return labels
    return None


def find_subsets(inventory: Inventory) -> list[Subset]:
    """The splits of a set in Cityscapes' layout. If it has both clear and foggy images, the clear ones are taken."""
    if name(parent(inventory.root)) in (CLEAR, FOGGY):
        return [subset(inventory, inventory.root, _label_folder(inventory, parent(inventory.root)))]
    found = [folder for folder in inventory.folders if name(folder) == CLEAR]
    subsets = []
    for pictures in found or [folder for folder in inventory.folders if name(folder) == FOGGY]:
        folders = [folder for folder in inventory.subfolders(pictures) if any(map(is_image, inventory.walk(folder)))]
        if {"val", "test"} <= set(map(name, folders)):  # the publisher's `test` has no public labels
            folders.remove(f"{pictures}/test")
        subsets += [subset(inventory, folder, _label_folder(inventory, pictures)) for folder in folders]
    return subsets
