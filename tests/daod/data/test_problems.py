import json

import pytest
from PIL import Image

from daod.data import images, label_files, open_dataset, read_dataset
from daod.data.formats import cityscapes
from daod.errors import DaodError
from tests import trees


def test_all_problems_are_reported_at_once_with_their_files(tmp_path):
    root = trees.voc(tmp_path, ["cut", "xml", "gone", "size", "field", "text", "fine"])
    trees.cut_short(root / "JPEGImages/cut.jpg")
    trees.cut_short(root / "Annotations/xml.xml")
    trees.cut_short(trees.image(root / "JPEGImages/png.png"))
    (root / "JPEGImages/gone.jpg").unlink()
    trees.write(root / "JPEGImages/text.jpg", "not an image")
    trees.write(root / "Annotations/size.xml", trees.voc_text(size=(50, 100)))
    trees.write(root / "Annotations/field.xml", trees.voc_text().replace("<xmin>11</xmin>", ""))
    with pytest.raises(DaodError) as raised:
        open_dataset(root)
    causes = {
        "cut.jpg": "truncated",
        "png.png": "truncated",
        "text.jpg": "not a readable image",
        "xml.xml": "not valid XML",
        "gone.xml": "has no image",
        "size.xml": "states 50×100",
        "field.xml": "lacks 'bndbox/xmin'",
    }
    lines = str(raised.value).splitlines()
    assert len(lines) == len(causes)
    assert all(any(name in line and cause in line for line in lines) for name, cause in causes.items())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content["images"][0].update(file_name="gone.jpg"), "gone.jpg is absent"),
        (lambda content: content["images"].append(content["images"][0]), "repeats the id 1"),
        (lambda content: content["annotations"][0].update(image_id=9), "no image has the id 9"),
        (lambda content: content["annotations"][0].update(category_id=9), "no class has the id 9"),
        (lambda content: content["annotations"][0].update(bbox=[1, 2, 3]), "four numbers"),
        (lambda content: content["annotations"][0].update(bbox=[1, 2, 3, float("nan")]), "not finite"),
        (lambda content: content["annotations"][0].pop("bbox"), "lacks 'bbox'"),
        (lambda content: content["categories"][0].update(name=None), "a class has no name"),
        (lambda content: content["categories"][0].update(name="c\0r"), "has a control character"),
        (lambda content: [row.update(bbox=[0.1, 0.2, 0.5, 0.5]) for row in content["annotations"]], "normalised"),
        (lambda content: content["images"][1].update(file_name="a.jpg"), "a.jpg is listed twice"),
        (lambda content: content.pop("images"), "not a COCO data set"),
    ],
)
def test_a_fault_in_a_coco_file_is_refused_with_its_cause(change, cause, tmp_path):
    change(content := trees.coco_content())
    trees.write(trees.coco(tmp_path) / "annotations.json", json.dumps(content))
    with pytest.raises(DaodError, match=rf"annotations\.json: .*{cause}"):
        open_dataset(tmp_path)


def test_a_coco_file_without_its_images_is_still_counted_and_can_be_a_truth(tmp_path):
    file = trees.write(tmp_path / "truth.json", json.dumps(trees.coco_content()))
    found = read_dataset(file)
    assert (len(found), found.counts(), len(found.problems)) == (2, {"car": 2, "person": 2}, 2)
    assert trees.described(open_dataset(file, "truth")) == trees.described(found)


def test_broken_json_is_not_taken_for_a_folder_of_bare_images(tmp_path):
    trees.cut_short(trees.coco(tmp_path) / "annotations.json")
    with pytest.raises(DaodError, match=r"annotations\.json: is not valid JSON"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("7 .5 .5 .1 .1", "not the number of a class"),
        ("0 50 25 10 10", "in pixels"),
        ("0 .5 .5", "neither"),
        ("0 0,5 1 1 1", "0,5"),
    ],
)
def test_a_fault_in_a_yolo_row_is_refused_with_its_line_and_cause(row, cause, tmp_path):
    trees.write(trees.yolo(tmp_path) / "labels/train/a.txt", f"\n{row}\n")
    with pytest.raises(DaodError, match=rf"a\.txt: line 2: .*{cause}"):
        open_dataset(tmp_path)


def test_xml_entities_are_not_expanded(tmp_path):
    text = '<!DOCTYPE annotation [<!ENTITY name "car">]>' + trees.voc_text().replace(">car<", ">&name;<")
    trees.write(trees.voc(tmp_path) / "Annotations/a.xml", text)
    with pytest.raises(DaodError, match=r"a\.xml: declares XML entities"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "limit"),
    [
        ("voc", "JPEGImages/a.jpg", images.MAX_BYTES),
        ("voc", "Annotations/a.xml", label_files.MAX_IMAGE_LABEL_BYTES),
        ("kitti", "training/label_2/a.txt", label_files.MAX_IMAGE_LABEL_BYTES),
        ("coco", "annotations.json", label_files.MAX_SET_LABEL_BYTES),
    ],
)
def test_a_file_past_its_limit_is_refused(name, file, limit, tmp_path):
    with (getattr(trees, name)(tmp_path) / file).open("r+b") as opened:
        opened.truncate(limit + 1)  # sparse
    with pytest.raises(DaodError, match=f"{file}: has {limit + 1:,} bytes; the limit"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("side", [13_000, 20_000])
def test_too_many_pixels_are_refused(side, tmp_path):
    Image.new("1", (side, side)).save(tmp_path / "huge.png", compress_level=1)
    with pytest.raises(DaodError, match=r"huge\.png: has more than the limit"):
        open_dataset(tmp_path)


def test_boxes_without_area_are_reported_and_left_out(tmp_path, capsys):
    objects = [("car", (10, 10, 10, 30)), ("car", (53, 89, 7, 226)), ("person", (5, 5, 20, 20))]
    assert trees.described(open_dataset(trees.coco(tmp_path, "a", objects))) == [(100, 50, objects[2:])]
    _, *lines = capsys.readouterr().err.splitlines()
    assert [("annotations.json" in line, "has no area" in line) for line in lines] == [(True, True)] * 2


@pytest.mark.parametrize("path", ["absent", "."])
def test_a_path_without_images_is_refused(path, tmp_path):
    with pytest.raises(DaodError, match="no such file or folder" if path == "absent" else "holds no images"):
        open_dataset(tmp_path / path)


def test_a_warm_cache_opens_no_image_and_notices_a_change(tmp_path, monkeypatch):
    first = open_dataset(root := trees.cityscapes(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert open_dataset(root).fingerprint == first.fingerprint
    trees.cityscapes(tmp_path, objects=trees.OBJECTS[:1])
    assert open_dataset(root).counts()["person"] == 0
    trees.cut_short(next((root / cityscapes.CLEAR).rglob("*.png")))
    assert len(read_dataset(root).problems) == 1


def test_a_folder_that_links_to_itself_is_listed_once(tmp_path):
    trees.image(tmp_path / "a.png")
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(open_dataset(tmp_path)) == 1
