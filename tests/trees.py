"""Small generated data sets, in each format's and each publisher's layout."""

import json

import numpy as np
from PIL import Image

from daod.data.formats.cityscapes import CLASSES

OBJECTS = [("car", (10, 5, 30, 25)), ("person", (40, 10, 50, 35))]
SIZE = (100, 50)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def image(path, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(noise).save(path)
    return path


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return path


def coco_content(names=("a", "b"), objects=OBJECTS, categories=None):
    categories = categories or {1: "car", 2: "person"}
    ids = {name.lower(): number for number, name in categories.items()}
    rows = [
        {"image_id": number, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
        for number in range(1, len(names) + 1)
        for name, (x1, y1, x2, y2) in objects
    ]
    return {
        "images": [
            {"id": n, "file_name": f"{name}.jpg", "width": 100, "height": 50} for n, name in enumerate(names, 1)
        ],
        "annotations": [row | {"id": number} for number, row in enumerate(rows)],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }


def coco(root, names=("a", "b"), objects=OBJECTS, categories=None, file="annotations.json", images="images"):
    for name in names:
        image(root / images / f"{name}.jpg")
    write(root / file, json.dumps(coco_content(names, objects, categories), indent=1, ensure_ascii=False))
    return root


def voc_text(objects=OBJECTS, size=SIZE, difficult=()):
    rows = [
        f"<object><name>{name}</name><difficult>{int(name in difficult)}</difficult>\n<bndbox><xmin>{x1 + 1}</xmin>"
        f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in objects
    ]
    return (
        f"<annotation>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{''.join(rows)}</annotation>\n"
    )


def voc(root, names=("a", "b"), objects=OBJECTS, lists=None, difficult=()):
    for name in names:
        image(root / "JPEGImages" / f"{name}.jpg")
        write(root / "Annotations" / f"{name}.xml", voc_text(objects, difficult=difficult))
    for split, listed in (lists or {}).items():
        write(root / "ImageSets/Main" / f"{split}.txt", "\n".join(listed) + "\n")
    return root


def yolo_text(objects, classes=("car", "person")):
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 200} {(y1 + y2) / 100} {(x2 - x1) / 100} {(y2 - y1) / 50}\n"
        for name, (x1, y1, x2, y2) in objects
    )


def yolo(root, names=("a", "b"), objects=OBJECTS, split="train", settings=True):
    for name in names:
        image(root / "images" / split / f"{name}.jpg")
        write(root / "labels" / split / f"{name}.txt", yolo_text(objects))
    if settings:
        write(
            root / "data.yaml",
            "path: C:\\Users\\me\\set\ntrain: images/train\nval: images/val\nnames:\n  0: car\n  1: person\n",
        )
    return root


def kitti(root, names=("a", "b"), objects=OBJECTS):
    rows = [
        f"{name.capitalize().replace('Dontcare', 'DontCare')} 0.00 0 -1.5 {' '.join(map(str, box))} 1 1 1 1 1 1 0\n"
        for name, box in objects
    ]
    for name in names:
        image(root / "training/image_2" / f"{name}.png")
        write(root / "training/label_2" / f"{name}.txt", "".join(rows))
    return root


def cityscapes(root, names=("a", "b"), objects=OBJECTS, splits=("train",), foggy=False):
    """Each scene also has road, a caravan and a group of cars, none of which gives a box."""
    ids = {name: number for number, name in CLASSES.items()}
    mask = np.full(SIZE[::-1], 7, np.uint16)
    mask[45:, :20], mask[45:, 80:] = ids["car"], 29_000
    polygons = [
        {"label": "cargroup", "polygon": [[0, 45], [19, 45], [19, 49]]},
        {"label": "road", "polygon": [[0, 0], [9, 9], [0, 9]]},
    ]
    for number, (name, (x1, y1, x2, y2)) in enumerate(objects):
        mask[y1:y2, x1:x2] = 1000 * ids[name] + number
        polygons.append({"label": name, "polygon": [[x1, y1], [x2 - 1, y1], [x2 - 1, y2 - 1], [x1, y2 - 1]]})
    for scene in (f"{split}/ulm/ulm_{split}{name}_000019" for split in splits for name in names):
        image(root / f"leftImg8bit/{scene}_leftImg8bit.png")
        write(
            root / f"gtFine/{scene}_gtFine_polygons.json",
            json.dumps({"imgWidth": 100, "imgHeight": 50, "objects": polygons}),
        )
        Image.fromarray(mask).save(root / f"gtFine/{scene}_gtFine_instanceIds.png")
        for level in ("0.005", "0.01", "0.02") if foggy else ():
            image(root / f"leftImg8bit_foggy/{scene}_leftImg8bit_foggy_beta_{level}.png")
    return root


def one_of_each(classes):
    return [(name, (5 * number, 10, 5 * number + 5, 40)) for number, name in enumerate(classes)]


def official(root):
    """Two images of every split of the papers' data sets, unpacked as their archives do."""
    from daod.data.official import ART_CLASSES, PASCAL_CLASSES

    cityscapes(root / "cityscapes", objects=one_of_each(CLASSES.values()), splits=("train", "val"), foggy=True)
    voc(root / "sim10k/VOC2012", objects=one_of_each(["car", "motorbike"]))
    kitti(
        root / "kitti",
        objects=one_of_each(
            ["car", "van", "truck", "pedestrian", "person_sitting", "cyclist", "tram", "misc", "dontcare"]
        ),
    )
    for year in ("VOC2007", "VOC2012"):
        voc(
            root / "VOCdevkit" / year,
            "abc",
            one_of_each(PASCAL_CLASSES),
            {"trainval": "ab", "test": "c"},
            difficult=["cat"],
        )
    for split in ("train", "val"):
        names = ["person", "rider", "car", "truck", "bus", "motor", "bike", "traffic sign"]
        frames = []
        for name, time in (("a", "daytime"), ("b", "daytime"), ("c", "night")):
            image(root / f"bdd100k/images/100k/{split}/{name}.jpg")
            labels = bdd100k_labels(one_of_each(names))
            frames.append({"name": f"{name}.jpg", "attributes": {"timeofday": time}, "labels": labels})
        write(root / f"bdd100k/labels/bdd100k_labels_images_{split}.json", json.dumps(frames))
    for style, classes in (("clipart", PASCAL_CLASSES), ("watercolor", ART_CLASSES), ("comic", ART_CLASSES)):
        voc(root / style, "abcde", one_of_each(classes), {"train": "ab", "test": "cd", "extra": "e"})
    return root


def described(dataset):
    """What a set holds, for comparing formats: each image's size, and its boxes with their class names."""
    return [
        (
            s.width,
            s.height,
            sorted(
                (dataset.classes[label].lower(), tuple(box.round(4)))
                for label, box in zip(s.labels, s.boxes, strict=True)
            ),
        )
        for s in dataset.samples
    ]


def tree(root, files):
    """Write each file: an image where the content is None, JSON where it is not text."""
    for name, content in files.items():
        if content is None:
            image(root / name)
        else:
            write(root / name, content if isinstance(content, str) else json.dumps(content))
    return root


def labelme_content(name, objects=OBJECTS):
    shapes = [
        {"label": label, "points": [[x2, y2], [x1, y1]], "group_id": None, "shape_type": "rectangle", "flags": {}}
        for label, (x1, y1, x2, y2) in objects
    ]
    return {"version": "5.5.0", "shapes": shapes, "imagePath": name, "imageHeight": 50, "imageWidth": 100}


def labelme(root, names=("a", "b"), objects=OBJECTS):
    for name in names:
        image(root / f"{name}.jpg")
        write(root / f"{name}.json", json.dumps(labelme_content(f"{name}.jpg", objects), indent=2))
    return root


def bdd100k_labels(objects=OBJECTS):
    """Each frame also has a lane, which gives no box."""
    boxes = [
        {"category": name, "attributes": {"occluded": False}, "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1}}
        for name, (x1, y1, x2, y2) in objects
    ]
    return [*boxes, {"category": "lane", "poly2d": [{"vertices": [[0, 0], [9, 9]], "types": "LL", "closed": False}]}]


def bdd100k(root, names=("a", "b"), objects=OBJECTS, split="train"):
    for name in names:
        image(root / "images/100k" / split / f"{name}.jpg")
    frames = [{"name": f"{name}.jpg", "labels": bdd100k_labels(objects)} for name in names]
    write(root / f"labels/det_20/det_{split}.json", json.dumps(frames, indent=2))
    return root
