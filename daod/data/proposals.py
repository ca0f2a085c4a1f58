"""Files of proposals, which a detector takes in place of its own."""

import dataclasses
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from daod.data.dataset import Dataset, relative_names
from daod.errors import DaodError
from daod.runtime.files import replacing


def with_proposals(dataset: Dataset, path: Path) -> Dataset:
    """The set with the proposals of an `.npz` file.

    Each array holds `[N, 4]` corners, best first. Its key is an image's file name, or a longer ending of its path.
    """
    samples = []
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            names = set(stored.files)
            for sample in dataset.samples:
                parts = sample.path.absolute().parts
                endings = ("/".join(parts[start:]) for start in range(1, len(parts)))
                if (name := next((ending for ending in endings if ending in names), None)) is None:
                    raise DaodError(f"{path}: has no proposals for {sample.path}")
                boxes = stored[name].astype(np.float32)
                if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all():
                    raise DaodError(
                        f"{path}: {name} must be finite numbers of shape [N, 4], and has {list(boxes.shape)}"
                    )
                samples.append(dataclasses.replace(sample, proposals=boxes))
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DaodError(f"{path}: is not a readable .npz file of proposals: {error}") from error
    return dataclasses.replace(dataset, samples=samples)


def write_proposals(path: Path, dataset: Dataset, boxes: Sequence[np.ndarray]) -> None:
    """Write each image's proposals in the form that `with_proposals` reads."""
    named = {
        name.as_posix(): some.astype(np.float32) for name, some in zip(relative_names(dataset), boxes, strict=True)
    }
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **named)
