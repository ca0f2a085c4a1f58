import json
import shutil
import unicodedata

import pytest

from daod.data import Kind, ReadOptions, open_dataset
from daod.data.inspection import summary
from daod.errors import DaodError
from tests import trees

FORMATS = ["coco", "voc", "yolo", "kitti", "cityscapes", "labelme", "bdd100k"]
CLEAN = [(100, 50, trees.OBJECTS)] * 2
LABEL_FILES = (".json", ".xml", ".txt", ".yaml")
each_format = pytest.mark.parametrize("name", FORMATS)


@each_format
def test_every_format_reads_the_same_boxes(name, tmp_path):
    dataset = open_dataset(getattr(trees, name)(tmp_path))
    assert dataset.format == name
    assert trees.described(dataset) == CLEAN


@each_format
@pytest.mark.parametrize(
    "save",
    [
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: b"\n" + content.replace(b"\n", b"  \n\n"),
        bytes.rstrip,
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "no last newline"],
)
def test_byte_order_marks_line_ends_and_blank_lines_change_no_box(name, save, tmp_path):
    root = trees.voc(tmp_path, lists={"train": "ab"}) if name == "voc" else getattr(trees, name)(tmp_path)
    for path in root.rglob("*"):
        if path.suffix in LABEL_FILES:
            path.write_bytes(save(path.read_bytes()))
    assert trees.described(open_dataset(root, options=ReadOptions(cityscapes_boxes="polygons"))) == CLEAN


@each_format
def test_litter_and_odd_file_names_change_no_box(name, tmp_path):
    """Litter, upper-case suffixes, spaces and accents, and image names decomposed as macOS stores them."""
    root = getattr(trees, name)(tmp_path / "mes données [v2]", names=("a b.1", "é"))
    for path in list(root.rglob("*")):
        if path.is_dir():
            (path / ".DS_Store").write_bytes(b"\0")
            (path / "Thumbs.db").write_bytes(b"\0")
            continue
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
        trees.write(root / "__MACOSX" / path.name, "")
        if path.suffix in (".jpg", ".png") and "gtFine" not in path.name:
            path.rename(path.with_name(unicodedata.normalize("NFD", path.stem) + path.suffix.upper()))
    assert trees.described(open_dataset(root)) == CLEAN


@pytest.mark.parametrize("name", ["voc", "yolo", "kitti"])
def test_an_image_without_a_label_file_has_no_objects(name, tmp_path):
    root = getattr(trees, name)(tmp_path)
    next(path for path in root.rglob("b.*") if path.suffix in LABEL_FILES).unlink()
    assert trees.described(open_dataset(root)) == [CLEAN[0], (100, 50, [])]


@each_format
def test_a_target_is_the_same_with_its_labels_broken_or_deleted(name, tmp_path):
    root = getattr(trees, name)(tmp_path, names=("b", "a"))
    before = open_dataset(root, "target")
    labels = [path for path in root.rglob("*.*") if path.suffix in LABEL_FILES or "gtFine" in path.name]
    for path in labels:
        if path.suffix not in (".json", ".yaml"):
            path.write_text("broken")
    broken = open_dataset(root, "target")
    for path in labels:
        path.unlink()
    assert before.fingerprint == broken.fingerprint == open_dataset(root, "target").fingerprint
    assert len(before) == 2
    assert not len(before.boxes().labels)


def test_coco_is_read_with_text_ids_and_without_optional_fields(tmp_path):
    trees.image(tmp_path / "a.jpg")
    content = {
        "images": [{"id": "x-1", "file_name": "C:\\Users\\me\\a.jpg"}],
        "categories": [{"id": "7", "name": "car"}],
        "annotations": [{"image_id": "x-1", "category_id": 7, "bbox": ["10", 5, 20.0, 20]}],
    }
    assert trees.described(open_dataset(trees.write(tmp_path / "export.json", json.dumps(content)))) == [
        (100, 50, trees.OBJECTS[:1])
    ]


def test_a_folders_name_and_stray_text_do_not_decide_the_format(tmp_path):
    assert trees.described(open_dataset(trees.coco(tmp_path / "coco", images="JPEGImages"))) == CLEAN
    trees.write(trees.image(tmp_path / "bare/a.jpg").with_name("cameras.txt"), "front, rear")
    assert open_dataset(tmp_path / "bare").format == "images"


def test_voc_is_read_with_decimals_parts_and_no_size(tmp_path):
    trees.image(tmp_path / "a.jpg")
    part = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
    box = "<bndbox><ymax> 25.5 </ymax><xmax>30.0</xmax><xmin>11.25</xmin><ymin>6</ymin></bndbox>"
    trees.write(tmp_path / "a.xml", f"<annotation><object>{part}<name> Car </name>{box}</object></annotation>")
    assert trees.described(open_dataset(tmp_path)) == [(100, 50, [("car", (10.25, 5, 30, 25.5))])]


@pytest.mark.parametrize(
    ("names", "expected"), [({}, "1"), ({"classes.txt": "yes\nno\n"}, "no"), ({"set.yml": "names: [yes, no]"}, "no")]
)
def test_a_yolo_polygon_becomes_a_box_and_class_names_stay_text(names, expected, tmp_path):
    trees.image(tmp_path / "images/a.jpg")
    trees.write(tmp_path / "labels/a.txt", "1 0.1 0.1 0.3 0.2 0.2 0.5\n1 0.2 0.3 0.2 0.4 0.97\n")
    for name, text in names.items():
        trees.write(tmp_path / name, text)
    assert trees.described(open_dataset(tmp_path)) == [(100, 50, [(expected, (10, 5, 30, 25))] * 2)]


def _coco_2017(root):
    trees.coco(root, "ab", file="annotations/instances_train2017.json", images="train2017")
    trees.coco(root, "a", file="annotations/instances_val2017.json", images="val2017")
    trees.write(root / "annotations/captions_val2017.json", '{"images": []}')


def _roboflow(root):
    for split, names in (("train", "ab"), ("valid", "c"), ("test", "def")):
        trees.coco(root / split, names, file="_annotations.coco.json", images=".")


def _roboflow_yolo(root):
    for split, names in (("train", "ab"), ("valid", "c")):
        trees.yolo(root / split, names, split=".", settings=False)
    trees.write(root / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [car, person]")


@pytest.mark.parametrize(
    ("make", "total"),
    [
        (_coco_2017, 3),
        (_roboflow, 6),
        (_roboflow_yolo, 3),
        (
            lambda root: trees.voc(
                root / "VOC2007", "abc", lists={"train": "a", "val": "b", "trainval": "ab", "test": "c"}
            ),
            3,
        ),
        (lambda root: [trees.yolo(root, "ab"), trees.yolo(root, "c", split="val")], 3),
        (lambda root: [trees.yolo(root, "ab", settings=False), trees.yolo(root, "c", split="val", settings=False)], 3),
        (lambda root: [trees.cityscapes(root), trees.cityscapes(root, "c", splits=["val"])], 3),
        (lambda root: [trees.image(root / f"{name}.png") for name in ("train/a", "train/deep/a", "val/a")], 3),
    ],
)
def test_a_folder_of_splits_gives_each_role_its_own(make, total, tmp_path):
    make(tmp_path)
    sets = {role: open_dataset(tmp_path, role) for role in ("source", "target", "test", "all")}
    assert [len(dataset) for dataset in sets.values()] == [2, 2, 1, total]
    assert not {sample.path for sample in sets["source"].samples} & {sample.path for sample in sets["test"].samples}


def test_an_unclear_split_is_not_guessed(tmp_path):
    shutil.copy(trees.coco(tmp_path) / "annotations.json", tmp_path / "annotations_old.json")
    with pytest.raises(DaodError, match=r"no single train split.*annotations_old\.json"):
        open_dataset(tmp_path, "source")


def test_difficult_crowd_and_dontcare_do_not_count(tmp_path):
    content = trees.coco_content("a")
    content["annotations"][1]["iscrowd"] = 1
    trees.write(trees.coco(tmp_path / "coco", "a") / "annotations.json", json.dumps(content))
    trees.voc(tmp_path / "voc", "a", difficult=["person"])
    trees.kitti(tmp_path / "kitti", "a", [trees.OBJECTS[0], ("dontcare", (0, 0, 9, 9))])
    for name, kind in (("coco", Kind.CROWD), ("voc", Kind.DIFFICULT), ("kitti", Kind.CROWD)):
        dataset = open_dataset(tmp_path / name).with_classes(["car", "person"])
        assert dataset.counts() == {"car": 1, "person": 0}
        assert dataset.samples[0].kinds.tolist() == [Kind.OBJECT, kind]


def test_renaming_merges_classes_in_any_case(tmp_path):
    root = trees.voc(tmp_path, objects=trees.one_of_each(["Vehicle", "CAR", "car", "bike"]))
    assert open_dataset(root, options=ReadOptions(rename=("vehicle=car",))).with_classes(["Car"]).counts() == {"Car": 6}
    with pytest.raises(DaodError, match="OLD=NEW"):
        open_dataset(root, options=ReadOptions(rename=("vehicle",)))


def test_each_chosen_level_of_fog_gives_every_scene_once_with_its_boxes(tmp_path):
    foggy = trees.cityscapes(tmp_path, foggy=True) / "leftImg8bit_foggy"
    for level, count in (("0.02", 2), ("all", 6)):
        dataset = open_dataset(foggy, options=ReadOptions(fog=level))
        assert len({sample.id for sample in dataset.samples}) == count
        assert len({sample.scene for sample in dataset.samples}) == 2
        assert summary(dataset)["fog"] == level
        assert trees.described(dataset) == CLEAN[:1] * count


def test_a_mask_gives_the_visible_box_and_a_polygon_the_whole(tmp_path):
    root = trees.cityscapes(
        tmp_path, "a", [("car", (0, 0, 40, 20)), ("bus", (30, 0, 100, 30)), ("rider", (10, 0, 20, 20))]
    )
    masks, polygons = (open_dataset(root, options=ReadOptions(cityscapes_boxes=kind)) for kind in ("masks", "polygons"))
    assert dict(trees.described(masks)[0][2]) == {
        "car": (0, 0, 30, 20),
        "bus": (30, 0, 100, 30),
        "rider": (10, 0, 20, 20),
    }
    assert dict(trees.described(polygons)[0][2])["car"] == (0, 0, 40, 20)


@pytest.mark.parametrize(
    ("folder", "kind", "images", "boxes"),
    [
        ("day/train", "coco", 600, {"car": 3670, "person": 500}),
        ("day", "coco", 750, {"car": 3670 + 943, "person": 500 + 136}),
        ("night", "coco", 800, {"car": 2736 + 1555, "person": 202 + 136}),
        ("fog", "coco", 500, {"car": 1821 + 1182, "person": 277 + 152}),
        ("sim", "voc", 140, {"vehicle": 277, "traffic_light": 333, "bike": 34, "motobike": 16, "traffic_sign": 10}),
        (
            "kitti",
            "kitti",
            25,
            {
                "Car": 56,
                "Pedestrian": 12,
                "Tram": 9,
                "Person_sitting": 5,
                "Truck": 4,
                "Van": 3,
                "Cyclist": 2,
                "Misc": 1,
            },
        ),
        ("yolo-export", "yolo", 6, {"car": 62, "person": 22, "truck": 6}),
        ("yolo-export/valid", "yolo", 6, {"car": 62, "person": 22, "truck": 6}),
    ],
)
def test_real_sets_have_their_known_numbers_of_images_and_boxes(folder, kind, images, boxes, real_data):
    found = summary(open_dataset(real_data / folder))
    assert (found["format"], found["images"], len(found["problems"])) == (kind, images, 2 * (folder == "yolo-export"))
    assert boxes.items() <= found["boxes"].items()
    assert kind != "kitti" or found["ignored"] == 91
