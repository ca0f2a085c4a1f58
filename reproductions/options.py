"""The options of `daod-reproduce`."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from daod.data import ReadOptions
from daod.data.options import LabelFormat
from daod.errors import DaodError
from daod.runtime.device import Machine
from reproductions import papers

if TYPE_CHECKING:
    PaperName = str
else:
    PaperName = Literal[papers.NAMES]

PAPERS_OWN = ("methods", "scenario", "preset", "settings_of", "translated", "check")
"""The options that apply to some papers only."""
STAND_INS_OWN = ("source", "target", "test", "classes", "rename", "label_format", "settings_of")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Jobs:
    """Running stages side by side."""

    jobs: int = 0
    """How many at once, each on its own GPU where there are several. With 0 they run in this process."""
    slurm_partition: str | None = None
    """Run the jobs on Slurm. --out and the data must be on a shared file system."""
    slurm_minutes: int = 720
    """A job's time limit, after which it is queued again."""


@dataclass(frozen=True)
class Options:
    """Rerun a paper's tables beside its published numbers, or `compare` methods. Without data, run a demo."""

    paper: Positional[PaperName]
    tables: tuple[str, ...] = ("1",)
    """The tables' numbers, or `all`."""
    methods: tuple[str, ...] = ()
    """For `compare`: the methods to run between source-only and the oracle. By default, all."""
    scenario: str | None = None
    """For `compare`, with --data-root: the pair of data sets, such as cityscapes-to-bdd100k."""
    rows: tuple[str, ...] = ()
    """Run these rows alone, named as --plan prints them."""
    preset: Literal["paper", "released-code"] = "paper"
    """Whose settings to take, where the authors' code differs from their paper."""
    scale: Literal["demo", "small", "paper"] | None = None
    """By default `demo` without data; with data, `paper` on a GPU or Slurm and `small` on a CPU."""
    data_root: Path | None = None
    """The folder that the papers' own data sets are unpacked in."""
    source: Path | None = None
    """With --target and --test: other data, which stands in for each table's first scenario."""
    target: Path | None = None
    """Its labels, if it has any, serve the oracles alone."""
    test: Path | None = None
    """Labelled images of the target's domain, on which every row is scored."""
    classes: tuple[str, ...] = ()
    """The stand-in's classes. By default, every class that has a box in its source."""
    rename: tuple[str, ...] = ()
    """Class names of the stand-in to change, as OLD=NEW."""
    label_format: LabelFormat | None = None
    """The stand-in's labels to read, where a folder holds them in several formats."""
    settings_of: int | None = None
    """A table whose first scenario's settings the stand-in takes in every table; by default, each table's own."""
    translated: Path | None = None
    """For RPA in fog: a folder of the source's images with the target's look, under the same names."""
    proposals: Path | None = None
    """An .npz file with proposals for every image, in place of the RPN's."""
    fog: Literal["0.005", "0.01", "0.02", "all"] | None = None
    """The level of Foggy Cityscapes; by default, the paper's."""
    cityscapes_boxes: Literal["masks", "polygons"] = "masks"
    """Masks give the visible part of an object; polygons can include hidden parts."""
    seeds: int = 1
    """How many times each row is trained."""
    steps: int | None = None
    """The total for each model; its stages shrink in proportion."""
    set: tuple[str, ...] = ()
    """Changes to every row's recipe, each as KEY=VALUE, with the keys of `daod settings`."""
    plugin: tuple[Path, ...] = ()
    """Python files that add rows of your own. They are run."""
    weights: str | None = None
    """The backbone's pretrained weights, in place of the download: a safetensors file, or RegionCLIP's .pth."""
    plan: bool = False
    """List the stages, what is done, and the disk and time needed, without training. Needs neither data nor weights."""
    check: bool = False
    """Fail if a comparable cell is below its published number."""
    against: Path | None = None
    """As --check, and fail too if a cell has fallen against this saved results.json."""
    tolerance: float = 1.0
    """How far a cell may fall against the saved one."""
    out: Path | None = None
    """By default runs/PAPER-SCALE. The same command run again resumes."""
    machine: Machine = field(default_factory=Machine)
    parallel: Jobs = field(default_factory=Jobs)

    @property
    def stand_in(self) -> tuple[Path, Path, Path] | None:
        return (self.source, self.target, self.test) if self.source and self.target and self.test else None

    @property
    def names_data(self) -> bool:
        return bool(self.data_root or self.stand_in)

    def given(self, names: Iterable[str]) -> list[str]:
        """Those of these options that do not have their default."""
        defaults = {option.name: option.default for option in dataclasses.fields(self)}
        return [name for name in names if getattr(self, name) != defaults[name]]

    def usual_scale(self) -> Literal["demo", "small", "paper"]:
        if not (self.names_data or self.scenario):
            return "demo"
        return "paper" if self.parallel.slurm_partition else self.machine.default_scale()

    def read_options(self, papers: ReadOptions | None = None) -> ReadOptions:
        """How to read a stand-in, or the official data sets for which a paper has these options."""
        usual = papers or ReadOptions(rename=self.rename, label_format=self.label_format)
        return dataclasses.replace(usual, fog=self.fog or usual.fog, cityscapes_boxes=self.cityscapes_boxes)

    def validate(self) -> None:
        if (self.source or self.target or self.test) and not self.stand_in:
            raise DaodError("--source, --target and --test go together")
        if self.data_root and (unused := self.given(STAND_INS_OWN)):
            raise DaodError(
                f"--data-root runs the paper's own data and classes, and {flag(unused[0])} is an option of a stand-in"
            )
        if self.given(["tolerance"]) and not self.against:
            raise DaodError("--tolerance needs --against")
        if self.plan and (self.check or self.against):
            raise DaodError("--plan measures nothing, so it takes neither --check nor --against")
        if self.seeds < 1 or not self.tables:
            raise DaodError("--seeds must be at least 1, and --tables must name a table")
        least_jobs = 1 if self.parallel.slurm_partition else 0
        if self.parallel.jobs < least_jobs:
            raise DaodError("--jobs must not be negative, and --slurm-partition needs at least 1")
        if self.plan:
            return
        if self.scale in ("small", "paper") and not self.names_data:
            raise DaodError(f"--scale {self.scale} needs data: --data-root, or --source, --target and --test")
        for path in filter(None, (self.data_root, self.translated, self.proposals, *(self.stand_in or ()))):
            if not path.exists():
                raise DaodError(f"{path}: no such file or folder")
