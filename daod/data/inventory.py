"""The files under a folder, without the litter that macOS, Windows and editors leave there.

Files are named by absolute paths with forward slashes, held as strings: `Path` objects would double the time that
it takes to open a large set.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from posixpath import normpath

from daod.data.images import image_suffixes
from daod.data.videos import is_video
from daod.errors import DaodError
from daod.runtime.files import ASSESSMENT, DETECTIONS, JOURNAL, LABEL_NEXT, PREDICTION_FOLDERS

LITTER = ("__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir")


def absolute(path: Path) -> str:
    """The form in which an inventory names `path`. Links are kept, since a label's place follows from its image's."""
    return normpath((path.resolve() if ".." in path.parts else path.absolute()).as_posix())


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def name(path: str) -> str:
    return path.rpartition("/")[2]


def stem(path: str) -> str:
    return name(path).rpartition(".")[0] or name(path)


def suffix(path: str) -> str:
    """The file's extension, in lower case and with its dot."""
    return "." + path.rpartition(".")[2].lower()


def is_image(path: str) -> bool:
    return suffix(path) in image_suffixes()


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def ancestors(path: str) -> Iterator[str]:
    """`path` itself, and then each folder above it."""
    while path:
        yield path
        path = parent(path)


class Inventory:
    """A cached listing of the files under `root`. Reading a set must use or report each of its `files`."""

    def __init__(self, root: str, *, whole: bool = True) -> None:
        """Without `whole`, the user has named one file in `root`, and whatever else lies there is no part of it."""
        self.root = root
        self.whole = whole
        self._listings: dict[str, list[tuple[str, bool]]] = {}

    def _listing(self, folder: str) -> list[tuple[str, bool]]:
        """Each entry's path and whether it is a folder, in the order of their names."""
        if folder not in self._listings:
            try:
                with os.scandir(folder or "/") as entries:
                    kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in LITTER]
                    self._listings[folder] = sorted((f"{folder}/{entry.name}", entry.is_dir()) for entry in kept)
            except PermissionError as error:
                if self.whole and is_within(folder, self.root):
                    raise DaodError(f"{folder}: cannot be listed: {error.strerror}") from error
                self._listings[folder] = []
            except (OSError, ValueError):  # a label file can name any folder, or something that is none
                self._listings[folder] = []
        return self._listings[folder]

    def files_in(self, folder: str) -> list[str]:
        return [path for path, is_folder in self._listing(folder) if not is_folder]

    def subfolders(self, folder: str) -> list[str]:
        return [path for path, is_folder in self._listing(folder) if is_folder]

    def subfolder(self, folder: str, *names: str) -> str | None:
        """The first of `names` that is a folder in `folder`, in any letter case."""
        found = {name(path).lower(): path for path in self.subfolders(folder)}
        return next((found[wanted.lower()] for wanted in names if wanted.lower() in found), None)

    def walk(self, folder: str, above: frozenset[str] = frozenset()) -> list[str]:
        """The files at any depth. Links are followed, unless they lead back to a folder `above`."""
        real = os.path.realpath(folder)
        if real in above:
            return []
        files = []
        for path, is_folder in self._listing(folder):
            files += self.walk(path, above | {real}) if is_folder else [path]
        return files

    def images_under(self, folder: str) -> list[str]:
        return list(filter(is_image, self.walk(folder)))

    @cached_property
    def _every_file(self) -> list[str]:
        return self.walk(self.root) if self.whole else []

    @cached_property
    def predicted_files(self) -> list[str]:
        """What `daod predict` and `daod assess` have written among the user's images, which is not the user's."""
        markers = tuple(f"/{name}" for name in (DETECTIONS, JOURNAL, ASSESSMENT))
        outs = {parent(path) for path in self._every_file if path.endswith(markers)}
        folders = [f"{out}/{folder}" for out in sorted(outs) for folder in (*PREDICTION_FOLDERS.values(), LABEL_NEXT)]
        files = [path for folder in folders for path in self.walk(folder)]
        written = set(files)
        # If no image or video lies outside these folders, they are the user's own, and only share the name.
        others = (path for path in self._every_file if path not in written)
        return files if any(is_image(path) or is_video(path) for path in others) else []

    @cached_property
    def files(self) -> list[str]:
        predicted = set(self.predicted_files)
        return [path for path in self._every_file if path not in predicted]

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.files))

    @cached_property
    def videos(self) -> list[str]:
        return list(filter(is_video, self.other_files))

    @cached_property
    def other_files(self) -> list[str]:
        images = set(self.images)
        return [path for path in self.files if path not in images]

    @cached_property
    def folders(self) -> list[str]:
        """`root`, and the folders under it that hold a file at some depth."""
        holding = dict.fromkeys([self.root, *map(parent, self.files)])
        found = (above for folder in holding for above in ancestors(folder) if is_within(above, self.root))
        return sorted(set(found))

    def below_root(self, path: str) -> str:
        """`path` relative to `root`, so that folders above the set cannot name a split. Other paths stay whole."""
        return path[len(self.root) + 1 :] if is_within(path, self.root) else path

    def as_listed(self, path: str) -> str:
        """The same place by way of `root`, if `path` reaches it by way of another link."""
        real, real_root = Path(path).resolve().as_posix(), Path(self.root).resolve().as_posix()
        if is_within(path, self.root) or not is_within(real, real_root):
            return path
        return self.root + real[len(real_root) :]
