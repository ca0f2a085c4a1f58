import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from daod.data import Dataset, Kind, Sample, open_dataset
from daod.data.dataset import EVERY_CLASS
from daod.errors import DaodError
from daod.scoring import Matches, Results, coco_scores, overlaps, proposal_recall, read_results, score, write_results
from tests import coco_reference, trees

A, B, C, FAR = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 80, 40), (200, 200, 210, 210)


def truth_of(*images, classes=("car", "bus")):
    """Each image is a list of (box, label, kind)."""
    samples = [
        Sample(
            number,
            Path(),
            300,
            300,
            np.array([r[0] for r in rows], float).reshape(-1, 4),
            *np.array([r[1:] for r in rows], int).reshape(-1, 2).T,
        )
        for number, rows in enumerate(images)
    ]
    return Dataset(Path(), "coco", samples, classes)


def results_of(*rows):
    """Each row is (image, box, label, score)."""
    images, boxes, labels, scores = zip(*rows, strict=True) if rows else ([],) * 4
    return Results(
        np.array(images, int), np.array(boxes, float).reshape(-1, 4), np.array(labels, int), np.array(scores, float)
    )


def test_average_precision_and_recall_match_a_worked_example():
    """True, false, true over three objects: precision 1 up to recall 1/3, and 2/3 up to recall 2/3."""
    truth = truth_of([(A, 0, 0), (B, 0, 0)], [(A, 0, 0)])
    results = results_of((0, A, 0, 0.9), (0, A, 0, 0.8), (1, (0, 0, 10, 7.2), 0, 0.7), (1, A, 1, 0.99))
    found = score(truth, results)
    assert found["classes"] == {"car": pytest.approx(100 * (1 + 2 / 3) / 3)}
    assert found["ap50_voc07"] == pytest.approx(100 * (4 + 3 * 2 / 3) / 11)
    assert found["ap75"] == pytest.approx(100 / 3)
    assert found["ap"] == pytest.approx((found["ap50"] + found["ap75"]) / 2)
    assert proposal_recall(truth, results) == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("ignored", "detection", "ap"),
    [
        ((B, 0, Kind.DIFFICULT), B, 100),
        ((C, 0, Kind.DIFFICULT), (45, 5, 50, 10), 50),
        ((C, 0, Kind.CROWD), (45, 5, 50, 10), 100),
        ((C, 1, Kind.CROWD), (45, 5, 50, 10), 50),
        ((C, EVERY_CLASS, Kind.CROWD), (45, 5, 50, 10), 100),
        ((C, 0, Kind.CROWD), FAR, 50),
    ],
)
def test_ignored_boxes_are_neither_targets_nor_false_positives(ignored, detection, ap):
    found = score(truth_of([(A, 0, 0), ignored]), results_of((0, detection, 0, 0.9), (0, A, 0, 0.5)))
    assert [found["ap50"], found["coco"]["ap50"]] == pytest.approx([ap, ap])


def devkit_ap(images, rows, label, threshold):
    """The loop of the VOC development kit, one detection at a time."""

    def iou(a, b):
        shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    taken, hits = set(), []
    for image, box, _, _ in sorted((row for row in rows if row[2] == label), key=lambda row: -row[3]):
        overlap, index = max(
            [(iou(box, o[0]), -i) for i, o in enumerate(images[image]) if o[1] == label], default=(0, 0)
        )
        if overlap <= threshold:
            hits.append(0)
        elif not images[image][-index][2]:
            hits.append((image, index) not in taken)
            taken.add((image, index))
    total = sum(o[1] == label and not o[2] for objects in images for o in objects)
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return 100 * sum(precision[rank:].max() for rank, hit in enumerate(hits) if hit) / total


@given(seed=st.integers(0, 999), threshold=st.sampled_from([0.3, 0.5, 0.75]))
def test_ap_matches_the_devkits_loop_and_weights_equal_repeated_images(seed, threshold):
    random = np.random.default_rng(seed)

    def box():
        return (*(corner := random.integers(4, size=2)), *(corner + random.integers(4, 8, size=2)))

    images = [[(box(), random.integers(2), int(random.random() < 0.2)) for _ in range(count)] for count in (6, 0, 9, 3)]
    rows = [(random.integers(4), box(), random.integers(2), random.random()) for _ in range(60)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlaps, "PAIRS", 7)
        matches = Matches(truth_of(*images), results_of(*rows))
    drawn = [0, 2, 2, 1]
    repeated = [(slot, *row[1:]) for row in rows for slot, image in enumerate(drawn) if image == row[0]]
    for weights, plain in (
        (None, (images, rows)),
        (np.bincount(drawn, minlength=4), ([images[i] for i in drawn], repeated)),
    ):
        labels = {label for objects in plain[0] for _, label, difficult in objects if not difficult}
        wanted = {("car", "bus")[label]: devkit_ap(*plain, label, threshold) for label in labels}
        assert matches.class_ap(threshold, weights=weights) == pytest.approx(wanted)


def test_classes_match_by_name_and_keep_the_test_files_ids(tmp_path):
    objects = [*trees.OBJECTS, ("bus", (60, 5, 90, 40))]
    source = open_dataset(
        trees.coco(tmp_path / "source", objects=objects, categories={0: "car", 7: "bus", 90: "person"})
    )
    test = open_dataset(trees.coco(tmp_path / "test", categories={1: "Person", 2: "CAR"})).for_testing(source.classes)
    boxes = source.boxes()
    results = Results(boxes.images, boxes.corners, boxes.labels, np.ones(6))
    assert score(test, results)["classes"] == {"car": 100, "person": 100}
    assert score(test, results)["ap50"] == 100
    write_results(tmp_path / "out.json", test, results)
    assert [(row["image_id"], row["category_id"]) for row in json.loads((tmp_path / "out.json").read_text())] == [
        (1, 2),
        (1, 1),
        (2, 2),
        (2, 1),
    ]


def test_no_detections_score_zero():
    found = score(truth_of([(A, 0, 0)]), results_of())
    assert (found["ap50"], found["ap50_voc07"], found["coco"]["ap"], found["coco"]["ap_large"]) == (0, 0, 0, None)


@pytest.mark.parametrize("name", ["coco", "voc", "yolo", "kitti"])
def test_the_truth_as_a_results_file_scores_100(name, tmp_path):
    """The COCO file's annotation ids start at 0."""
    truth = open_dataset(getattr(trees, name)(tmp_path / "set"))
    boxes = truth.boxes()
    write_results(tmp_path / "out.json", truth, Results(boxes.images, boxes.corners, boxes.labels, np.ones(4)))
    found = score(truth, read_results(tmp_path / "out.json", truth))
    assert [found["ap50"], found["coco"]["ap50"]] == pytest.approx([100, 100])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image_id": 9}, "image 9"),
        ({"category_id": 9}, "class '9'"),
        ({"score": None}, "not valid"),
        ({"bbox": [0, 0, -1, 1]}, "negative size"),
    ],
)
def test_a_bad_detection_is_named(change, cause, tmp_path):
    row = {"image_id": "1", "category_id": "Car", "bbox": [0, 0, 1, 1], "score": 1}
    with pytest.raises(DaodError, match=rf"out\.json: detection 1 .*{cause}"):
        read_results(
            trees.write(tmp_path / "out.json", json.dumps([row, row | change])),
            open_dataset(trees.coco(tmp_path / "set")),
        )


def test_real_detections_get_their_known_coco_and_voc_scores(real_data):
    found = {}
    for name in ("coco", "voc"):
        truth = open_dataset(real_data / "scores" / name / "truth.json", "truth")
        found[name] = score(truth, read_results(real_data / "scores" / name / "detections.json", truth))
    assert [found["coco"]["coco"][name] for name in ("ap", "ap50", "ap75")] == pytest.approx(
        [50.3647, 69.6973, 57.1667], abs=5e-5
    )
    assert (found["voc"]["ap50"], len(found["voc"]["classes"])) == (pytest.approx(31.05, abs=5e-3), 30)


def test_cocos_measures_equal_pycocotools_on_the_same_files(tmp_path):
    random, images, classes = np.random.default_rng(0), 40, 12

    def row(number):
        box = [*random.integers(40, size=2).tolist(), *random.integers(10, 150, size=2).tolist()]
        ids = {"id": number, "image_id": int(random.integers(images)), "category_id": int(random.integers(classes))}
        return ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": int(random.random() < 0.1)}

    objects = [row(number) for number in range(1, 80)]
    near = [found | {"bbox": (found["bbox"] + random.integers(6, size=4)).tolist()} for found in objects]
    detections = [found | {"score": round(random.random(), 1)} for found in near + [row(0) for _ in range(60)]]
    content = {
        "images": [{"id": number} for number in reversed(range(images))],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(classes + 1)],
        "annotations": objects,
    }
    trees.tree(tmp_path, {"truth.json": content, "found.json": detections})
    coco = COCO(tmp_path / "truth.json")
    whole = COCOeval(coco, coco.loadRes(str(tmp_path / "found.json")), "bbox")
    whole.evaluate(), whole.accumulate(), whole.summarize()

    truth = open_dataset(tmp_path / "truth.json", "truth")
    found = score(truth, read_results(tmp_path / "found.json", truth))["coco"]
    assert list(found.values()) == pytest.approx((100 * whole.stats).tolist())


@given(seed=st.integers(0, 9999), detections=st.sampled_from([0, 5, 60, 900]), cell=st.sampled_from([4, 16, 24]))
def test_cocos_measures_equal_pycocotools_with_ties_ignored_boxes_and_too_many_detections(seed, detections, cell):
    """Boxes lie on a coarse grid, so that overlaps tie and meet thresholds, and areas meet the limits of the sizes."""
    random = np.random.default_rng(seed)

    def box():
        corner = cell * random.integers(3, size=2)
        return (*corner, *(corner + cell * random.integers(1, 7, size=2)))

    def true_box():
        return box(), random.integers(2), random.choice(3, p=[0.7, 0.15, 0.15])

    images = [[true_box() for _ in range(random.integers(14))] for _ in range(3)]
    images[0].append((box(), EVERY_CLASS, Kind.CROWD))
    truth = truth_of(*images, classes=("car", "bus", "van"))
    rows = [(random.integers(3), box(), random.choice([0, 0, 0, 1, 2]), random.integers(9)) for _ in range(detections)]
    results = results_of(*rows)
    expected = coco_reference.twelve_measures(coco_reference.evaluator(truth, results))
    assert list(coco_scores(truth, results).values()) == pytest.approx(expected, abs=1e-9)


def test_classes_on_one_side_only_are_named(tmp_path):
    test = open_dataset(trees.voc(tmp_path, objects=trees.one_of_each(["cars", "Person"])))
    found = score(test.for_testing(["car", "person"]), results_of())
    assert (found["only_in_model"], found["only_in_data"]) == (["car"], ["cars"])
    with pytest.raises(DaodError, match="has no box of car, bus to score against; it has cars, Person"):
        test.for_testing(["car", "bus"])
