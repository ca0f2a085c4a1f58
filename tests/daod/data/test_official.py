import pytest

from daod.data import ReadOptions
from daod.data.official import KITTI_AS_CITYSCAPES, OFFICIAL
from daod.errors import DaodError
from tests import trees


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return trees.official(tmp_path_factory.mktemp("official"))


@pytest.mark.parametrize(
    ("name", "split", "images", "official"),
    [
        ("cityscapes", "train", 2, "2,975"),
        ("cityscapes", "val", 2, "500"),
        ("foggy-cityscapes", "train", 6, "8,925"),
        ("foggy-cityscapes", "val", 6, "1,500"),
        ("sim10k", "train", 2, "10,000"),
        ("kitti", "train", 2, "7,481"),
        ("pascal", "train", 4, "16,551"),
        ("clipart", "test", 4, "1,000"),
        ("watercolor", "train", 2, "1,000"),
        ("comic", "test", 2, "1,000"),
    ],
)
def test_each_set_is_found_and_knows_its_size(name, split, images, official, root):
    dataset = OFFICIAL[name].read(root, split, "source", ReadOptions(rename=KITTI_AS_CITYSCAPES))
    assert (len(dataset), dataset.problems) == (images, [])
    assert (
        dataset.without_regions(use_difficult=True).for_training(OFFICIAL[name].classes).classes
        == OFFICIAL[name].classes
    )
    assert OFFICIAL[name].shortfall(split, dataset).endswith(f"has {images} images in place of {official}")


@pytest.mark.parametrize(
    ("rename", "counts"),
    [(KITTI_AS_CITYSCAPES, {"person": 4, "rider": 2, "car": 4, "truck": 2, "train": 2}), ((), {"car": 2})],
)
def test_kittis_classes_are_merged_under_rpas_mapping_and_not_under_dapros(rename, counts, root):
    assert (
        OFFICIAL["kitti"].read(root, "train", "source", ReadOptions(rename=rename)).with_classes(counts).counts()
        == counts
    )


@pytest.mark.parametrize("name", OFFICIAL)
def test_a_missing_set_is_named_with_its_address_and_tree(name, tmp_path):
    with pytest.raises(DaodError, match=rf"has no {OFFICIAL[name].title}.* http.*\n +{tmp_path}/"):
        OFFICIAL[name].read(tmp_path, "train", "source", ReadOptions())


def test_a_set_that_lacks_a_label_file_is_not_whole(tmp_path):
    (trees.kitti(tmp_path) / "training/label_2/a.txt").unlink()
    advice, problem = OFFICIAL["kitti"].read(tmp_path, "train", "test", ReadOptions()).problems
    assert advice.startswith("KITTI is not whole. Get it from")
    assert problem.endswith("a.png: has no label file")


def test_archives_unpacked_into_folders_of_their_own_are_found(tmp_path):
    root = trees.official(tmp_path)
    moves = {
        "cityscapes/gtFine": "gtFine_trainvaltest/gtFine",
        "cityscapes/leftImg8bit": "leftImg8bit_trainvaltest/leftImg8bit",
        "kitti/training/label_2": "kitti/data_object_label_2/training/label_2",
        "sim10k/VOC2012": "VOC2012",
    }
    for old, new in moves.items():
        (root / new).parent.mkdir(parents=True, exist_ok=True)
        (root / old).rename(root / new)
    for name in ("cityscapes", "kitti", "sim10k"):
        assert OFFICIAL[name].read(root, "train", "source", ReadOptions()).with_classes(["car"]).counts() == {"car": 2}


def test_pascal_2012_is_not_taken_for_sim10k(tmp_path):
    trees.voc(tmp_path / "VOCdevkit/VOC2012")
    assert not OFFICIAL["sim10k"].parts(tmp_path, "train")


def test_clipart1ks_misstated_size_is_a_correction_and_any_other_a_problem(tmp_path):
    root = trees.voc(tmp_path / "clipart", ["681633840", "b"], lists={"train": ["681633840"], "test": "b"})
    trees.write(root / "Annotations/681633840.xml", trees.voc_text([("car", (10, 5, 400, 300))], size=(600, 594)))
    dataset = OFFICIAL["clipart"].read(tmp_path, "test", "test", ReadOptions())
    assert (dataset.problems, trees.described(dataset)[0]) == ([], (100, 50, [("car", (10, 5, 100, 50))]))
    (correction,) = dataset.for_testing(["car"]).corrections
    assert "681633840.jpg state a size of 600×594" in correction
    trees.write(root / "Annotations/b.xml", trees.voc_text(size=(600, 594)))
    assert "b.xml: states 600×594" in OFFICIAL["clipart"].read(tmp_path, "test", "test", ReadOptions()).problems[-1]
