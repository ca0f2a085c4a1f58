"""COCO: one JSON file per split."""

from typing import Any

from daod.data.builder import DatasetBuilder, ImageRecord
from daod.data.dataset import Kind
from daod.data.geometry import rotated
from daod.data.label_files import is_true, numbers, read_json
from daod.data.locating import ImageFinder
from daod.errors import DaodError

OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
"""How COCO and CVAT name the files that they put beside `instances_*.json`, in the same structure."""
UNNAMED = "(no file name)"
"""The placeholder for a missing `file_name`. Only scoring allows one, since it opens no images."""

Records = dict[int | str, ImageRecord | None]


def id_key(value: Any) -> int | str:
    """The form in which ids are compared: 7, 7.0, "7" and "007" are one id."""
    if isinstance(value, int):
        return value
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    return int(text) if text.isascii() and text.isdigit() else text


def read_file(file: str, finder: ImageFinder, builder: DatasetBuilder) -> None:
    content = read_json(file)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise DaodError(f"{file}: is not a COCO data set: it has no list of images")
    records: Records = {}
    for number, image in enumerate(content["images"]):
        with builder.recording_faults(f"{file}: images[{number}]"):
            key = id_key(image["id"])
            if key in records:
                raise ValueError(f"repeats the id {image['id']!r}")
            records[key] = None  # if the image is faulty, its annotations are not reported too
            written = image["file_name"] if builder.pixels else str(image.get("file_name") or UNNAMED)
            record = builder.add_listed(image["id"], written, finder.find(written), file)
            record.state_size(image.get("width"), image.get("height"))
            record.areas = []
            records[key] = record
    if builder.labels:
        _read_annotations(file, content, records, builder)


def _read_categories(file: str, content: dict[str, Any], builder: DatasetBuilder) -> dict[int | str, int | None]:
    labels: dict[int | str, int | None] = {}
    for number, category in enumerate(content.get("categories") or ()):
        with builder.recording_faults(f"{file}: categories[{number}]"):
            key = id_key(category["id"])
            earlier = labels.setdefault(key, None)  # if the class is faulty, its annotations are not reported too
            label = builder.label(category["name"])
            if earlier not in (None, label):
                raise ValueError(f"repeats the id {category['id']!r}")
            labels[key] = builder.category_ids[category["id"]] = label
    return labels


def _read_annotations(file: str, content: dict[str, Any], records: Records, builder: DatasetBuilder) -> None:
    labels = _read_categories(file, content, builder)
    for number, annotation in enumerate(content.get("annotations") or ()):
        with builder.recording_faults(f"{file}: annotations[{number}]"):
            image, category = id_key(annotation["image_id"]), id_key(annotation["category_id"])
            if image not in records:
                raise ValueError(f"no image has the id {image!r}")
            if category not in labels:
                raise ValueError(f"no class has the id {category!r}")
            if len(box := numbers(annotation["bbox"])) != 4:
                raise ValueError(f"bbox needs four numbers, not {box}")
            x, y, width, height = box
            corners = [x, y, x + width, y + height]
            attributes = annotation.get("attributes")
            if isinstance(attributes, dict) and attributes.get("rotation"):  # CVAT gives the box before it was turned
                corners[:] = rotated(corners, *numbers([attributes["rotation"]]))
            kind = Kind.CROWD if is_true(annotation.get("iscrowd")) else Kind.OBJECT
            area = float(annotation.get("area") or width * height)
            record, label = records[image], labels[category]
            if record and record.areas is not None and label is not None:
                record.rows.append((*corners, label, kind))
                record.areas.append(area)
