"""Which image of a data set a detection's `file_name` means."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from daod.data import Dataset
from daod.data.dataset import OTHER_SPLITS, name_key
from daod.data.inventory import is_image
from daod.data.splits import split_folder

ELSEWHERE = -1
"""Stands in for the index of an image that belongs to another split or another folder."""


def _endings(path: str) -> Iterator[str]:
    """Every ending of a path, from the whole path down to the file's name, each with its suffix and without."""
    parts = name_key(path).replace("\\", "/").split("/")
    for start in range(len(parts)):
        ending = "/".join(parts[start:])
        yield ending
        if is_image(ending):
            yield ending.rpartition(".")[0]


def _split(path: str) -> str | None:
    """The split that one of the last two folders of a path is named for."""
    return split_folder("/".join(path.replace("\\", "/").split("/")[-3:-1]))[0]


def match_file_names(names: Iterable[str], truth: Dataset) -> dict[str, int]:
    """Map each name to the index of the image whose path shares the longest ending with it.

    A name that matches no image, or several equally well, is left out. One that means an image outside `truth` is
    mapped to `ELSEWHERE`.
    """
    paths = [sample.path.as_posix() for sample in truth.samples]
    others = [path for path in truth.left_out.get(OTHER_SPLITS, ()) if is_image(path)]
    owners = defaultdict(list)
    for index, path in enumerate([*paths, *others]):
        for known_ending in _endings(path):
            owners[known_ending].append(index)
    matched: dict[str, int] = {}
    claims = defaultdict(list)
    for name in names:
        ending = next((ending for ending in _endings(name) if ending in owners), None)
        if ending is None:
            continue
        alike = [index for index in owners[ending] if index < len(paths)]
        if len(alike) > 1:
            alike = [index for index in alike if Path(paths[index]).name == Path(name).name]
        if len(owners[ending]) > 1 and len(alike) != 1 and min(owners[ending]) < len(paths):
            continue
        if not alike or len({_split(name), _split(paths[alike[0]])} - {None}) > 1:
            matched[name] = ELSEWHERE
        else:
            claims[alike[0]].append((len(ending), name))
    for index, claimants in claims.items():
        longest = max(length for length, _ in claimants)
        best = [name for length, name in claimants if length == longest]
        if len(best) == 1:
            matched |= {name: index if name in best else ELSEWHERE for _, name in claimants}
    return matched
