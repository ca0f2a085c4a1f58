"""A set with awkward names, splits and stray files reads back exactly as it was written, in every format."""

import functools
import io
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from daod.data import read_dataset
from daod.data.dataset import name_key
from daod.errors import DaodError
from tests import trees

AWKWARD = ["license_1", "README", "notes", "train", "val", "test_2", "classes", "data", "labels", "a.b", "007", "é"]
CLASSES = ["car", "traffic light", "no", "007", "é & <b>", "train", "Fußgänger", "a: b", "#1"]
STRAYS = {
    "README.md": "Cars, 2024",
    "LICENSE.txt": "Copyright 2024 2025",
    "config.yaml": "train: {epochs: 3}\nval: true",
    "broken.yml": "}{",
    "meta.json": '{"images": 12, "categories": 2}',
    "camera.xml": "<camera><focus>3</focus></camera>",
    "clip.mp4": "video",
    "Thumbs.db": "",
    "._a.txt": "\0\5",
}
SPELLINGS = {"train": ["train", "Train", "training", "train2017"], "val": ["val", "valid", "Validation", "val2017"]}

letters = st.text("abXY01 _-.()[]#%&é日", min_size=1, max_size=6).map(lambda text: f"i{text}_")
boxes = st.tuples(st.integers(0, 80), st.integers(0, 30), st.integers(3, 20), st.integers(3, 20)).map(
    lambda box: (box[0], box[1], box[0] + box[2], box[1] + box[3])
)


@functools.cache
def encoded(suffix):
    Image.new("RGB", trees.SIZE).save(file := io.BytesIO(), Image.registered_extensions()[suffix.lower()])
    return file.getvalue()


def coco_file(images, classes):
    return {
        "images": [{"id": number, "file_name": file} for number, file in enumerate(images)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes)],
        "annotations": [
            {"image_id": number, "category_id": classes.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, objects in enumerate(images.values())
            for name, (x1, y1, x2, y2) in objects
        ],
    }


def cityscapes_mask(objects):
    mask = np.zeros(trees.SIZE[::-1], np.uint16)
    for _, (x1, y1, x2, y2) in objects:
        mask[y1:y2, x1:x2] = 26_000
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def layout(name, splits, classes):
    """The files of a set, and each image's path. `splits` maps a split's name to its images' objects by file name."""
    files, paths = {}, {}
    for split, images in splits.items():
        for file, objects in images.items():
            stem = file.rpartition(".")[0]
            xml = trees.voc_text([(escape(label), box) for label, box in objects])
            kitti = "".join(f"{label} 0.0 0 0.1 {' '.join(map(str, box))} 1 1 1 1 1 1 0\n" for label, box in objects)
            scene = f"{split}/ulm/{stem}"
            paths[file], labels = {
                "coco": (f"images/{split}/{file}", {}),
                "bdd100k": (f"images/100k/{split}/{file}", {}),
                "voc": (f"JPEGImages/{file}", {f"Annotations/{stem}.xml": xml}),
                "voc in folders": (f"{split}/data/{file}", {f"{split}/labels/{stem}.xml": xml}),
                "yolo": (f"images/{split}/{file}", {f"labels/{split}/{stem}.txt": trees.yolo_text(objects, classes)}),
                "darknet": (f"obj/{file}", {f"obj/{stem}.txt": trees.yolo_text(objects, classes)}),
                "kitti": (f"{split}/image_2/{file}", {f"{split}/label_2/{stem}.txt": kitti}),
                "labelme": (f"{split}/{file}", {f"{split}/{stem}.json": trees.labelme_content(file, objects)}),
                "cityscapes": (
                    f"leftImg8bit/{scene}_leftImg8bit{file[len(stem) :]}",
                    {f"gtFine/{scene}_gtFine_instanceIds.png": cityscapes_mask(objects)},
                ),
            }[name]
            files |= labels | {paths[file]: encoded(file[len(stem) :])}
        frames = [{"name": file, "labels": trees.bdd100k_labels(objects)} for file, objects in images.items()]
        files |= {
            "coco": {f"annotations/instances_{split}.json": coco_file(images, classes)},
            "bdd100k": {f"labels/det_20/det_{split}.json": frames},
            "voc": {f"ImageSets/Main/{split}.txt": "\n".join(file.rpartition(".")[0] for file in images)},
            "darknet": {f"{split}.txt": "\n".join(f"data/obj/{file}" for file in images)},
        }.get(name, {})
    if name == "yolo":
        files["data.yaml"] = json.dumps({split: f"images/{split}" for split in splits} | {"names": classes})
    if name == "darknet":
        files["obj.data"] = "".join(f"{split} = data/{split}.txt\n" for split in splits) + "names = data/obj.names"
        files["obj.names"] = "\n".join(classes)
    return files, paths


@pytest.mark.parametrize(
    "name", ["coco", "bdd100k", "voc", "voc in folders", "yolo", "darknet", "kitti", "labelme", "cityscapes"]
)
@settings(max_examples=25)
@given(data=st.data())
def test_a_set_reads_back_as_it_was_written_or_is_refused(name, data):
    classes = data.draw(st.lists(st.sampled_from(CLASSES), min_size=1, max_size=3, unique=True))
    objects = st.lists(st.tuples(st.sampled_from(classes), boxes), min_size=1, max_size=3)
    if name == "cityscapes":
        classes = ["car"]
        objects = st.lists(st.tuples(st.just("car"), boxes), min_size=1, max_size=1)
    stems = data.draw(st.lists(st.sampled_from(AWKWARD) | letters, min_size=2, max_size=6, unique_by=name_key))
    kinds = data.draw(st.sampled_from([["train"], ["val"], ["train", "val"]]))
    spelt = {kind: data.draw(st.sampled_from(SPELLINGS[kind])) for kind in kinds}
    splits = {
        spelt[kind]: {
            stem + data.draw(st.sampled_from([".jpg", ".PNG", ".jpe", ".gif", ".ppm"])): data.draw(objects)
            for stem in stems[number :: len(kinds)]
        }
        for number, kind in enumerate(kinds)
    }
    files, paths = layout(name, splits, classes)
    folders = sorted({"", *(file.rpartition("/")[0] + "/" for file in files if "/" in file)})
    strays = data.draw(st.lists(st.tuples(st.sampled_from(folders), st.sampled_from(sorted(STRAYS))), max_size=4))
    files |= {folder + stray: STRAYS[stray] for folder, stray in strays}

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, data.draw(st.sampled_from(["set", "test", "images", "my data [2]"])))
        wrapped = root / data.draw(st.sampled_from(["", "archive"]))
        for file, content in files.items():
            (wrapped / file).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            (wrapped / file).write_bytes(text if isinstance(text, bytes) else text.encode())

        for role, wanted in (("source", ["train"]), ("test", kinds[-1:]), ("all", kinds)):
            if wanted[0] not in kinds:
                with pytest.raises(DaodError, match="has no single train split"):
                    read_dataset(root, role)
                continue
            dataset = read_dataset(root, role)
            assert dataset.problems == []
            assert dict(zip((sample.path for sample in dataset.samples), trees.described(dataset), strict=True)) == {
                wrapped / paths[file]: (100, 50, sorted((label.lower(), box) for label, box in objects))
                for kind in wanted
                for file, objects in splits[spelt[kind]].items()
            }
            reported = {Path(file) for some in dataset.left_out.values() for file in some}
            unread = {wrapped / path for path in paths.values()} - {sample.path for sample in dataset.samples}
            assert unread <= reported
        assert {sample.path for sample in read_dataset(root, "target").samples} == {
            wrapped / paths[file] for file in splits[spelt[kinds[0]]]
        }
