"""Image files: finding them, and decoding them upright as 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from daod.errors import DaodError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")  # no other of Pillow's decoders is given a user's file
MAX_BYTES = 2**29
MAX_PIXELS = 150_000_000

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if (size := os.stat(path).st_size) > MAX_BYTES:  # noqa: PTH116
            raise DaodError(f"{path}: has {size:,} bytes; the limit for an image is {MAX_BYTES:,}")
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise DaodError(f"{path}: has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise DaodError(f"{path}: is not a readable image") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise DaodError(f"{path}: is not a readable image: {error}") from error


def read_size(path: Path, *, decode: bool = False) -> tuple[int, int]:
    """Width and height when upright. With `decode`, a file whose pixels are damaged raises too."""
    with _opened(path) as image:
        width, height = image.size
        # A PNG's getexif() decodes the pixels, in case the tag comes after them.
        turned = (image.format != "PNG" or decode or "exif" in image.info) and image.getexif().get(
            ExifTags.Base.Orientation
        ) in (5, 6, 7, 8)
        if decode:
            image.draft(None, (1, 1))
            image.load()
    return (height, width) if turned and image.format != "TIFF" else (width, height)


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    return image.convert("RGB")


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        return to_rgb(image)


def read_mask(path: Path) -> np.ndarray:
    """The stored values of a label image."""
    with _opened(path) as image:
        return np.asarray(image)
