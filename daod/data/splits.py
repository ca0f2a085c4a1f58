"""The names of splits, and the folders that are named for one."""

import re
from collections.abc import Collection

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
HELD_OUT = ("val", "test")
FOLDER = re.compile(r"(?:obj_)?([a-z]+)(?:_data)?[-_]?((?:19|20)\d\d)?([-_\d]*)")


def split_in_name(name: str) -> str | None:
    """`train`, `val` or `test`, if a word in a file's name, such as `instances_val2017`, says so."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def split_named(name: str, *, numbered: bool = False) -> str | None:
    """The split that `name` stands for and nothing else: `Valid`, `train2017`, or CVAT's `obj_train_data`.

    A name such as `test_2` is as likely a second recording, and counts only with `numbered`.
    """
    match = FOLDER.fullmatch(name.lower())
    return SPLIT_WORDS.get(match[1]) if match and (numbered or not match[3]) else None


def split_folder(relative: str, *, numbered: bool = False) -> tuple[str | None, str]:
    """The split of the first folder in a relative path that is named for one, and the path as far as that folder."""
    parts = relative.split("/")
    for depth, part in enumerate(parts, 1):
        if split := split_named(part, numbered=numbered):
            return split, "/".join(parts[:depth])
    return None, ""


def split_folders(folders: Collection[str]) -> dict[str, tuple[str | None, str]]:
    """`split_folder` for each of a set's folders.

    Numbered names such as `train_1` count only if that puts every folder in a split, and one of them in `train`.
    """
    found = {folder: split_folder(folder, numbered=True) for folder in folders}
    splits = {split for split, _ in found.values()}
    if "train" in splits and None not in splits:
        return found
    return {folder: split_folder(folder) for folder in folders}
