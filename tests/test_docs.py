import re
from pathlib import Path

import pytest
import torchvision

import daod_kernels
from tests import trees

DOCS = Path(__file__).parents[1] / "docs"


def run_examples(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S):
        exec(block, names)
    return names


def test_the_kernels_page(monkeypatch):
    monkeypatch.setattr(torchvision.ops.poolers, "roi_align", None)
    names = run_examples("kernels.md")
    assert (names["pooled"].shape, names["logits"].shape) == ((2, 64, 7, 7), (4, 2, 9))
    assert names["maps"].grad.any()
    assert torchvision.ops.poolers.roi_align is daod_kernels.roi_align


def test_the_data_page(tmp_path, monkeypatch):
    monkeypatch.chdir(trees.coco(tmp_path))
    trees.write(
        tmp_path / "detections.json", '[{"image_id": 1, "category_id": 1, "bbox": [10, 5, 20, 20], "score": 1}]'
    )
    names = run_examples("data.md")
    assert names["scores"]["ap50"] == pytest.approx(25)
    assert names["interval"].tolist() == [0, 50]
