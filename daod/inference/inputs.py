"""Whatever a user gives as an image, resized for a detector."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from daod.data import Kind, Sample
from daod.data.images import image_size, read_image, stretched, to_rgb
from daod.data.videos import Frame, is_video, read_video
from daod.detector.settings import DetectorSettings
from daod.errors import DaodError
from daod.inference.found import Found
from daod.inference.prefetching import prefetched
from daod.inference.tiles import Tile, in_whole_image, tiles_of
from daod.loading.images import as_input, as_tensor

Picture = str | PathLike[str] | Image.Image | np.ndarray | Tensor | Frame
LARGE_PIXELS = 12_000_000


class Input(NamedTuple):
    """One image or one of its tiles, ready for a detector. Its boxes are in the resized pixels."""

    pixels: Tensor  # [3, H, W], from 0 to 255
    own_size: tuple[int, int]  # the image's width and height before resizing
    proposals: np.ndarray | None = None  # [P, 4], in place of the RPN's
    true_boxes: np.ndarray | None = None  # [N, 4]
    moment: tuple[int, float] | None = None  # of a video's frame: its number, and its time in seconds
    tile: Tile | None = None
    tiles: Sequence[Tile] = ()  # all of the image's, which follow each other in this order

    @property
    def zoom(self) -> np.ndarray:
        """`[4]`: what multiplies a box's corners on the way from the image's own pixels to the resized ones."""
        _, height, width = self.pixels.shape
        return np.tile(np.divide(self.tile.size if self.tile else (width, height), self.own_size), 2)

    def in_own_pixels(self, found: Found) -> Found:
        """What was found in `pixels`, in the image as it was given."""
        found = in_whole_image(found, self.tile) if self.tile else found
        return found._replace(boxes=(found.boxes / self.zoom).clip(0, self.own_size * 2))


def _array_as_image(array: np.ndarray) -> Image.Image:
    """As a file with these values would be read: alpha is dropped, and 16 bits are stretched over their own range."""
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))):
        raise DaodError(
            f"An image array must be [H, W, 3] or [H, W], and a batch [N, H, W, 3] or [N, H, W, 1], "
            f"not {list(array.shape)}"
        )
    if array.ndim == 3:
        array = array[..., 0] if array.shape[2] == 1 else array[..., :3]
    if array.dtype.kind in "iu" and array.itemsize == 2:
        array = stretched(array)
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = (255 * array.astype(np.float32)).round().astype(np.uint8)
    elif array.dtype != np.uint8:
        found = f"{array.dtype} from {array.min():g} to {array.max():g}" if array.dtype.kind in "iuf" else array.dtype
        raise DaodError(f"An image must hold uint8, 16-bit integers, or floats from 0 to 1, not {found}")
    image = Image.fromarray(array)
    return image if image.mode == "RGB" else image.convert("RGB")


def _tensor_as_image(tensor: Tensor) -> Image.Image:
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel():
        raise DaodError(f"An image tensor must be [3, H, W] or [1, H, W], not {list(tensor.shape)}")
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return _array_as_image(tensor.permute(1, 2, 0).numpy(force=True))


def as_image(picture: Picture) -> Image.Image:
    """The picture as an upright RGB image."""
    if isinstance(picture, str | PathLike):
        return read_image(Path(picture))
    if isinstance(picture, Image.Image):
        return to_rgb(picture)
    if isinstance(picture, Frame):
        return _array_as_image(picture.pixels)
    if isinstance(picture, np.ndarray):
        return _array_as_image(picture)
    if isinstance(picture, Tensor):
        return _tensor_as_image(picture)
    raise DaodError(f"An image must be a path, a PIL image, a NumPy array or a tensor, not {type(picture).__name__}")


def each_picture(given: Any) -> Iterator[Picture]:
    """From one picture, a batch or any iterable. A video's path gives all its frames."""
    if isinstance(given, np.ndarray | Tensor):
        several = given.ndim == 4
    else:
        several = isinstance(given, Iterable) and not isinstance(given, str | bytes | PathLike)
    for picture in given if several else [given]:
        if isinstance(picture, str | PathLike) and is_video(picture):
            yield from read_video(picture)
        else:  # a camera's reader may refill its array while this one waits for its turn
            yield picture.copy() if isinstance(picture, np.ndarray) else picture


class _Source:
    """A picture that is decoded once, by the first thread that needs it, and kept until its last tile is cut."""

    def __init__(self, picture: Picture | Sample, settings: DetectorSettings) -> None:
        self.picture = picture
        self.moment = (picture.number, picture.time) if isinstance(picture, Frame) else None
        self._image: Image.Image | None = None
        self._lock = threading.Lock()
        if isinstance(picture, Sample):
            self.size = (picture.width, picture.height)
        elif isinstance(picture, str | PathLike):
            self.size = image_size(picture)
        else:
            self.size = self.image().size
        has_proposals = isinstance(picture, Sample) and picture.proposals is not None
        self.tiles = [] if has_proposals else tiles_of(*self.size, settings)

    def parts(self) -> Sequence[Tile | None]:
        """Its tiles, or None for the whole image."""
        return self.tiles or (None,)

    def image(self) -> Image.Image:
        with self._lock:
            if self._image is None:
                self._image = as_image(self.picture.path if isinstance(self.picture, Sample) else self.picture)
            return self._image


def _whole(source: _Source, settings: DetectorSettings) -> Input:
    image, picture = source.image(), source.picture
    loaded = Input(as_input(image, settings), image.size, moment=source.moment)
    if not isinstance(picture, Sample):
        return loaded

    def in_pixels(boxes: np.ndarray) -> np.ndarray:
        return (boxes.clip(0, image.size * 2) * loaded.zoom).astype(np.float32)

    return loaded._replace(
        proposals=None if picture.proposals is None else in_pixels(picture.proposals),
        true_boxes=in_pixels(picture.boxes[picture.kinds == Kind.OBJECT]),
    )


def _input(source: _Source, tile: Tile | None, settings: DetectorSettings) -> Input:
    if tile is None:
        return _whole(source, settings)
    image = source.image()
    pixels = as_tensor(image, tile.size, tile.window)
    return Input(pixels, image.size, moment=source.moment, tile=tile, tiles=source.tiles)


def load_inputs(pictures: Iterable[Picture | Sample], settings: DetectorSettings) -> Iterator[Input]:
    """Decode and resize in threads. Large images all go through one thread, so that they take the memory of one."""
    sources = (_Source(picture, settings) for picture in pictures)
    parts = ((source, tile) for source in sources for tile in source.parts())
    with ThreadPoolExecutor(1) as one_at_a_time:

        def load(part: tuple[_Source, Tile | None]) -> Input:
            source, tile = part
            if math.prod(source.size) > LARGE_PIXELS:
                return one_at_a_time.submit(_input, source, tile, settings).result()
            return _input(source, tile, settings)

        yield from prefetched(load, parts)
