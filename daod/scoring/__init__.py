"""Scoring detections against a data set, in percent. Nothing here imports torch."""

from typing import Any

from daod.data import Dataset
from daod.scoring.coco import coco_scores
from daod.scoring.results import Results, read_results, write_results
from daod.scoring.voc import Matches, proposal_recall

__all__ = ["Matches", "Results", "coco_scores", "proposal_recall", "read_results", "score", "write_results"]


def score(truth: Dataset, results: Results) -> dict[str, Any]:
    """Every measure that `daod score` prints. Classes without a true box are left out of the means."""
    matches = Matches(truth, results)
    return matches.summary() | {"recall": proposal_recall(truth, results), "coco": coco_scores(truth, results)}
