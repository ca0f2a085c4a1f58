"""One image's predictions as files: a picture, or labels for a labelling tool."""

import xml.etree.ElementTree as xml
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from daod.data import Sample, read_image
from daod.data.dataset import NOT_TEXT
from daod.inference.found import Found
from daod.reporting.drawing import draw_detections
from daod.runtime.files import replacing, write_text

ORIGIN = "model-labelled by daod-suite; not checked by a person"


def write_picture(path: Path, sample: Sample, classes: Sequence[str], found: Found) -> None:
    picture = draw_detections(read_image(sample.path), *found, classes=classes, min_score=0)
    with replacing(path) as partial:
        picture.save(partial, "JPEG", quality=90)


def write_yolo_names(folder: Path, classes: Sequence[str]) -> None:
    write_text(folder / "data.yaml", f"# {ORIGIN}\n" + yaml.safe_dump({"names": list(classes)}, allow_unicode=True))
    write_text(folder / "classes.txt", "".join(" ".join(name.split()) + "\n" for name in classes))


def write_yolo(path: Path, sample: Sample, classes: Sequence[str], found: Found) -> None:
    corners = found.boxes.reshape(-1, 2, 2) / (sample.width, sample.height)
    centres_and_sizes = np.column_stack([corners.mean(1), corners[:, 1] - corners[:, 0]])
    lines = [
        f"{label} " + " ".join(f"{value:.6f}" for value in row) + "\n"
        for label, row in zip(found.labels, centres_and_sizes, strict=True)
    ]
    write_text(path, "".join(lines))


def _add_fields(parent: xml.Element, **fields: object) -> None:
    for tag, value in fields.items():
        xml.SubElement(parent, tag).text = NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", str(value))


def write_voc(path: Path, sample: Sample, classes: Sequence[str], found: Found) -> None:
    root = xml.Element("annotation")
    _add_fields(root, filename=sample.path.name)
    _add_fields(xml.SubElement(root, "source"), annotation=ORIGIN)
    _add_fields(xml.SubElement(root, "size"), width=sample.width, height=sample.height, depth=3)
    for box, label, score in zip(*found, strict=True):
        left, top, right, bottom = box.round().astype(int).tolist()  # VOC's pixels are inclusive, and count from 1
        thing = xml.SubElement(root, "object")
        _add_fields(thing, name=classes[label], difficult=0, score=f"{score:.4f}")
        corners = xml.SubElement(thing, "bndbox")
        _add_fields(corners, xmin=min(left + 1, right), ymin=min(top + 1, bottom), xmax=right, ymax=bottom)
    xml.indent(root)
    write_text(path, xml.tostring(root, "unicode") + "\n")
