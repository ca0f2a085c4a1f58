"""YOLO: one text file per image, whose rows are a class number and a shape in fractions of the image."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from daod.data.builder import LARGEST_FRACTION, DatasetBuilder, ImageRecord
from daod.data.dataset import Kind
from daod.data.formats.yolo_settings import Settings, SettingsFinder
from daod.data.geometry import enclosing, from_centre
from daod.data.inventory import parent
from daod.data.label_files import numbers, read_lines
from daod.errors import DaodError

KEY_POINT_REACH = 0.6  # of a box's side, from its centre: key points can lie a little outside it
KEY_POINT_SHARE = 0.8  # of the long rows: if so many look like a box with key points, the set may be one of poses


class LongRow(NamedTuple):
    """A row that could be a polygon, or a box with key points after it."""

    place: str
    length: int
    looks_like_key_points: bool


def _has_visibilities(values: list[float]) -> bool:
    """Whether a box is followed by triples of x, y and a visibility, which no polygon's fractions would be."""
    flags = values[6::3]
    if len(values) < 7 or len(values) % 3 != 1 or not set(flags) <= {0, 1, 2}:
        return False
    return len(values) % 2 == 1 or 2 in flags


def _is_rotated_box(values: list[float]) -> bool:
    """Whether these are four corners whose diagonals share their middle."""
    if len(values) != 8:
        return False
    gaps = (values[axis] + values[4 + axis] - values[2 + axis] - values[6 + axis] for axis in (0, 1))
    return all(abs(gap) < 1e-3 for gap in gaps)


def _looks_like_key_points(values: list[float]) -> bool:
    """Whether the first four numbers, taken for a box, hold all later points, and lie oddly for a polygon's."""
    centre_x, centre_y, width, height = values[:4]

    def in_box(x: float, y: float) -> bool:
        return abs(x - centre_x) <= KEY_POINT_REACH * width and abs(y - centre_y) <= KEY_POINT_REACH * height

    points = [(x, y) for x, y in zip(values[4::2], values[5::2], strict=True) if x > 0 or y > 0]  # others are hidden
    if _is_rotated_box(values) or not all(in_box(x, y) for x, y in points):
        return False
    if not points:
        return True
    left, top, right, bottom = enclosing(*zip(*points, strict=True))
    starts_inside = left < centre_x < right and top < centre_y < bottom
    return starts_inside or not in_box(width, height)


def _is_polygon(values: list[float], settings: Settings) -> bool:
    if len(values) == 4 or (len(values) == 5 and 0 <= values[4] <= 1):  # a fifth number is a confidence
        return False
    if len(values) > 4 and (settings.task == "pose" or _has_visibilities(values)):
        return False
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"has {len(values)} numbers after its class, which is neither a box nor a polygon")
    return True


def _label(number: float, settings: Settings, builder: DatasetBuilder) -> int:
    if not number.is_integer() or number < 0 or (settings.names and number not in settings.names):
        known = f"; {settings.file} names {len(settings.names)}, from {min(settings.names)}" if settings.names else ""
        raise ValueError(f"{number:g} is not the number of a class{known}")
    label = builder.label(settings.names[int(number)] if settings.names else str(int(number)))
    builder.category_ids.setdefault(int(number), label)
    return label


def _refuse_possible_key_points(rows: list[LongRow], builder: DatasetBuilder) -> None:
    """Record a problem if all long rows have one length, and most of them look like a box with key points."""
    suspects = [row for row in rows if row.looks_like_key_points]
    if len({row.length for row in rows}) == 1 and len(suspects) >= KEY_POINT_SHARE * len(rows):
        builder.problems.append(
            f"{suspects[0].place}: could be a polygon, or a box followed by key points. Say which in the set's "
            "data.yaml, with `task: segment` or `task: pose`"
        )


def read_labels(finder: SettingsFinder, records: Sequence[ImageRecord], builder: DatasetBuilder) -> None:
    @functools.cache
    def settings_of(folder: str) -> Settings:
        settings = finder.nearest(folder)
        builder.used_files.update(settings.files)
        try:
            for number in settings.names:
                _label(float(number), settings, builder)
        except ValueError as error:
            raise DaodError(f"{settings.file}: {error}") from error
        return settings

    long_rows = []
    for record in records:
        record.relative = True
        settings = settings_of(parent(str(record.label_file)))
        with builder.recording_faults(record.label_file):
            for number, line in read_lines(str(record.label_file)):
                place = f"{record.label_file}: line {number}"
                with builder.recording_faults(place):
                    first, *values = numbers(line.split())
                    label = _label(first, settings, builder)
                    polygon = _is_polygon(values, settings)
                    corners = enclosing(values[::2], values[1::2]) if polygon else from_centre(*values[:4])
                    if max(corners) > LARGEST_FRACTION:
                        raise ValueError("has coordinates in pixels, and YOLO's are fractions of the image")
                    if polygon and not settings.task:
                        long_rows.append(LongRow(place, len(values), _looks_like_key_points(values)))
                    record.rows.append((*corners, label, Kind.OBJECT))
    _refuse_possible_key_points(long_rows, builder)
