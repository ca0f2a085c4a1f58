"""What a command tells its user about the data sets that it has read, before it uses them."""

from collections.abc import Iterable, Sequence

from daod.data.dataset import Dataset, Kind, name_key, unused_renames
from daod.errors import DaodError
from daod.runtime.progress import say

SHOWN = 50


def listed(lines: Sequence[str]) -> str:
    """The first of many messages, one a line."""
    more = [f"and {len(lines) - SHOWN} more, which `daod inspect` lists"] if len(lines) > SHOWN else []
    return "\n".join([*lines[:SHOWN], *more])


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as `1 box` or `1,200 boxes`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "x")) else "s")


def examples(files: Sequence[str]) -> str:
    """The first few of many files."""
    return ", ".join(files[:3]) + (", ..." if len(files) > 3 else "")


def _contents(dataset: Dataset) -> list[str]:
    """Phrases that count the set's images and videos, and the frames that were kept of a target's videos."""
    of_videos = [sample.video for sample in dataset.samples if sample.video]
    images = counted(len(dataset) - len(of_videos), "image")
    if not of_videos:
        return [images]
    videos = counted(len(set(of_videos)), "video")
    if dataset.video_frames:
        videos += f", {len(of_videos):,} of {counted(dataset.video_frames, 'frame')} kept (the rest are near-identical)"
    return [videos] if len(of_videos) == len(dataset) else [images, videos]


def describe(dataset: Dataset) -> str:
    """One line with the format, the split, the numbers of images and boxes, and what was left out."""
    facts = [dataset.format] if any(not sample.video for sample in dataset.samples) else []
    facts += [*([f"split {dataset.split}"] if dataset.split else []), *_contents(dataset)]
    if dataset.classes:
        kinds = dataset.boxes().kinds
        ignored = int((kinds != Kind.OBJECT).sum())
        facts.append(counted(len(kinds) - ignored, "box"))
        if ignored:
            facts.append(f"{ignored:,} more to ignore")
        if empty := sum(not len(sample.labels) for sample in dataset.samples):
            facts.append(f"{counted(empty, 'image')} without any")
    left_out = [f"{counted(len(files), 'file')} {reason}" for reason, files in dataset.left_out.items()]
    return f"Read {dataset.path}: {', '.join(facts)}; left out: {', '.join(left_out) or 'nothing'}"


def check_renames(datasets: Sequence[Dataset], other_classes: Iterable[str] = ()) -> None:
    """Refuse an old name of `--rename` that is no class of any of the sets, and none of `other_classes`."""
    other_keys = set(map(name_key, other_classes))
    if unused := [name for name in unused_renames(datasets) if name_key(name) not in other_keys]:
        classes = dict.fromkeys(name for dataset in datasets for name in dataset.classes)
        raise DaodError(
            f"--rename: no class is named {', '.join(map(repr, unused))}; the data has {', '.join(classes) or 'none'}"
        )


def checked(*datasets: Dataset, other_classes: Iterable[str] = ()) -> None:
    """Raise with the problems of all of a command's sets at once; if there are none, say what was read.

    Each old name of `--rename` must be a class of one of the sets, or one of `other_classes`.
    """
    datasets = tuple(dict.fromkeys(datasets))
    if problems := list(dict.fromkeys(line for dataset in datasets for line in dataset.problems)):
        raise DaodError(listed(problems))
    check_renames(datasets, other_classes)
    for dataset in datasets:
        say(describe(dataset))
    if warnings := list(dict.fromkeys(line for data in datasets for line in (*data.warnings, *data.corrections))):
        say(listed(warnings))
