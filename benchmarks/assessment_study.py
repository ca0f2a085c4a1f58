"""Checks `daod assess` against labels: of two models whose AP50 differs by 3 or more, how often it picks the better.

    python -m benchmarks.assessment_study LABELLED_DATA IMAGES MODEL [MODEL ...]

The models must have the same classes. IMAGES is how many of the set's images are used, evenly spaced.
"""

import itertools
import sys

import numpy as np

import daod
from daod.assessment.assessing import assess
from daod.assessment.stability import more_stable
from daod.data import open_dataset
from daod.data.dataset import spread_over
from daod.reporting.drawing import SHOWN_SCORE
from daod.scoring import Matches, Results

LEAST_DIFFERENCE = 3


def measured(assessed, truth):
    """A model's AP50, the mean score of its confident detections, and its stability."""
    images = np.repeat(np.arange(len(truth)), [len(found.scores) for found in assessed.found])
    results = Results(images, *map(np.concatenate, zip(*assessed.found, strict=True)))
    confident = results.scores[results.scores >= SHOWN_SCORE]
    return Matches(truth, results).mean_ap(), confident.mean() if len(confident) else 0, assessed.stability


def tally(models):
    counts = dict.fromkeys(("pairs", "stability is right", "confidence is right", "verdicts", "verdict is right"), 0)
    for worse, better in itertools.combinations(sorted(models, key=lambda model: model[0]), 2):
        if better[0] - worse[0] >= LEAST_DIFFERENCE:
            winner = more_stable(better[2], worse[2])
            outcomes = (True, better[2].score > worse[2].score, better[1] > worse[1], winner is not None, winner == 0)
            counts = {
                name: count + int(outcome) for (name, count), outcome in zip(counts.items(), outcomes, strict=True)
            }
    return counts


def main(data, images, *paths):
    models = []
    for path in paths:
        model = daod.load(path, half=True)
        truth = spread_over(open_dataset(data, "test").for_testing(model.classes), int(images))
        models.append(measured(assess(model, path, truth), truth))
        print(f"{path}: AP50 {models[-1][0]:.1f}, stability {models[-1][2].score:.1f}")
    print(tally(models))


if __name__ == "__main__":
    main(*sys.argv[1:])
