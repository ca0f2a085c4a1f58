"""Pascal VOC: one XML file per image, with one-based, inclusive pixel coordinates."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from daod.data.builder import DatasetBuilder, ImageRecord
from daod.data.dataset import Kind
from daod.data.geometry import from_centre, rotated
from daod.data.label_files import is_true, numbers, read_xml


def _numbers(obj: Element, shape: str, *tags: str) -> list[float]:
    element = obj.find(shape)
    if element is None:
        raise KeyError(shape)
    texts = [(element.findtext(tag) or "").strip() for tag in tags]
    if not all(texts):
        raise KeyError(f"{shape}/{tags[texts.index('')]}")
    return numbers(texts)


def _corners(obj: Element) -> Sequence[float]:
    if obj.find("robndbox") is not None:  # roLabelImg's rotated box
        *box, radians = _numbers(obj, "robndbox", "cx", "cy", "w", "h", "angle")
        return rotated(from_centre(*box), math.degrees(radians))
    x1, y1, x2, y2 = _numbers(obj, "bndbox", "xmin", "ymin", "xmax", "ymax")
    degrees = 0.0
    for attributes in obj.findall("attributes"):  # CVAT gives the box before it was turned, and the angle
        (degrees,) = numbers([attributes.findtext("attribute[name='rotation']/value") or 0])
    return rotated((x1 - 1, y1 - 1, x2, y2), degrees)


def read_labels(records: Sequence[ImageRecord], builder: DatasetBuilder) -> None:
    for record in records:
        with builder.recording_faults(record.label_file):
            root = read_xml(str(record.label_file))
            if root.tag != "annotation":
                raise ValueError(f"is not a VOC annotation: its root is <{root.tag}>")
            record.state_size(root.findtext("size/width"), root.findtext("size/height"))
            for number, obj in enumerate([*root.findall("object"), *root.findall("objects/object")], 1):
                with builder.recording_faults(f"{record.label_file}: object {number}"):
                    label = builder.label(obj.findtext("name"))
                    kind = Kind.DIFFICULT if is_true(obj.findtext("difficult")) else Kind.OBJECT
                    record.rows.append((*_corners(obj), label, kind))
