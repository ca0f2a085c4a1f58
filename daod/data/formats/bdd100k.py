"""BDD100K's own JSON, which is Scalabel's: one list of frames per split, or one file per image."""

from collections.abc import Sequence
from typing import Any

from daod.data.builder import DatasetBuilder, ImageRecord
from daod.data.dataset import Kind
from daod.data.inventory import name, stem
from daod.data.label_files import MAX_IMAGE_LABEL_BYTES, is_true, numbers, read_json
from daod.data.locating import ImageFinder


def _read_frame(frame: dict[str, Any], record: ImageRecord, builder: DatasetBuilder) -> None:
    """Add a frame's boxes to `record`. Lanes and drivable areas have no `box2d`, and are skipped."""
    for annotation in frame.get("labels") or frame.get("objects") or ():
        if box := annotation.get("box2d"):
            x1, y1, x2, y2 = numbers(box[corner] for corner in ("x1", "y1", "x2", "y2"))
            attributes = annotation.get("attributes") or {}
            region = is_true(attributes.get("crowd")) or is_true(attributes.get("ignored"))
            # The second corner is the last pixel inside the box, as in Scalabel's own conversion to COCO.
            corners = x1, y1, x2 + 1, y2 + 1
            record.rows.append((*corners, builder.label(annotation["category"]), Kind.CROWD if region else Kind.OBJECT))


def read_labels(records: Sequence[ImageRecord], builder: DatasetBuilder) -> None:
    """Read one file per image."""
    for record in records:
        with builder.recording_faults(record.label_file):
            content = read_json(str(record.label_file), MAX_IMAGE_LABEL_BYTES)
            frames = content.get("frames") or [content]
            if len(frames) > 1:
                raise ValueError(f"has {len(frames)} frames for one image")
            _read_frame(frames[0], record, builder)


def read_file(file: str, finder: ImageFinder, builder: DatasetBuilder, time_of_day: str | None = None) -> None:
    """Read a list of frames, or those of them that are tagged with one time of day."""
    content = read_json(file)
    for number, frame in enumerate(content["frames"] if isinstance(content, dict) else content):
        with builder.recording_faults(f"{file}: frame {number}"):
            if time_of_day and (frame.get("attributes") or {}).get("timeofday") != time_of_day:
                continue
            written = "/".join(filter(None, [frame.get("videoName"), frame["name"]]))
            record = builder.add_listed(stem(name(written)), written, finder.find(written), file)
            size = frame.get("size") or {}
            record.state_size(size.get("width"), size.get("height"))
            if builder.labels:
                _read_frame(frame, record, builder)
