import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from daod.cli import main
from tests import trees


def test_inspect_counts_draws_and_lists_problems(command, tmp_path):
    root = trees.voc(
        tmp_path / "set", objects=[("007", (10, 5, 30, 25)), ("[bold]x", (40, 10, 50, 35))], difficult=["[bold]x"]
    )
    status, printed, _ = command(main, "inspect", root, "--json", "--sheet", tmp_path / "sheet.png")
    expected = {
        "format": "voc",
        "images": 2,
        "boxes": {"007": 2},
        "ignored": 2,
        "sizes": {"007": [20, 20, 20]},
        "problems": [],
        "split": None,
        "left_out": {},
    }
    assert (status, json.loads(printed)) == (0, expected)
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.getpixel((48, 70)) == (255, 102, 102)  # the first box's left edge
    trees.write(root / "Annotations/[red]c.xml", trees.voc_text())
    status, printed, _ = command(main, "inspect", root)
    assert status == 1
    assert "007" in printed
    assert "[red]c.xml: has no image" in printed


def test_inspect_counts_the_boxes_of_cityscapes(command, tmp_path):
    found = json.loads(command(main, "inspect", trees.cityscapes(tmp_path), "--json")[1])
    assert (found["boxes"], found["cityscapes_boxes"]) == ({"car": 2, "person": 2}, "masks")


def test_inspect_names_the_files_that_it_left_out_and_a_rename_that_matches_nothing(command, tmp_path):
    trees.write(trees.coco(tmp_path) / "notes.pdf", "video")
    assert f"Left out 1 file of other kinds: {tmp_path}/notes.pdf" in command(main, "inspect", tmp_path)[1]
    status, _, said = command(main, "inspect", tmp_path, "--rename", "vehcle=car")
    assert (status, "no class is named 'vehcle'" in said) == (1, True)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("options", [(), ("--help",)])
def test_a_closed_pipe_ends_the_command_quietly(options, unbuffered, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "daod", "inspect", trees.coco(tmp_path), *options]
    ended = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (ended.returncode, ended.stderr.count("\n")) == (0, 0 if options else 1)  # which says what was read
