"""The functions that Python programs start from."""

import dataclasses
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daod.adaptation import training
from daod.adaptation.options import TrainOptions
from daod.data import ReadOptions
from daod.runtime.device import Machine

if TYPE_CHECKING:
    from daod.model import Model

Location = str | PathLike[str]


def _paths(locations: Location | Sequence[Location] | None) -> tuple[Path, ...]:
    if isinstance(locations, str | PathLike):
        return (Path(locations),)
    return tuple(map(Path, locations or ()))


def _take_group(options: dict[str, Any], group: type) -> Any:
    """Build the dataclass `group` from those of the options that are its fields, and remove them."""
    names = [field.name for field in dataclasses.fields(group)]
    return group(**{name: options.pop(name) for name in names if name in options})


def train(
    source: Location | Sequence[Location] | None = None,
    target: Location | Sequence[Location] | None = None,
    *,
    out: Location,
    **options: Any,
) -> "Model":
    """Train on a labelled `source` for an unlabelled `target`, or go on with the run in `out`.

    The options are those of `daod train`, such as `classes=["car"]`, `set={"lr": 5e-4}` or `device="cpu"`. One more,
    `techniques`, is a list of your own techniques' settings.
    """
    if isinstance(options.get("set"), Mapping):
        from daod.training.recipe import as_overrides  # imports torch

        options["set"] = as_overrides(options["set"])
    for name in ("classes", "rename", "set"):
        if isinstance(options.get(name), str):
            options[name] = [options[name]]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    options["target_labelled"] = _paths(options.get("target_labelled"))
    options["init"] = options.get("init") and Path(options["init"])
    read_options = _take_group(options, ReadOptions)
    machine = _take_group(options, Machine)
    chosen = TrainOptions(
        source=_paths(source),
        target=_paths(target),
        out=Path(out),
        read_options=read_options,
        machine=machine,
        **options,
    )
    return training.train(chosen, *training.checked_domains(chosen))


def load(path: Location, *, max_detections: int | None = None, tiles: bool = True, **options: Any) -> "Model":
    """A model file, a checkpoint, or the folder of a finished run.

    `max_detections` replaces the model's own limit for an image. Without `tiles`, a large image is shrunk as a whole.
    The options are `device`, `kernels` and `half`.
    """
    from daod.model import Model

    return Model.load(Path(path), Machine(**options), max_detections, tiles=tiles)
