from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from daod.commands.running import print_scores
from daod.data import Dataset, ReadOptions
from daod.data.label_files import read_json
from daod.data.opening import checked, read_dataset
from daod.errors import DaodError
from daod.files import owning, write_json
from daod.machine import Machine, keep_freed_memory
from daod.progress import say

if TYPE_CHECKING:
    from daod.methods import Method

RECORD_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Train:
    """Train a detector on a labelled source for an unlabelled target. The same command run again resumes."""

    source: Path
    """A labelled data set."""
    target: Path | None = None
    """Images of the domain to adapt to; their labels are never read. `source-only` needs none."""
    out: Path
    """The folder for model.safetensors and the checkpoints."""
    test: Path | None = None
    """A labelled data set to score the finished model on."""
    method: Literal["rpa", "dapro", "source-only"] = "rpa"
    """`source-only` is the default method's network and recipe without adaptation."""
    classes: tuple[str, ...] = ()
    """By default, every class that has a box in the source."""
    domains: tuple[str, str] | None = None
    """For DA-Pro's prompts: a word for the source and one for the target, such as clear foggy."""
    scale: Literal["demo", "small", "paper"] | None = None
    """By default `paper` on a GPU and `small` on a CPU."""
    steps: int | None = None
    """The total over all stages, which shrink in proportion."""
    seed: int = 0
    weights: str | None = None
    """A safetensors file of the backbone's pretrained weights, in place of the download."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    machine: Machine = field(default_factory=Machine)

    def _method(self) -> "Method":
        from daod.methods import DaPro, Rpa
        from daod.techniques.prompts import Prompts
        from daod.techniques.prototypes import Prototypes

        shared: dict[str, Any] = {"scale": self.scale or self.machine.default_scale(), "steps": self.steps}
        shared |= {"weights": self.weights} if self.weights else {}
        if self.method == "dapro":
            return DaPro(prompts=Prompts(domains=self.domains), **shared)
        return Rpa(adapt=self.method == "rpa", prototypes=Prototypes(fused=True), **shared)

    def _datasets(self) -> tuple[Dataset, Dataset, Dataset | None]:
        if self.target is None and self.method != "source-only":
            raise DaodError(f"--method {self.method} needs --target")
        source = read_dataset(self.source, "source", self.reading)
        target = read_dataset(self.target, "target", self.reading) if self.target else source
        test = read_dataset(self.test, "test", self.reading) if self.test else None
        checked(source, target, test or source)
        if test and (seen := {s.digest for s in source.samples} & {s.digest for s in test.samples}):
            say(f"{len(seen):,} of the {len(test):,} test images are in the source too, so the score will flatter")
        source = source.for_training(self.classes)
        return source, target, test and test.for_testing(source.classes)

    def _claim(self, record: dict[str, Any], model: Path) -> None:
        """A folder belongs to one run, so that no other overwrites its model."""
        path = self.out / "run.json"
        if model.exists() or any(self.out.glob("stages/*/*.safetensors")):
            if not isinstance(before := read_json(path) if path.exists() else None, dict):
                raise DaodError(f"{self.out}: holds a model of another run; choose another --out")
            if differences := [
                f"{name} was {before.get(name)}, and is {now}"
                for name, now in record.items()
                if before.get(name) != now
            ]:
                raise DaodError(
                    f"{self.out}: holds a run with other settings: {'; '.join(differences)}. Choose another --out"
                )
        write_json(path, record)

    def run(self) -> None:
        if self.seed < 0:
            raise DaodError(f"--seed must not be negative, and is {self.seed}")
        source, target, test = self._datasets()
        from daod.detector.weights import load_model, save_model
        from daod.evaluation import evaluate
        from daod.training.runs import Run

        keep_freed_memory()
        method, model = self._method(), self.out / "model.safetensors"
        recipe = method.recipe(source.classes)
        run = Run(recipe=recipe, source=source, target=target, seed=self.seed, folder=self.out, machine=self.machine)
        steps = sum(len(stage.steps) for stage in recipe.stages)
        record: dict[str, Any] = {
            "format": RECORD_FORMAT,
            "method": self.method,
            "scale": method.scale,
            "steps": steps,
            "seed": self.seed,
        }
        record |= {"classes": list(source.classes), "domains": list(self.domains or ()), "weights": run.weights_digest}
        record |= {"source": source.fingerprint, "target": None if self.method == "source-only" else target.fingerprint}
        with owning(self.out):
            self._claim(record, model)
            if model.exists():
                say(f"{model} is finished already")
            else:
                say(f"Training {self.method} at {method.scale} scale, {steps:,} steps, on {self.machine.describe()}")
                save_model(run.train(self.method), model)
                say(f"Wrote {model}")
        if test:
            print_scores(
                evaluate(load_model(model, self.machine.kernels).to(self.machine.torch_device()), test)[0],
                as_json=False,
            )
