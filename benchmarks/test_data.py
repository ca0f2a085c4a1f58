"""Scoring against pycocotools and its faster ports, and how reading a data set scales."""

import json
import os
import subprocess
import sys
from pathlib import Path

import faster_coco_eval
import hotcoco
import numpy as np
import pytest

from benchmarks import measuring
from daod.data import Dataset, Sample, open_dataset
from daod.data.formats.cityscapes import CLASSES
from daod.scoring import Matches, Results, coco_scores
from tests import coco_reference, trees

PEERS = {
    "pycocotools": (),
    "faster-coco-eval": (faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster),
    "hotcoco": (hotcoco.COCO, hotcoco.COCOeval),
}


@pytest.fixture(scope="module")
def scored():
    """A data set of 5,000 images, with 100 detections in each."""
    random, images, objects, classes = np.random.default_rng(0), 5000, 18, 8
    corner = random.uniform(0, 900, (images, objects, 2))
    boxes = np.concatenate([corner, corner + random.uniform(20, 120, corner.shape)], 2)
    labels = random.integers(classes, size=(images, objects))
    samples = [Sample(i, Path(), 1024, 1024, boxes[i], labels[i], np.zeros(objects, np.uint8)) for i in range(images)]
    truth = Dataset(Path(), "coco", samples, tuple(map(str, range(classes))))
    near = np.repeat(np.arange(images), 100), random.integers(objects, size=100 * images)
    results = Results(
        near[0], boxes[near] + random.uniform(-9, 9, (100 * images, 4)), labels[near], random.random(100 * images)
    )
    return truth, results


def test_voc_scoring_of_500_000_detections(benchmark, scored):
    """pycocotools gets one threshold and one size range, and its input is indexed before the clock starts."""
    evaluator = coco_reference.evaluator(*scored)
    evaluator.params.iouThrs, evaluator.params.maxDets = np.array([0.5]), [100]
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    peer = {"pycocotools": lambda: (evaluator.evaluate(), evaluator.accumulate())}
    measuring.race(benchmark, lambda: Matches(*scored).mean_ap(), peer, rounds=2)
    assert Matches(*scored).mean_ap() == pytest.approx(100 * evaluator.eval["precision"].mean(), abs=0.5)
    benchmark.extra_info.update(work="VOC scoring", case="500,000 detections", target=10)


@pytest.mark.parametrize("name", PEERS)
def test_coco_scoring_of_500_000_detections(name, benchmark, scored):
    """The peer's input is indexed before the clock starts."""
    evaluator = coco_reference.evaluator(*scored, *PEERS[name])
    measured = []
    peer = {name: lambda: measured.append(coco_reference.twelve_measures(evaluator))}
    measuring.race(benchmark, lambda: coco_scores(*scored), peer, rounds=2)
    assert list(coco_scores(*scored).values()) == pytest.approx(measured[0])
    benchmark.extra_info.update(work="COCO scoring", case=f"500,000 detections, {name}", target=2)


def copies(files, count):
    """Link each file under `count` names, with `NAME` in its own replaced."""
    for file in files:
        content = file.read_bytes()
        for number in range(count):
            copy = Path(str(file).replace("NAME", f"{number:06}"))
            if number % 10_000 == 0:  # a file system allows only so many links
                (original := copy).write_bytes(content)
            else:
                os.link(original, copy)
        file.unlink()


def big_set(root, name, count):
    getattr(trees, name)(root, ["NAME"])
    copies(list(root.rglob("NAME.*")), count)
    if name == "coco":
        trees.write(
            root / "annotations.json", json.dumps(trees.coco_content([f"{number:06}" for number in range(count)]))
        )
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
@pytest.mark.parametrize("name", ["coco", "voc"])
def test_reading_grows_linearly(name, benchmark, tmp_path):
    """Each size is read once, in a new process. The peer is ten times the smaller set, so a ratio of 1 is linear."""

    def read(count):
        command = [sys.executable, "-m", "benchmarks.first_read", big_set(tmp_path / str(count), name, count)]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))

    small, large = read(10_000), benchmark.pedantic(read, (100_000,))
    assert (small["images"], large["images"]) == (10_000, 100_000)
    benchmark.extra_info.update(large, work="first read", case=f"100,000 images, {name}", peer="10 × 10,000", target=1)
    benchmark.extra_info.update({f"peer_{key}": 10 * small[key] for key in ("seconds", "megabytes")})
    benchmark.extra_info.update(ratio=10 * small["seconds"] / large["seconds"])


def test_opening_cityscapes_with_a_warm_cache(benchmark, tmp_path):
    """2,975 scenes of 18 objects, each with the publisher's four label files. The peer lists and stats them."""
    root = trees.cityscapes(tmp_path, ["NAME"], trees.one_of_each([*CLASSES.values()] * 3)[:18])
    mask = next(root.rglob("*instanceIds.png"))
    for kind in ("color", "labelIds"):
        mask.with_name(mask.name.replace("instanceIds", kind)).write_bytes(mask.read_bytes())
    copies(list(root.rglob("*NAME*")), 2975)
    measuring.race(
        benchmark, lambda: open_dataset(root, "source"), {"listing": lambda: [path.stat() for path in root.rglob("*")]}
    )
    benchmark.extra_info.update(work="warm read", case="Cityscapes, 2,975 images", target=1)
