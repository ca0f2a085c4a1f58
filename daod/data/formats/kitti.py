"""KITTI's object labels: one text file per image, with the zero-based corners in columns five to eight."""

from collections.abc import Sequence

from daod.data.builder import DatasetBuilder, ImageRecord
from daod.data.dataset import EVERY_CLASS, Kind
from daod.data.label_files import numbers, read_lines

NUMERIC_COLUMNS = 14  # after the class; a fifteenth is a score


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _are_numeric_columns(fields: list[str]) -> bool:
    """Whether these can be a row's numeric columns, starting with a truncation up to 1 and an integer occlusion."""
    return all(map(_is_number, fields)) and float(fields[0]) <= 1 and fields[1].lstrip("-").isdigit()


def _parse_row(line: str) -> tuple[str, list[float]]:
    """The class and the corners. A class can have several words, and numbers among them."""
    fields = line.split()
    words = next((index for index in range(1, len(fields)) if _is_number(fields[index])), len(fields))
    if len(fields) - words > NUMERIC_COLUMNS:
        # The second start is that of a row with a score.
        starts = (words, len(fields) - NUMERIC_COLUMNS - 1, len(fields) - NUMERIC_COLUMNS)
        words = next((start for start in starts if _are_numeric_columns(fields[start:])), words)
    values = numbers(fields[words:])
    if len(values) < 7 or (words > 1 and len(values) < NUMERIC_COLUMNS):
        raise ValueError(f"has {len(values)} numbers after its class, and a KITTI row has {NUMERIC_COLUMNS}")
    return " ".join(fields[:words]), values[3:7]


def read_labels(records: Sequence[ImageRecord], builder: DatasetBuilder) -> None:
    for record in records:
        with builder.recording_faults(record.label_file):
            for number, line in read_lines(str(record.label_file)):
                with builder.recording_faults(f"{record.label_file}: line {number}"):
                    name, corners = _parse_row(line)
                    if name.lower() == "dontcare":
                        record.rows.append((*corners, EVERY_CLASS, Kind.CROWD))
                    else:
                        record.rows.append((*corners, builder.label(name), Kind.OBJECT))
