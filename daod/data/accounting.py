"""What became of each file under a data set's path: it was used, it belongs to another split, or it is reported."""

import itertools
from collections.abc import Sequence

from daod.data.builder import DatasetBuilder, Subset
from daod.data.checks import counted, examples
from daod.data.dataset import OTHER_SPLITS
from daod.data.inventory import Inventory, is_image, parent, stem, suffix
from daod.data.signatures import LABEL_SUFFIXES, label_kind
from daod.data.splits import HELD_OUT, split_folder, split_in_name
from daod.data.videos import is_video

UNUSED_IMAGES = "of images outside the set"
UNUSED_VIDEOS = "of videos outside the set"
UNUSED_LABELS = "of labels that were not read"
PREDICTED = "that daod predict wrote"
OTHER_FILES = "of other kinds"


def left_out(
    inventory: Inventory, builder: DatasetBuilder, chosen: Sequence[Subset], others: Sequence[Subset]
) -> dict[str, list[str]]:
    """The files that `builder` did not use, by the reason."""
    used = {*builder.used_files, *builder.records, *(record.label_file for record in builder.records.values())}
    elsewhere = {file for subset in [*chosen, *others] for file in subset.files or [subset.place]}
    # Parsing another split's label file only to list its images is too slow, so unused images are taken to be its.
    unread_index = any(subset.files is None for subset in others)
    found = {PREDICTED: inventory.predicted_files} if inventory.predicted_files else {}
    for file in inventory.files or sorted(elsewhere):
        if file in used:
            continue
        if file in elsewhere or (unread_index and is_image(file)):
            reason = OTHER_SPLITS
        elif is_video(file):
            reason = UNUSED_VIDEOS
        elif is_image(file):
            reason = UNUSED_IMAGES
        else:
            reason = UNUSED_LABELS if builder.labels and label_kind(file) else OTHER_FILES
        found.setdefault(reason, []).append(file)
    return found


def named_as_held_out(inventory: Inventory, files: dict[str, list[str]]) -> list[str]:
    """The images and label files among `files` whose folder or name speaks of a validation or test split."""
    return [
        file
        for file in itertools.chain.from_iterable(files.values())
        if (is_image(file) and split_folder(inventory.below_root(parent(file)))[0] in HELD_OUT)
        or (suffix(file) in LABEL_SUFFIXES and split_in_name(stem(file)) in HELD_OUT)
    ]


def warnings_of(files: dict[str, list[str]], *, labels_missing: bool) -> list[str]:
    """Warnings about images and label files that belong to no split. `labels_missing` means an unlabelled set."""
    lines = []
    if images := files.get(UNUSED_IMAGES):
        lines.append(f"Left out {counted(len(images), 'image')} that no label or list covers: {examples(images)}")
    if labels := files.get(UNUSED_LABELS):
        lines.append(
            f"Left out {counted(len(labels), 'label file')}, the first in the format of {label_kind(labels[0])}: "
            + examples(labels)
        )
    unknown = [file for file in files.get(OTHER_FILES, ()) if suffix(file) in (*LABEL_SUFFIXES, ".csv")]
    if labels_missing and unknown:
        lines.append(f"Found no labels of a known format in {counted(len(unknown), 'file')}: {examples(unknown)}")
    return lines
