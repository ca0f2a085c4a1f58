"""Image files, decoded upright as 8-bit RGB. Training, prediction and scoring all see images through this module."""

# ruff: noqa: PTH116, PTH123 (making a Path for each of many small files takes as long as reading it)

import functools
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from daod.errors import DaodError

MAX_BYTES = 2**29
MAX_PIXELS = 150_000_000
UNSAFE_FORMATS = ("EPS", "IPTC", "WMF")
"""EPS is a program, which Pillow has Ghostscript run. IPTC can wrap it, and WMF is played by Windows."""
UNDECODED_FORMATS = ("BUFR", "GRIB", "HDF5", "MPEG")
"""Pillow recognises these, and cannot decode them."""
DEEP_COLOUR = re.compile("RGB[AX]?;16[BLN]")
OUTLIER_PERCENT = 0.5
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


class ImageError(DaodError):
    """An image file cannot be read."""


class ImageFacts(NamedTuple):
    """What decoding an image file showed. The size is that of the upright image."""

    width: int
    height: int
    digest: str = ""
    several_frames: bool = False


@functools.cache
def _formats() -> tuple[str, ...]:
    """The decoders that are given a user's file, the commonest first."""
    Image.init()
    formats = dict.fromkeys(["JPEG", "PNG", *Image.ID])
    return tuple(name for name in formats if name not in UNSAFE_FORMATS + UNDECODED_FORMATS)


@functools.cache
def image_suffixes() -> frozenset[str]:
    """The suffixes of the files that count as images."""
    known = (*_formats(), "MPO")  # a kind of JPEG, without a decoder of its own
    return frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in known)


@contextmanager
def _opened(path: str | PathLike[str]) -> Iterator[Image.Image]:
    try:
        size = os.stat(path).st_size
        if size > MAX_BYTES:
            raise ImageError(f"{path}: has {size:,} bytes; the limit for an image is {MAX_BYTES:,}")
        if size == 0:  # also a pipe or a device, which would never end
            raise ImageError(f"{path}: is not a readable image: it is empty")
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except DaodError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"{path}: has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise ImageError(f"{path}: is not a readable image") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ImageError(f"{path}: is not a readable image: {error}") from error


def _upright_size(image: Image.Image, exif: Image.Exif) -> tuple[int, int]:
    # Pillow turns a TIFF itself.
    turned = image.format != "TIFF" and exif.get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS
    return (image.height, image.width) if turned else image.size


def image_size(path: str | PathLike[str]) -> tuple[int, int]:
    """The upright width and height, from the file's header alone."""
    with _opened(path) as image:
        return _upright_size(image, Image.Image.getexif(image))  # a PNG's own method would decode it


def examine(path: str) -> ImageFacts:
    """Decode the file, so that damage shows."""
    with _opened(path) as image:
        width, height = _upright_size(image, image.getexif())
        image.draft(None, (1, 1))  # a JPEG is read to its end, at an eighth of the size
        image.load()
        # The further frames of an MPO are previews, and those of a PSD are layers.
        several_frames = image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False)
        with open(path, "rb", buffering=0) as file:
            digest = hashlib.sha256(file.read()).hexdigest()[:16]
    return ImageFacts(width, height, digest, several_frames)


def stretched(values: np.ndarray) -> np.ndarray:
    """Rescale `values` to uint8 over their own range, since a sensor seldom uses much of its type's range.

    Dead and hot pixels do not set the range: those are the few that lie further from the rest than the rest span.
    """
    if values.dtype.kind in "iu" and values.min() >= 0 and values.max() < 2**16 and not (values % 257).any():
        return (values // 257).astype(np.uint8)  # 8 bits that were widened to 16
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return np.zeros(values.shape, np.uint8)
    low, high = map(float, np.percentile(finite, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT], method="nearest"))
    if high > low:
        finite = finite[(finite >= np.float64(2 * low - high)) & (finite <= np.float64(2 * high - low))]
    low, high = float(finite.min()), float(finite.max())
    levels = values.astype(np.float64)
    levels -= low
    levels *= 255 / (high - low or 1)
    return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).round(out=levels).astype(np.uint8)


def _low_bytes(image: Image.Image) -> Image.Image | None:
    """The low bytes of a 16-bit colour image, or None for any other image.

    Pillow keeps only each value's high byte. Decoding the file again with the opposite byte order gives the low one.
    """
    tiles = getattr(image, "tile", None) or []
    modes = [tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args for tile in tiles]
    if not modes or not DEEP_COLOUR.fullmatch(mode := str(modes[0])) or not getattr(image, "filename", ""):
        return None
    big_endian = mode.endswith("B") or (mode.endswith("N") and sys.byteorder == "big")
    swapped = mode[:-1] + ("L" if big_endian else "B")
    with Image.open(image.filename, formats=_formats()) as again:  # type: ignore[attr-defined]
        again.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped) for tile in tiles
        ]
        return ImageOps.exif_transpose(again)


def to_rgb(image: Image.Image) -> Image.Image:
    """The upright image in 8-bit RGB. One with more than 8 bits is stretched over its own range of values."""
    low_bytes = _low_bytes(image)
    image = ImageOps.exif_transpose(image)
    if low_bytes:
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
        image = Image.fromarray(stretched(values[..., :3]))
    elif image.mode.startswith(("I", "F")):
        image = Image.fromarray(stretched(np.asarray(image)))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: str | PathLike[str]) -> Image.Image:
    """An image file as a model sees it, which is also what an exported model takes. Raises DaodError if unreadable."""
    with _opened(path) as image:
        return to_rgb(image)


def read_mask(path: str) -> np.ndarray:
    """The stored values of a label image."""
    with _opened(path) as image:
        return np.asarray(image)
