"""What labelling tools export, in the layouts that their documentation gives."""

import json
import math
import shutil

import numpy as np
import pytest
from PIL import Image

from daod.data import Kind, open_dataset, read_dataset
from daod.errors import DaodError
from tests import trees
from tests.trees import tree

CAR, PERSON = "0 0.2 0.3 0.2 0.4\n", "1 0.45 0.45 0.1 0.5\n"
ROWS, XML, NAMES = CAR + PERSON, trees.voc_text(), "car\nperson\n"
YAML_NAMES = "names:\n  0: car\n  1: person\n"
KITTI = "car 0 0 -1 10 5 30 25 -1 -1 -1 -1 -1 -1 -1 1.0\nperson 0 0 -1 40 10 50 35 -1 -1 -1 -1 -1 -1 -1 1.0\n"
CLEAN = (100, 50, trees.OBJECTS)


def coco_naming(file_name):
    content = trees.coco_content("a")
    content["images"][0]["file_name"] = file_name
    return content


EXPORTS = {
    "Label Studio's YOLO": {
        "images/8f-a.jpg": None,
        "labels/8f-a.txt": ROWS.replace("1 0.45", "5 0.45"),
        "classes.txt": NAMES,
        "notes.json": {"categories": [{"id": 0, "name": "car"}, {"id": 5, "name": "person"}], "info": {}},
    },
    "Label Studio's COCO": {"images/a.jpg": None, "result.json": coco_naming("../../media/upload/1/a.jpg")},
    "Label Studio's COCO from local storage": {
        "images/a b.jpg": None,
        "result.json": coco_naming("/data/local-files/?d=set%2Fa%20b.jpg"),
    },
    "Label Studio's VOC": {"images/a.jpg": None, "Annotations/a.xml": XML},
    "CVAT's COCO": {
        "images/my_subset/a.jpg": None,
        "annotations/instances_my_subset.json": coco_naming("a.jpg"),
        "annotations/person_keypoints_my_subset.json": coco_naming("a.jpg"),
    },
    "CVAT's VOC": {
        "JPEGImages/clip/a.jpg": None,
        "Annotations/clip/a.xml": XML,
        "SegmentationClass/clip/a.png": None,
        "ImageSets/Main/default.txt": "clip/a\n",
        "labelmap.txt": "background:0,0,0::\ncar:1,2,3::\n",
    },
    "CVAT's Darknet": {
        "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n",
        "obj.names": NAMES,
        "train.txt": "data/obj_train_data/a.jpg\n",
        "obj_train_data/a.jpg": None,
        "obj_train_data/a.txt": ROWS,
    },
    "CVAT's Ultralytics": {
        "data.yaml": "default: default.txt\npath: .\n" + YAML_NAMES,
        "default.txt": "data/images/default/a.jpg\n",
        "images/default/a.jpg": None,
        "labels/default/a.txt": ROWS,
    },
    "CVAT's KITTI": {"default/image_2/a.png": None, "default/label_2/a.txt": KITTI, "labels.txt": NAMES},
    "KITTI's whole download": {
        **{f"{half}/image_2/a.png": None for half in ("training", "testing")},
        **{f"{half}/calib/a.txt": "P0:" + " 0.0" * 12 for half in ("training", "testing")},
        "training/image_3/a.png": None,
        "training/label_2/a.txt": KITTI,
    },
    "a set with its user's other things": {
        "images/a.jpg": None,
        "labels/a.txt": ROWS,
        "classes.txt": NAMES,
        "test/demo.jpg": None,
        "yolov5/data/coco.yaml": "train: train2017.txt\nnames: [cat]",
    },
    "an old copy of the labels": {"images/a.jpg": None, "labels/a.txt": ROWS, "old/a.txt": CAR, "obj.names": NAMES},
    "Darknet, with another machine's paths": {
        "cfg/cars.data": "classes= 2\ntrain = C:\\darknet\\cfg\\list.txt\nnames = cfg/cars.names\n",
        "cfg/cars.names": NAMES,
        "cfg/list.txt": "C:\\darknet\\photos\\a.jpg\n",
        "photos/a.jpg": None,
        "photos/a.txt": ROWS,
    },
    "Ultralytics, listing images": {
        "data.yaml": "train:\n  - images/a.jpg\n" + YAML_NAMES,
        "images/a.jpg": None,
        "labels/a.txt": ROWS,
    },
    "Ultralytics, with its root in `path`": {
        "cars.yaml": "path: v2\ntrain: images\ntest:\n" + YAML_NAMES,
        "v2/images/a.jpg": None,
        "v2/labels/a.txt": ROWS,
    },
    "FiftyOne's VOC": {"data/a.jpg": None, "labels/a.xml": XML},
    "FiftyOne's COCO": {"data/a.jpg": None, "labels.json": coco_naming("a.jpg")},
    "FiftyOne's KITTI": {"data/a.jpg": None, "labels/a.txt": KITTI},
    "FiftyOne's YOLO": {"data/a.jpg": None, "data/a.txt": ROWS, "obj.names": NAMES, "images.txt": "data/a.jpg\n"},
    "labelme, in a folder apart": {"img/a.jpg": None, "ann/a.json": trees.labelme_content("../img/a.jpg")},
    "BDD100K, a file for each image": {
        "images/100k/train/a.jpg": None,
        "labels/100k/train/a.json": {"name": "a", "frames": [{"timestamp": 1, "objects": trees.bdd100k_labels()}]},
    },
    "labels named for the whole file": {"a.jpg": None, "a.jpg.xml": XML},
    "a COCO file of any name": {"export/pics/a.jpg": None, "export/captions_v2.json": coco_naming("a.jpg")},
    "names of other files": {
        "images/readme.jpg": None,
        "labels/readme.txt": ROWS,
        "labels/license.txt": "MIT, 2024",
        "images/readme.txt": "a caption",
        "labels/classes.txt": NAMES,
    },
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_reads_as_what_was_labelled(name, tmp_path):
    root = tree(tmp_path, EXPORTS[name])
    for role in ("source", "all"):
        assert trees.described(open_dataset(root, role)) == [CLEAN]


def turned(box, degrees):
    """The box around the four turned corners."""
    corners = np.array(box, float)[[[0, 1], [2, 1], [2, 3], [0, 3]]]
    centre, angle = corners.mean(0), math.radians(degrees)
    points = (corners - centre) @ [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]] + centre
    return points, [*points.min(0), *points.max(0)]


@pytest.mark.parametrize("degrees", [0, 30, 90, 200.5])
@pytest.mark.parametrize("tool", ["CVAT's COCO", "CVAT's VOC", "roLabelImg", "Ultralytics", "labelme"])
def test_a_rotated_box_becomes_the_upright_box_around_it(tool, degrees, tmp_path):
    box = (35, 20, 65, 28)
    points, expected = turned(box, degrees)
    coco, labelme = trees.coco_content("a", [("car", box)]), trees.labelme_content("a.jpg", [("car", box)])
    coco["annotations"][0]["attributes"] = {"occluded": False, "rotation": degrees}
    labelme["shapes"][0] |= {"shape_type": "polygon", "points": points.tolist()}
    attribute = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    robndbox = f"<robndbox><cx>50</cx><cy>24</cy><w>30</w><h>8</h><angle>{math.radians(degrees)}</angle></robndbox>"
    files = {
        "CVAT's COCO": {"instances.json": coco},
        "CVAT's VOC": {"a.xml": trees.voc_text([("car", box)]).replace("</object>", attribute + "</object>")},
        "roLabelImg": {"a.xml": f"<annotation><object><name>car</name>{robndbox}</object></annotation>"},
        "Ultralytics": {"a.txt": "0 " + " ".join(map(str, (points / trees.SIZE).ravel()))},
        "labelme": {"a.json": labelme},
    }
    (sample,) = open_dataset(tree(tmp_path, {"a.jpg": None} | files[tool])).samples
    assert sample.boxes.tolist() == [pytest.approx(expected)]


def test_labelmes_circles_and_groups_become_boxes_and_a_point_is_left_out(tmp_path):
    content = trees.labelme_content("a.jpg", [("car", (10, 5, 20, 25)), ("car", (25, 10, 30, 20))])
    for shape in content["shapes"]:
        shape["group_id"] = 0
    content["shapes"] += [
        {"label": "ball", "points": [[60, 20], [63, 24]], "shape_type": "circle"},
        {"label": "nose", "points": [[1, 1]], "shape_type": "point"},
        {"label": "__ignore__", "points": [[0, 0], [9, 0], [9, 9]], "shape_type": "polygon"},
    ]
    dataset = open_dataset(tree(tmp_path, {"a.jpg": None, "a.json": content}))
    assert dataset.samples[0].boxes.tolist() == [[10, 5, 30, 25], [55, 15, 65, 25], [0, 0, 9, 9]]
    assert dataset.counts() == {"ball": 1, "car": 1}
    assert [line.partition("a.json: ")[2] for line in dataset.warnings] == ["shapes[3]: a point has no area; left out"]


def test_bdd100ks_test_split_keeps_its_crowds_and_its_frames_without_labels(tmp_path):
    trees.bdd100k(tmp_path, "ab")
    trees.bdd100k(tmp_path, "cd", split="val")
    frames = json.loads((file := tmp_path / "labels/det_20/det_val.json").read_text())
    frames[0]["labels"][1]["attributes"]["crowd"] = True
    del frames[1]["labels"]
    file.write_text(json.dumps(frames))
    for path in (tmp_path, file):
        kinds = {sample.id: sample.kinds.tolist() for sample in open_dataset(path, "test").samples}
        assert kinds == {"c": [Kind.OBJECT, Kind.CROWD], "d": []}


@pytest.mark.parametrize(
    ("colours", "number", "name"), [(None, 26, "car"), ("0 0 0 background\n0 9 0 a tree\n", 1, "a tree")]
)
def test_cvats_cityscapes_is_read_with_the_usual_classes_or_the_users_own(colours, number, name, tmp_path):
    tree(
        tmp_path,
        {"imgsFine/leftImg8bit/default/a_leftImg8bit.png": None} | ({"label_colors.txt": colours} if colours else {}),
    )
    mask = np.zeros((50, 100), np.uint16)
    mask[5:25, 10:30] = 1000 * number + 1
    (tmp_path / "gtFine/default").mkdir(parents=True)
    Image.fromarray(mask).save(tmp_path / "gtFine/default/a_gtFine_instanceIds.png")
    assert trees.described(open_dataset(tmp_path, "source")) == [(100, 50, [(name, (10, 5, 30, 25))])]
    if colours:
        (tmp_path / "label_colors.txt").unlink()
        assert "class 1, which Cityscapes does not have" in read_dataset(tmp_path).problems[0]


@pytest.mark.parametrize("name", ["traffic light", "speed limit 30", "route 1 sign"])
@pytest.mark.parametrize("score", ["", " 0.9"])
def test_a_kitti_class_can_have_several_words(name, score, tmp_path):
    row = f"{name} 0.0 0 -1.5 10 5 30 25 1 1 1 1 1 1 0{score}\n"
    dataset = open_dataset(tree(tmp_path, {"image_2/a.png": None, "label_2/a.txt": row}))
    assert trees.described(dataset) == [(100, 50, [(name, (10, 5, 30, 25))])]


BOX = "0 0.8 0.7 0.2 0.4"


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (f"{BOX} 0.75 0.6 2 0.85 0.8 1", ""),
        (f"{BOX} 0.75 0.6 0.85 0.8", "kpt_shape: [2, 2]"),
        (f"{BOX} 0.75 0.6 0.85 0.8", "task: pose"),
    ],
)
def test_key_points_after_a_box_are_not_a_polygon(row, settings, tmp_path):
    tree(tmp_path, {"images/a.jpg": None, "labels/a.txt": row, "data.yaml": f"names: [face]\n{settings}"})
    assert trees.described(open_dataset(tmp_path)) == [(100, 50, [("face", (70, 25, 90, 45))])]


def test_no_rotated_box_is_taken_for_key_points(tmp_path):
    random = np.random.default_rng(0)
    trees.image(tmp_path / "a.jpg")
    for _ in range(100):
        corner = random.uniform((20, 15), (60, 25))
        points, expected = turned([*corner, *corner + random.uniform(2, 15, 2)], random.uniform(0, 360))
        trees.write(tmp_path / "a.txt", "0 " + " ".join(f"{value:.6f}" for value in (points / trees.SIZE).ravel()))
        assert open_dataset(tmp_path).samples[0].boxes[0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("points", ["0.75 0.6 0.85 0.8", "-1 -1 -1 -1"])
def test_rows_that_could_be_polygons_or_key_points_are_refused_until_the_set_says_which(points, tmp_path):
    tree(tmp_path, {"images/a.jpg": None, "labels/a.txt": f"{BOX} {points}", "labels/classes.txt": "face"})
    with pytest.raises(DaodError, match=r"a\.txt: line 1: could be a polygon, or a box followed by key points"):
        open_dataset(tmp_path)
    trees.write(tmp_path / "data.yaml", "task: segment")
    assert open_dataset(tmp_path).samples[0].boxes[0, 3] == pytest.approx(35 if "-" in points else 40)


def test_an_export_that_is_still_packed_is_named_as_an_archive(tmp_path):
    archive = shutil.make_archive(tmp_path / "project-3", "zip", trees.coco(tmp_path / "cars"))
    with pytest.raises(DaodError, match=r"project-3\.zip: is an archive; unpack it"):
        open_dataset(archive, "source")
