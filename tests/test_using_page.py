"""Runs the commands and examples of docs/using.md as they are written."""

import json
from pathlib import Path

import numpy as np

import daod
from daod.data import read_image
from tests.test_docs import blocks, run_commands, run_examples  # noqa: F401 (a fixture)
from tests.videos import write_video

PAGE = "docs/using.md"


def test_the_using_pages_commands_and_examples_give_what_it_describes(run_commands, capsys):  # noqa: F811
    daod.train("labelled", out="run", method="rpa-source-only", rename="circle=car")  # the quickest to export
    truth = Path("labelled-target/annotations.json")
    truth.write_text(truth.read_text().replace("circle", "car"))
    write_video(Path("drive.mp4"), [np.array(read_image(path)) for path in sorted(Path("unlabelled").iterdir())])

    printed = run_commands(PAGE)
    assert "Best threshold" in printed[2]
    assert set(json.loads(printed[5])["thresholds"]) == {"all", "classes"}
    written = "found/model-labelled-voc", "drive/pictures/drive.mp4", "run/evaluation.html", "cars.html", "scored.json"
    assert all(Path(path).exists() for path in written)
    (shown_row,) = map(json.loads, blocks(PAGE, "json"))
    assert list(json.loads(Path("drive/detections.json").read_text())[0]) == list(shown_row)

    names = run_examples(PAGE)
    assert "0.50 s: " in capsys.readouterr().out
    assert names["names"]
    assert set(names["names"]) <= {"circle", "square", "triangle"}
    assert set(names["classes"]) == {"car", "square", "triangle"}
    assert names["boxes"].shape == (len(names["labels"]), 4)
    assert names["padded_boxes"].shape == (2, 100, 4)
    assert names["first_boxes"].shape == (names["counts"][0], 4)
