from dataclasses import dataclass
from pathlib import Path

from daod.adaptation.options import TrainOptions
from daod.adaptation.training import checked_domains, train
from daod.cli.running import print_scores
from daod.data import read_dataset


@dataclass(frozen=True, kw_only=True)
class Train(TrainOptions):
    """Train a detector on a labelled source for an unlabelled target. The same command run again resumes."""

    test: Path | None = None
    """A labelled data set to score the finished model on."""

    def run(self) -> None:
        tests = [read_dataset(self.test, "test", self.read_options)] if self.test else []
        source, target = checked_domains(self, *tests)
        for test in tests:
            test.for_testing(source.classes)  # refuses now what could not be scored later
        from daod.runtime import processes

        with processes.joined(self.machine.torch_device()):
            model = train(self, source, target, *tests)
            for scores in map(model.evaluate, tests):
                if processes.first():
                    print_scores(scores, as_json=False)
