"""Image files, decoded upright as 8-bit RGB."""

import hashlib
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
        if (size := path.stat().st_size) > MAX_BYTES:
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


def examine(path: Path) -> tuple[int, int, str]:
    """Decode the file, so that damage shows, and give its upright width and height and a digest of its bytes."""
    with _opened(path) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is read to its end, at an eighth of the size
        # Pillow turns a TIFF upright by itself.
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        image.load()
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return (height, width, digest) if turned else (width, height, digest)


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
