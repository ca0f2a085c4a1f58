"""Trains one run to its model file. torch is imported only once the data has been checked."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from daod.adaptation.options import WITHOUT_TARGET, TrainOptions
from daod.data import Dataset
from daod.errors import DaodError
from daod.runtime.device import keep_freed_memory
from daod.runtime.files import MODEL, model_file, owning
from daod.runtime.progress import say

if TYPE_CHECKING:
    from daod.model import Model
    from daod.training.run import Run


def checked_domains(options: TrainOptions, *others: Dataset) -> tuple[Dataset, Dataset]:
    """The source and the target, if the options describe a whole run."""
    options.check()
    if not (options.has_labels or options.init) or options.out is None:
        raise DaodError("Training needs --out, and --source or --init")
    needs_target = options.techniques or options.method not in WITHOUT_TARGET
    if needs_target and not (options.target or options.target_labelled):
        raise DaodError(f"--method {options.method} needs --target")
    return options.read_domains(*others)


def _batches_per_step(options: TrainOptions, processes: int) -> int:
    batches = processes if options.batches is None else options.batches
    if batches < 1 or batches % processes:
        raise DaodError(f"--batches must be a positive multiple of the {processes} process(es), not {batches}")
    return batches


def _announce(options: TrainOptions, run: "Run", scale: str) -> None:
    from daod.detector.transfer import earlier_places
    from daod.loading.sampler import LEAST_SIDE, vanishing_objects

    steps = sum(stage.steps for stage in run.recipe.stages)
    say(f"Training {options.method} at {scale} scale, {steps:,} steps, on {run.machine.describe()}")
    if options.has_labels:
        each_once = replace(run.source, samples=list(dict.fromkeys(run.source.samples)))
        say("Boxes to learn from: " + ", ".join(f"{count:,} {name}" for name, count in each_once.counts().items()))
        if vanishing := vanishing_objects(each_once, run.recipe.detector, run.recipe.stages[0].images):
            say(
                f"Warning: {vanishing:,} of them have a side under {LEAST_SIDE} pixels once their images are resized, "
                f"which is too small to learn from. Raise short_side from {run.recipe.detector.short_side} with --set"
            )
    if options.start:
        classes = run.source.classes
        known = earlier_places(classes, options.start.classes)
        new = [name for label, name in enumerate(classes) if label not in known]
        say(f"Starting from {options.init}, which has {len(known)} of these classes. New: {', '.join(new) or 'none'}")


def _training_images(options: TrainOptions, run: "Run") -> dict[str, list[str]]:
    """The digests of the images that the model has seen with labels and without, in this run or the one before."""
    from daod.detector.weights import read_model

    earlier = read_model(run.init)[1].get("training_images", {}) if run.init else {}
    uses_target = any(stage.uses_target for stage in run.recipe.stages)
    seen = {
        "source": run.source.samples if options.has_labels else (),
        "target": run.target.samples if uses_target else (),
    }
    return {
        domain: sorted({*earlier.get(domain, ()), *(sample.digest for sample in samples)})
        for domain, samples in seen.items()
    }


def _train_to(path: Path, options: TrainOptions, run: "Run", tests: Sequence[Dataset]) -> None:
    from daod.adaptation.comparison import compared_pixels
    from daod.detector.weights import save_model
    from daod.loading.images import input_pixels
    from daod.runtime import processes

    tested_pixels = sum(len(test) * input_pixels(test, run.recipe.detector) for test in tests) / processes.count()
    detector = run.train(options.method, closing_pixels=compared_pixels(run) + tested_pixels)
    if processes.first():
        save_model(detector, path, training_images=_training_images(options, run))
        say(f"Wrote {path}")
    processes.wait()


def train(options: TrainOptions, source: Dataset, target: Dataset, *tests: Dataset) -> "Model":
    """Train the run, or go on with it, and give its model. The announced time includes scoring it on `tests`."""
    from daod.adaptation.comparison import write_comparison
    from daod.adaptation.record import as_begun, claim_folder
    from daod.model import Model
    from daod.runtime import processes
    from daod.training.run import Run

    assert options.out
    keep_freed_memory()
    with processes.joined(options.machine.torch_device()), ExitStack() as held:
        method = options.method_for(source)
        run = Run(
            recipe=method.recipe(source.classes),
            source=source,
            target=target,
            seed=options.seed,
            folder=options.out,
            machine=options.machine,
            weights=options.weights,
            init=options.init and model_file(options.init),
            batches_per_step=_batches_per_step(options, processes.count()),
            owns_folder=True,
        )
        if processes.first():
            held.enter_context(owning(run.folder))
        run = as_begun(options, run)
        if processes.first():
            claim_folder(options, run)
        path = run.folder / MODEL
        if processes.in_any(path.exists()):
            say(f"{path} is finished already")
        else:
            _announce(options, run, method.scale)
            _train_to(path, options, run, tests)
        model = Model.load(path, options.machine)
        if processes.first():
            write_comparison(run, model)
    return model
