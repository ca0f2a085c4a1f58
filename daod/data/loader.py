"""From a path to a `Dataset`: find the splits, choose by the role, read, and account for the other files."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from daod.data import accounting, discovery, selection
from daod.data.builder import DatasetBuilder, ImageRecord, Subset
from daod.data.checks import checked, counted
from daod.data.dataset import Dataset, name_key
from daod.data.image_sets import UNLABELLED
from daod.data.inventory import Inventory, absolute, parent
from daod.data.options import ReadOptions, Role
from daod.data.video_samples import with_videos
from daod.data.videos import is_video
from daod.errors import DaodError

VIDEO_ROLES = "a video has no labels, so it serves only as a target and for `daod predict`"


def collect(subsets: Sequence[Subset], builder: DatasetBuilder) -> DatasetBuilder:
    """Read `subsets` into `builder`. A fault does not stop the reading, and is added to the builder's `problems`."""
    for subset in subsets:
        with builder.recording_faults(subset.place):
            subset.read(builder)
    return builder


def finish(
    path: Path, builder: DatasetBuilder, subsets: Sequence[Subset], role: Role, videos: Sequence[str] = ()
) -> Dataset:
    """Check the images that `subsets` gave, add the `videos`, and apply the role and `--rename`."""
    formats = [subset.format for subset in subsets if subset.format != UNLABELLED and role != "target"]
    dataset = builder.build(path, formats[0] if formats else UNLABELLED)
    dataset = with_videos(dataset, videos, as_frames=role == "target")
    if not dataset.samples and not dataset.problems:
        raise DaodError(f"{path}: holds no images, and no labels in a known format")
    renamed = builder.options.renamed()
    known = set(map(name_key, dataset.classes))
    splits = dict.fromkeys(subset.split or "" for subset in subsets)
    dataset = dataclasses.replace(
        dataset,
        split=" + ".join(splits) if splits and all(splits) else None,
        unused_renames=[old for old in renamed if name_key(old) not in known],
    )
    if role == "target":
        return dataset.unlabelled()
    return dataset.with_classes(rename=renamed) if renamed else dataset


def _with_left_out(dataset: Dataset, files: dict[str, list[str]], *, wants_labels: bool) -> Dataset:
    lines = accounting.warnings_of(files, labels_missing=wants_labels and dataset.format == UNLABELLED)
    return dataclasses.replace(dataset, left_out=files, warnings=[*dataset.warnings, *lines])


def _check_other_splits(builder: DatasetBuilder, others: Sequence[Subset], role: Role, *, stray_labels: bool) -> None:
    """An absent split stops only the role that needs it, unless stray labels suggest that its name is misspelt."""
    for subset in others:
        if subset.absent:
            faults = collect([subset], DatasetBuilder(builder.options)).problems
            (builder.problems if stray_labels and role == "all" else builder.warnings).extend(faults)
        elif shared := sum(file in builder.records for file in subset.files or ()):
            builder.warnings.append(f"{subset.place}: shares {counted(shared, 'image')} with the split that is read")


def _read_labelled(
    path: Path, inventory: Inventory, subsets: list[Subset], role: Role, options: ReadOptions
) -> Dataset:
    if not subsets and inventory.videos:
        raise DaodError(f"{path}: holds videos and no images; {VIDEO_ROLES}")
    subsets = selection.in_one_format(str(path), subsets, options)
    chosen = selection.choose(absolute(path), subsets, role) if subsets else []
    others = [subset for subset in subsets if subset not in chosen]
    builder = collect(chosen, DatasetBuilder(options, pixels=role != "truth"))
    files = accounting.left_out(inventory, builder, chosen, others)
    stray_labels = accounting.UNUSED_LABELS in files and accounting.UNUSED_IMAGES in files
    _check_other_splits(builder, others, role, stray_labels=stray_labels)
    if role in ("test", "truth") and chosen and chosen[0].split == "train":
        signs = files[accounting.UNUSED_LABELS] if stray_labels else accounting.named_as_held_out(inventory, files)
        if signs and (stray_labels or chosen[0].format != "kitti"):  # KITTI's `testing` has no labels
            builder.problems.append(
                f"{path}: has a train split and no val or test split that can be read, though it also holds "
                f"{signs[0]}; name the split to score"
            )
    return _with_left_out(finish(path, builder, chosen, role), files, wants_labels=True)


def _subsets_if_any(inventory: Inventory) -> list[Subset]:
    """The folder's splits, or none if finding them fails. It serves the roles that need no labels."""
    with contextlib.suppress(DaodError):
        return discovery.folder_subsets(inventory)
    return []


def _images_of(subsets: Sequence[Subset], options: ReadOptions) -> DatasetBuilder:
    """The images that are there, whatever is wrong with the files that list them."""
    listed = collect(subsets, DatasetBuilder(options, labels=False, pixels=False))
    builder = DatasetBuilder(options, labels=False, variant=listed.variant, used_files=listed.used_files)
    for record in listed.records.values():
        if not record.absent:
            builder.add(ImageRecord(record.id, record.image, scene=record.scene))
    return builder


def _read_target(path: Path, inventory: Inventory, options: ReadOptions) -> Dataset:
    subsets = _subsets_if_any(inventory)
    chosen = selection.training_images(subsets, declared=True)
    builder = _images_of(chosen, options)
    if not builder.records:
        subsets = discovery.unlabelled_subsets(inventory)
        chosen = selection.training_images(subsets, declared=False) or subsets
        builder = _images_of(chosen, options)
    others = [subset for subset in subsets if subset not in chosen]
    videos = selection.training_videos(inventory, chosen)
    builder.used_files.update(videos)
    files = accounting.left_out(inventory, builder, chosen, others)
    return _with_left_out(finish(path, builder, chosen, "target", videos), files, wants_labels=False)


def _read_for_prediction(path: Path, inventory: Inventory, options: ReadOptions) -> Dataset:
    subsets = discovery.unlabelled_subsets(inventory)
    builder = _images_of(subsets, options)
    labelled = [subset for subset in _subsets_if_any(inventory) if subset.format != UNLABELLED]
    labelled = [subset for subset in labelled if subset.format == labelled[0].format]
    labels = collect(labelled, DatasetBuilder(options, pixels=False))
    builder.classes, builder.category_ids = labels.classes, labels.category_ids
    for image, record in builder.records.items():
        record.id = labels.records.get(image, record).id
    builder.used_files.update(inventory.videos)
    files = accounting.left_out(inventory, builder, subsets, [])
    return _with_left_out(finish(path, builder, subsets, "predict", inventory.videos), files, wants_labels=False)


def _read_file(path: Path, role: Role, options: ReadOptions) -> Dataset:
    """Read a file that the user named. In every role it decides which images are read, and its faults count."""
    if is_video(path):
        if role not in ("target", "predict"):
            raise DaodError(f"{path}: {VIDEO_ROLES}")
        return finish(path, DatasetBuilder(options), [], role, [absolute(path)])
    inventory = Inventory(parent(absolute(path)), whole=False)
    subsets = discovery.file_subsets(inventory, absolute(path))
    if role not in ("target", "predict"):
        return _read_labelled(path, inventory, subsets, role, options)
    chosen = [subset for subset in subsets if not subset.absent] or subsets
    if role == "target":
        chosen = [subset for subset in subsets if subset.split == "train"] or chosen
    builder = collect(chosen, DatasetBuilder(options, labels=False))
    for record in builder.records.values():
        record.size = None
    if role == "predict":
        labels = collect(chosen, DatasetBuilder(options, pixels=False))
        builder.classes, builder.category_ids = labels.classes, labels.category_ids
    files = accounting.left_out(inventory, builder, chosen, subsets)
    return _with_left_out(finish(path, builder, chosen, role), files, wants_labels=False)


def read_dataset(path: Path | str, role: Role = "all", options: ReadOptions | None = None) -> Dataset:
    """The data set at `path`, in any known format, with what is wrong with it in its `problems`."""
    path = Path(path)
    options = options or ReadOptions()
    if not path.exists():
        raise DaodError(f"{path}: no such file or folder")
    if not path.is_dir():
        return _read_file(path, role, options)
    inventory = Inventory(absolute(path))
    if role == "target":
        return _read_target(path, inventory, options)
    if role == "predict":
        return _read_for_prediction(path, inventory, options)
    return _read_labelled(path, inventory, discovery.folder_subsets(inventory), role, options)


def open_dataset(path: Path | str, role: Role = "all", options: ReadOptions | None = None) -> Dataset:
    """As `read_dataset`, but it says what was read, and raises with all the set's problems if it has any."""
    dataset = read_dataset(path, role, options)
    checked(dataset)
    return dataset
