"""COCO: one JSON file per split."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from daod.data import folders, images
from daod.data.dataset import Kind, name_key
from daod.data.label_files import numbers, read_json
from daod.data.reading import Entry, Part, Reading
from daod.errors import DaodError

NOT_BOXES = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")  # COCO's own other files
USUAL_NAME = re.compile("annotation|instances|coco|label|truth|train|val|test", re.IGNORECASE)


def id_key(value: Any) -> int | str:
    """The form in which ids are compared: 7, 7.0, "7" and "007" are one id."""
    if isinstance(value, int):
        return value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return int(text) if text.isascii() and text.isdigit() else text


def _looks_like_coco(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(2**16)
    except OSError:
        return True  # reading it will say why
    named = bool(USUAL_NAME.search(path.stem)) and not start.lstrip().startswith(b"[")
    return named or any(key in start for key in (b'"images"', b'"annotations"', b'"categories"'))


def find(path: Path) -> list[Part]:
    if path.is_file():
        found = [path] if path.suffix.lower() == ".json" else []
    else:
        nested = folders.subfolder(path, "annotations")
        found = folders.files(path, ".json") + (folders.files(nested, ".json") if nested else [])
        found = [file for file in found if not file.name.startswith(NOT_BOXES) and _looks_like_coco(file)]
    return [Part("coco", folders.split_of(file.stem), file, functools.partial(_read, file)) for file in found]


def _image_finder(file: Path) -> Callable[[str], Path | None]:
    """Looks beside the file, and in the folders where COCO, CVAT, Roboflow and FiftyOne put a split's images."""
    roots = [
        file.parent,
        *([file.absolute().parent.parent] if file.absolute().parent.name.lower() == "annotations" else []),
    ]
    roots = [
        place for root in roots for place in (root, folders.subfolder(root, "images", "data", "JPEGImages")) if place
    ]
    split, ending = folders.split_of(file.stem), file.stem.rpartition("_")[2]
    named = [root / ending for root in roots if (root / ending).is_dir()]
    places = named + [p for root in roots for p, name in folders.split_folders(root).items() if name == split] + roots

    @functools.cache
    def listing(place: Path, inner: tuple[str, ...]) -> dict[str, Path]:
        found = folders.files(place.joinpath(*inner), *images.SUFFIXES)
        return {name_key(path.name): path for path in found} | {path.name: path for path in found}

    def locate(name: str) -> Path | None:
        *parts, base = name.replace("\\", "/").split("/")
        for inner in dict.fromkeys([("/", *parts) if name.startswith("/") else tuple(parts), ()]):
            for place in places:
                if found := listing(place, inner).get(base) or listing(place, inner).get(name_key(base)):
                    return found
        return None

    return locate


def _read(file: Path, reading: Reading) -> None:
    content = read_json(file)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DaodError(f"{file}: is not a COCO data set: it has no list of images")
    entries: dict[int | str, Entry | None] = {}
    locate, taken = _image_finder(file), set()
    for number, image in enumerate(content["images"]):
        with reading.noting(f"{file}: images[{number}]"):
            if (key := id_key(image["id"])) in entries:
                raise ValueError(f"repeats the id {image['id']!r}")
            entries[key] = None
            name = image["file_name"] if reading.pixels else str(image.get("file_name"))
            path = locate(name) if reading.pixels else None
            if reading.pixels and (path is None or path in taken):
                reading.problems.append(f"{file}: the image {name} is {'listed twice' if path else 'absent'}")
            taken.add(path)
            width, height = (round(float(image.get(side) or 0)) for side in ("width", "height"))
            size, place = (width, height) if width and height else None, path or file / str(key) / Path(name).name
            entries[key] = reading.add(Entry(image["id"], place, file, size, areas=[], absent=path is None))
    if reading.labels:
        _read_boxes(file, content, entries, reading)


def _read_boxes(file: Path, content: dict[str, Any], entries: dict[int | str, Entry | None], reading: Reading) -> None:
    labels: dict[int | str, int] = {}
    for number, category in enumerate(content.get("categories") or ()):
        with reading.noting(f"{file}: categories[{number}]"):
            label = reading.label("" if category["name"] is None else str(category["name"]))
            if labels.setdefault(id_key(category["id"]), label) != label:
                raise ValueError(f"repeats the id {category['id']!r}")
            reading.category_ids[category["id"]] = label
    for number, annotation in enumerate(content.get("annotations") or ()):
        with reading.noting(f"{file}: annotations[{number}]"):
            image, category = id_key(annotation["image_id"]), id_key(annotation["category_id"])
            if image not in entries or category not in labels:
                raise ValueError(
                    f"no image has the id {image!r}" if image not in entries else f"no class has the id {category!r}"
                )
            if len(box := numbers(annotation["bbox"])) != 4:
                raise ValueError(f"bbox needs four numbers, not {box}")
            x, y, width, height = box
            crowd = str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true")
            area = float(annotation.get("area") or width * height)
            if (entry := entries[image]) and entry.areas is not None:
                entry.rows.append((x, y, x + width, y + height, labels[category], Kind.CROWD if crowd else Kind.OBJECT))
                entry.areas.append(area)
