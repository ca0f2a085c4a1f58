"""The folder that `daod predict` fills, by image and by frame, so that an interruption or a bad file loses nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from daod.data import Dataset, Sample, relative_names
from daod.data.checks import counted
from daod.data.images import ImageError
from daod.data.videos import Frame, VideoError, read_video, video_timing
from daod.errors import DaodError
from daod.inference import writers
from daod.inference.found import Found
from daod.inference.journal import Journal, JournalFrame, open_journal
from daod.inference.video_writer import write_video
from daod.runtime.files import DETECTIONS, JOURNAL, PREDICTION_FOLDERS, owning
from daod.runtime.progress import say, track
from daod.scoring.results import FrameResults, Results
from daod.scoring.results_writer import write_detections


class Detector(Protocol):
    """What is needed of a `daod.Model`."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    def stream(self, images: Iterable[Path | Frame]) -> Iterator[Mapping[str, Any]]: ...


class Output(NamedTuple):
    """A kind of file that is written for each image."""

    folder: str
    subfolder: str
    suffix: str
    write: Callable[[Path, Sample, Sequence[str], Found], None]


OUTPUTS = {
    "pictures": Output(PREDICTION_FOLDERS["pictures"], "", ".jpg", writers.write_picture),
    "yolo": Output(PREDICTION_FOLDERS["yolo"], "labels", ".txt", writers.write_yolo),
    "voc": Output(PREDICTION_FOLDERS["voc"], "Annotations", ".xml", writers.write_voc),
}


class Outcome(NamedTuple):
    """What a call of `PredictionFolder.fill` did."""

    images: int
    frames: int
    detections: int
    failures: list[str]
    """Why each image or video that is not done could not be."""


def _found(prediction: Mapping[str, Any]) -> Found:
    return Found(*(prediction[name].numpy() for name in Found._fields))


def _detections(model: Detector, samples: Sequence[Sample]) -> Iterator[Found | DaodError]:
    """For each image, what was found or why it could not be read. A stream ends at such an image, so another begins."""
    done = 0
    while done < len(samples):
        try:
            for prediction in model.stream(sample.path for sample in samples[done:]):
                yield _found(prediction)
                done += 1
        except DaodError as error:
            yield error
            done += 1


@dataclass(frozen=True)
class PredictionFolder:
    """Where predictions go, and in which forms."""

    path: Path
    outputs: tuple[str, ...]
    """Keys of `OUTPUTS`."""
    min_score: float
    """Of the boxes in those outputs."""

    def check_free(self) -> None:
        """Refuse to overwrite anything but the files of an unfinished prediction."""
        if not (self.path / JOURNAL).exists():
            for name in (DETECTIONS, *(OUTPUTS[output].folder for output in self.outputs)):
                if (self.path / name).exists():
                    raise DaodError(f"{self.path / name}: exists already; choose another --out, or delete it")

    def check_names(self, dataset: Dataset) -> None:
        """Refuse images, or videos, whose files would overwrite each other's."""
        stems = Counter(
            (name.with_suffix("").as_posix().casefold(), "videos" if sample.video else "images")
            for sample, name in zip(dataset.samples, relative_names(dataset), strict=True)
            if "pictures" in self.outputs or (self.outputs and not sample.video)
        )
        for (stem, kind), count in stems.items():
            if count > 1:
                raise DaodError(f"{dataset.path}: {count} {kind} are named {stem}, so their files would have one name")

    def _write_outputs(self, sample: Sample, name: Path, classes: Sequence[str], found: Found) -> None:
        for output in map(OUTPUTS.__getitem__, self.outputs):
            path = self.path / output.folder / output.subfolder / name.with_suffix(output.suffix)
            output.write(path, sample, classes, found.reaching(self.min_score))

    def _do_images(self, model: Detector, dataset: Dataset, keys: Sequence[str], journal: Journal) -> list[str]:
        """Do the readable images that the journal lacks, and give the failures."""
        waiting = [index for index in _waiting(dataset, keys, journal) if not dataset.samples[index].video]
        names, failures = relative_names(dataset), []
        detections = _detections(model, [dataset.samples[index] for index in waiting])
        for index, found in zip(track(waiting, "Detecting"), detections, strict=True):
            if isinstance(found, DaodError):
                failures.append(str(found))
                continue
            try:
                self._write_outputs(dataset.samples[index], names[index], model.classes, found)
            except ImageError as error:  # a picture reads the image again
                failures.append(str(error))
            else:
                journal.add(keys[index], found)
        return failures

    def _do_video(self, model: Detector, video: Sample, name: Path, key: str, journal: Journal) -> list[str]:
        """Do the frames that the journal lacks, as far as any damage, and give the failure if there is one."""
        done, failures = journal.frame_counts[key], []
        try:
            predictions = model.stream(read_video(video.path, start=done))
            left = max(video_timing(video.path).frames - done, 0)
            for prediction in track(predictions, f"Detecting in {name.name}", total=left):
                frame = JournalFrame(int(prediction["frame"]), float(prediction["time"]), _found(prediction))
                journal.add_frame(key, frame)
        except VideoError as error:
            failures.append(str(error))

        # A video that is half written cannot be continued. So it is drawn afterwards, from the journal.
        if "pictures" in self.outputs and journal.frame_counts[key]:
            frames = track(journal.frames(key), f"Drawing {name.name}", total=journal.frame_counts[key])
            path = self.path / OUTPUTS["pictures"].folder / name.with_suffix(".mp4")
            try:
                write_video(path, video, model.classes, (frame.found.reaching(self.min_score) for frame in frames))
            except VideoError as error:
                failures.append(str(error))
        if not failures:
            journal.finish_video(key)
        return failures[:1]

    def fill(self, model: Detector, dataset: Dataset, settings: Mapping[str, Any]) -> Outcome:
        """Write every output. `settings` identify the model and the images, which must not change while unfinished."""
        settings = {**settings, "--pictures or --labels": sorted(self.outputs), "--min-score": self.min_score}
        names = relative_names(dataset)
        keys = [f"{sample.digest} {name.as_posix()}" for sample, name in zip(dataset.samples, names, strict=True)]
        with owning(self.path):
            self.check_free()
            with open_journal(self.path / JOURNAL, settings) as journal:
                if "yolo" in self.outputs:
                    writers.write_yolo_names(self.path / OUTPUTS["yolo"].folder, model.classes)
                if any(done := _work_done(dataset, keys, journal)):
                    say(f"Going on after the {describe_work(*done)} that {self.path} holds")
                failures = [*dataset.problems, *self._do_images(model, dataset, keys, journal)]
                for index in _waiting(dataset, keys, journal):
                    if dataset.samples[index].video:
                        failures += self._do_video(model, dataset.samples[index], names[index], keys[index], journal)
                parts = _journal_results(dataset, keys, journal)
                count = write_detections(self.path / DETECTIONS, dataset, model.classes, parts)
            if not failures:
                (self.path / JOURNAL).unlink()
        return Outcome(*_work_done(dataset, keys, journal), count, failures)


def describe_work(images: int, frames: int) -> str:
    """Such as `3 images and 250 frames`."""
    if images and frames:
        return f"{counted(images, 'image')} and {counted(frames, 'frame')}"
    return counted(frames, "frame") if frames else counted(images, "image")


def _waiting(dataset: Dataset, keys: Sequence[str], journal: Journal) -> list[int]:
    """The readable images and videos that are not finished."""
    return [index for index, sample in enumerate(dataset.samples) if sample.digest and keys[index] not in journal]


def _work_done(dataset: Dataset, keys: Sequence[str], journal: Journal) -> tuple[int, int]:
    """The numbers of images and of frames that the journal holds."""
    images = sum(key in journal for sample, key in zip(dataset.samples, keys, strict=True) if not sample.video)
    return images, sum(journal.frame_counts[key] for key in keys)


def _journal_results(dataset: Dataset, keys: Sequence[str], journal: Journal) -> Iterator[Results | FrameResults]:
    for index, key in enumerate(keys):
        if dataset.samples[index].video:
            for frame in journal.frames(key):
                yield FrameResults(_as_results(index, frame.found), frame.number, frame.time)
        elif key in journal:
            yield _as_results(index, journal[key])


def _as_results(image: int, found: Found) -> Results:
    return Results(np.full(len(found.scores), image), found.boxes, found.labels, found.scores)
