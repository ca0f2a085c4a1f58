"""The options of `daod-reproduce`."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from daod.data import ReadOptions
from daod.errors import DaodError
from daod.machine import Machine


@dataclass(frozen=True)
class Options:
    """Rerun a paper's tables, and show the measured numbers beside the published ones. Without data, run a demo."""

    paper: Positional[Literal["dapro", "rpa"]]
    tables: tuple[str, ...] = ("1",)
    """The tables' numbers, or `all`."""
    scale: Literal["demo", "small", "paper"] | None = None
    """By default `demo` without data; with data, `paper` on a GPU and `small` on a CPU."""
    data_root: Path | None = None
    """The folder that the papers' own data sets are unpacked in."""
    source: Path | None = None
    """With --target and --test: other data, which stands in for each table's first scenario."""
    target: Path | None = None
    """Its labels, if it has any, serve the oracle alone."""
    test: Path | None = None
    classes: tuple[str, ...] = ()
    """Of the stand-in; by default, every class that has a box in its source."""
    rename: tuple[str, ...] = ()
    """Class names of the stand-in to change, as OLD=NEW."""
    fog: Literal["0.005", "0.01", "0.02", "all"] | None = None
    """The level of Foggy Cityscapes; by default, the paper's."""
    cityscapes_boxes: Literal["masks", "polygons"] = "masks"
    seeds: int = 1
    steps: int | None = None
    """The total for each model; its stages shrink in proportion."""
    weights: str | None = None
    """A safetensors file of the backbone's pretrained weights, in place of the download."""
    plan: bool = False
    """List the stages and write results.json without training. Needs neither data nor weights."""
    out: Path | None = None
    """By default runs/PAPER-SCALE. The same command run again resumes."""
    machine: Machine = field(default_factory=Machine)

    @property
    def stand_in(self) -> tuple[Path, Path, Path] | None:
        return (self.source, self.target, self.test) if self.source and self.target and self.test else None

    @property
    def names_data(self) -> bool:
        return bool(self.data_root or self.stand_in)

    def reading(self, papers: ReadOptions | None = None) -> ReadOptions:
        usual = papers or ReadOptions(rename=self.rename)
        return dataclasses.replace(usual, fog=self.fog or usual.fog, cityscapes_boxes=self.cityscapes_boxes)

    def check(self) -> None:
        if (self.source or self.target or self.test) and not self.stand_in:
            raise DaodError("--source, --target and --test go together")
        if self.data_root and (self.stand_in or self.classes or self.rename):
            raise DaodError(
                "--data-root runs the paper's own data and classes; it takes no --source, --classes or --rename"
            )
        if self.seeds < 1 or not self.tables:
            raise DaodError("--seeds must be at least 1, and --tables must name a table")
        if self.plan:
            return
        if self.scale in ("small", "paper") and not self.names_data:
            raise DaodError(f"--scale {self.scale} needs data: --data-root, or --source, --target and --test")
        for path in filter(None, (self.data_root, *(self.stand_in or ()))):
            if not path.exists():
                raise DaodError(f"{path}: no such file or folder")
