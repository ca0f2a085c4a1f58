"""Cityscapes and Foggy Cityscapes, with boxes made from `gtFine`. Groups, which mark no single object, are left out."""

import functools
from pathlib import Path

import numpy as np

from daod.data import folders, images
from daod.data.dataset import Kind, name_key
from daod.data.file_cache import cached_map
from daod.data.label_files import MAX_IMAGE_LABEL_BYTES, numbers, read_json
from daod.data.reading import Entry, Part, Reading
from daod.errors import DaodError

CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
IDS = {name: number for number, name in CLASSES.items()}
CLEAR, FOGGY, LABELS = "leftImg8bit", "leftImg8bit_foggy", "gtFine"
SPLITS = ("train", "val")  # the labels of `test` are not public


def mask_boxes(path: Path) -> list[list[int]]:
    """Corners and class id of each instance. A pixel holds 1000 × class + instance, or the bare class in a group."""
    mask = images.read_mask(path)
    if mask.ndim != 2 or mask.dtype.itemsize < 2:
        raise DaodError(f"{path}: is not a 16-bit instance mask")
    changes = np.ones((mask.shape[0], mask.shape[1] + 1), bool)
    changes[:, 1:-1] = mask[:, 1:] != mask[:, :-1]
    rows, columns = np.divmod(np.flatnonzero(changes), changes.shape[1])
    starts = np.flatnonzero(columns < mask.shape[1])  # runs of equal pixels are far fewer than pixels
    y, left, right = rows[starts], columns[starts], columns[starts + 1]
    ids = mask[y, left]
    runs = {instance: ids == instance for instance in np.unique(ids).tolist() if instance // 1000 in CLASSES}
    return [
        [int(left[own].min()), int(y[own].min()), int(right[own].max()), int(y[own].max()) + 1, instance // 1000]
        for instance, own in runs.items()
    ]


def polygon_boxes(path: Path) -> list[list[float]]:
    """The same from the polygons, whose points are pixels."""
    boxes = []
    try:
        for found in read_json(path, MAX_IMAGE_LABEL_BYTES)["objects"]:
            if found["label"] in IDS and not found.get("deleted"):
                xs, ys = map(numbers, zip(*found["polygon"], strict=True))
                boxes.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1, IDS[found["label"]]])
    except (KeyError, TypeError, ValueError) as error:
        raise DaodError(f"{path}: is not a Cityscapes polygon file: {error!r}") from error
    return boxes


def locate(root: Path, name: str) -> Path | None:
    """The folder `name` in `root`, or inside the folder that its archive was unpacked into."""
    archives = [path for path in folders.subfolders(root) if path.name.startswith(name.partition("_")[0] + "_trainval")]
    return next(filter(None, (folders.subfolder(place, name) for place in (root, *archives))), None)


def part(pictures: Path, labels: Path | None, split: str) -> Part:
    return Part("cityscapes", split, pictures / split, functools.partial(_read, pictures, labels, split))


def find(path: Path) -> list[Part]:
    if path.name in (CLEAR, FOGGY):
        pictures, roots = path, list(path.absolute().parents[:2])
    elif found := locate(path, CLEAR) or locate(path, FOGGY):
        pictures, roots = found, [path]
    else:
        return []
    labels = next(filter(None, (locate(root, LABELS) for root in roots)), None)
    return [part(pictures, labels, split) for split in SPLITS if (pictures / split).is_dir()]


def _read(pictures: Path, labels: Path | None, split: str, reading: Reading) -> None:
    fog, masks = reading.options.fog, reading.options.cityscapes_boxes == "masks"
    scenes: dict[str, list[Entry]] = {}
    for name, image in folders.walk(pictures / split, *images.SUFFIXES):
        scene, _, ending = name_key(name).partition(f"_{CLEAR}".lower())
        if "_beta_" in ending:
            reading.variant["fog"] = fog
        if "_beta_" not in ending or fog in ("all", ending.rpartition("_")[2]):
            scenes.setdefault(scene, []).append(reading.add(Entry(name.rpartition("/")[2], image, scene=scene)))
    if not reading.labels or labels is None:
        return
    reading.variant["boxes"] = reading.options.cityscapes_boxes
    ending, make = ("_gtFine_instanceIds.png", mask_boxes) if masks else ("_gtFine_polygons.json", polygon_boxes)
    files = {
        name_key(name).rpartition("_gtfine")[0]: path for name, path in folders.walk(labels / split, ending.lower())
    }
    reading.problems += [f"{path}: has no image in {pictures}" for scene, path in files.items() if scene not in scenes]
    reading.problems += [f"{labels / split / scene}{ending}: is absent" for scene in scenes if scene not in files]
    label_of, kind = {number: reading.label(name) for number, name in CLASSES.items()}, int(Kind.OBJECT)
    for (scene, file), boxes in zip(files.items(), cached_map(make, list(files.values()), "Making boxes"), strict=True):
        if isinstance(boxes, DaodError):
            reading.problems.append(str(boxes))
            continue
        for entry in scenes.get(scene, ()):
            entry.label_file, entry.rows = file, [(x1, y1, x2, y2, label_of[n], kind) for x1, y1, x2, y2, n in boxes]
