"""`daod inspect`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from daod.cli.running import JsonFlag, table
from daod.data import ReadOptions, read_dataset
from daod.data.checks import check_renames, counted, describe, examples
from daod.data.inspection import summary, write_contact_sheet
from daod.errors import DaodError
from daod.runtime.progress import say


@dataclass(frozen=True)
class Inspect:
    """Show what a data set holds, and every problem in it."""

    data: Positional[Path]
    """A folder of images, with labels in any known format or without; or a COCO file, a data.yaml or a list."""
    sheet: Path | None = None
    """Write a contact sheet with the boxes drawn, as .png or .jpg."""
    json: JsonFlag = False
    read_options: Annotated[ReadOptions, arg(name="reader")] = field(default_factory=ReadOptions)

    def run(self) -> None:
        dataset = read_dataset(self.data, "all", self.read_options)
        if not dataset.problems:
            check_renames([dataset])
        say(describe(dataset))
        found = summary(dataset)
        if self.sheet:
            write_contact_sheet(dataset, self.sheet)
        if self.json:
            print(json.dumps(found))
        else:
            print(f"{found['format']}: {found['images']:,} images, {found['ignored']:,} ignored boxes\n")
            rows = [[name, count, *found["sizes"][name]] for name, count in found["boxes"].items()]
            print(table(rows, ["Class", "Boxes", "Least side", "Median", "Greatest"]), *found["problems"], sep="\n")
            for reason, files in dataset.left_out.items():
                print(f"Left out {counted(len(files), 'file')} {reason}: {examples(files)}")
        if dataset.problems:
            raise DaodError(f"{self.data}: problems that would stop training: {len(dataset.problems)}")
