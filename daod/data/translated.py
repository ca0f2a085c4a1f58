"""A source's labels on copies of its images that were given the target's look."""

import dataclasses
from collections import Counter
from pathlib import Path

from daod.data.checks import listed
from daod.data.dataset import Dataset, name_key
from daod.data.loader import open_dataset
from daod.errors import DaodError

CYCLEGAN_ENDINGS = ("", "_fake", "_fake_b")


def with_translated_images(dataset: Dataset, folder: Path) -> Dataset:
    """The same labels on the images in `folder` that have their names, whatever their size and file type."""
    images = open_dataset(folder, "target").samples
    counts = Counter(name_key(image.path.stem) for image in images)
    by_name = {name: image for image in images if counts[name := name_key(image.path.stem)] == 1}
    own_counts = Counter(name_key(sample.path.stem) for sample in dataset.samples)
    samples = []
    missing = []
    for sample in dataset.samples:
        name = name_key(sample.path.stem)
        found = next((by_name[name + ending] for ending in CYCLEGAN_ENDINGS if name + ending in by_name), None)
        if found and own_counts[name] == 1:
            samples.append(dataclasses.replace(sample, path=found.path, digest=found.digest))
        else:
            missing.append(f"{folder}: has no single translation of {sample.path}")
    if missing:
        raise DaodError(listed(missing))
    return dataclasses.replace(dataset, samples=samples)
