"""Which of a set's splits a role takes. Where more than one would do, or none, the user is asked to name one."""

from collections.abc import Sequence

from daod.data.builder import Subset
from daod.data.checks import SHOWN
from daod.data.image_sets import UNLABELLED
from daod.data.inventory import Inventory, parent
from daod.data.options import ReadOptions, Role
from daod.data.splits import HELD_OUT, split_folder
from daod.errors import DaodError


def _choices(subsets: Sequence[Subset]) -> str:
    present = [subset for subset in subsets if not subset.absent][:SHOWN]
    return ", ".join(f"{subset.place} ({subset.split or 'in no split'})" for subset in present)


def in_one_format(path: str, subsets: Sequence[Subset], options: ReadOptions) -> list[Subset]:
    """The subsets in the format that the options ask for, if there are any, and otherwise all.

    Formats may differ between splits. If one split may be labelled in two formats, the user is asked to choose.
    """
    subsets = [subset for subset in subsets if subset.format == options.label_format] or list(subsets)
    labelled = {(subset.format, subset.split): subset for subset in subsets if subset.format != UNLABELLED}
    for first in labelled.values():
        for second in labelled.values():
            if first.format != second.format and second.split in (first.split, None):
                raise DaodError(
                    f"{path}: holds both {first.format} labels ({first.place}) and {second.format} labels "
                    f"({second.place}); choose with --label-format {first.format} or --label-format {second.format}"
                )
    return subsets


def choose(path: str, subsets: Sequence[Subset], role: Role) -> list[Subset]:
    """The splits to read with their labels."""
    if role == "all":
        return [subset for subset in subsets if not subset.absent] or list(subsets)
    wanted = ("train",) if role == "source" else HELD_OUT
    if len(subsets) == 1:
        # CVAT and others call a set's only split `train`, whatever it is for. But a source is never a held-out split.
        (only,) = subsets
        if role != "source" or only.split not in HELD_OUT or only.place == path:
            return [only]
    splits = {subset.split for subset in subsets}
    split = next((split for split in wanted if split in splits), None)
    chosen = [subset for subset in subsets if split and subset.split == split]
    # Beside other folders and no held-out one, `train` may be a class, or the others a misspelt split.
    if len(chosen) == 1 and (chosen[0].declared or splits != {"train", None}):
        return chosen
    raise DaodError(f"{path}: has no single {' or '.join(wanted)} split; name one of {_choices(subsets)}")


def training_images(subsets: Sequence[Subset], *, declared: bool) -> list[Subset]:
    """The training split of a target, or nothing if the splits are too uncertain to leave any image out.

    With `declared`, the set's own index must give every split, and hold one out. Without it, every image must be in
    some split.
    """
    splits = {subset.split for subset in subsets if not subset.absent}
    if declared and not (all(subset.declared for subset in subsets) and splits & set(HELD_OUT)):
        return []
    if not declared and None in splits:
        return []
    return [subset for subset in subsets if subset.split == "train" and not subset.absent]


def training_videos(inventory: Inventory, images: Sequence[Subset]) -> list[str]:
    """The videos to train on. Those in a val or test folder are left out if the target also has a training split."""
    splits = {video: split_folder(inventory.below_root(parent(video)))[0] for video in inventory.videos}
    has_training_split = "train" in {*splits.values(), *(subset.split for subset in images)}
    return [video for video, split in splits.items() if not (has_training_split and split in HELD_OUT)]
