from pathlib import Path

import numpy as np
import pytest

from daod.data import Dataset, Sample
from daod.methods import DaPro, Rpa
from daod.scoring import Matches, Results
from reproductions.measuring import Measurement
from reproductions.papers import PAPERS
from reproductions.tables import MEAN
from reproductions.verdicts import gain_interval, status

TABLES = {f"{name} {table.number}": table for name, paper in PAPERS.items() for table in paper.tables}


@pytest.mark.parametrize("name", ["dapro 1", "rpa 1", "rpa 3"])
def test_each_rows_classes_average_to_its_mean_unless_a_note_says_otherwise(name):
    table = TABLES[name]
    count = [column for _, column in table.columns].index(MEAN)
    for row in filter(lambda row: row.published, table.rows):
        *classes, mean = table.published(row)[: count + 1]
        if MEAN in row.notes:
            assert f"{np.mean(classes):.1f}" in row.notes[MEAN]
        assert (abs(np.mean(classes) - mean) > 0.08) == (MEAN in row.notes), row.name


@pytest.mark.parametrize("name", TABLES)
def test_rows_differ_and_claims_agree_with_the_published_numbers(name):
    table = TABLES[name]
    own = [(row.change(table.scenarios[0].method).stages(), row.oracle) for row in table.rows if row.change]
    assert len(set(own)) == len(own)
    published = {row.name: table.published(row)[-1] for row in table.rows}
    assert all(published[better] > published[worse] for better, worse in table.claims)


def test_the_paper_scale_has_the_papers_schedules_and_steps_shrink_them():
    assert [stage.steps for stage in Rpa().stages()] == [range(25_000), range(25_000, 80_000)]
    assert [len(stage.steps) for stage in DaPro().stages()] == [55_000, 25_000, 25_000]
    assert [len(stage.steps) for stage in DaPro(steps=105).stages()] == [55, 25, 25]
    assert {stage.solver.kind for method in (Rpa(), DaPro()) for stage in method.stages()} == {"sgd"}
    assert [
        (head.samples, head.dropout, head.smooth_l1_beta) for head in (Rpa().detector().head, DaPro().detector().head)
    ] == [(256, 0.5, 1), (512, 0, 0)]
    assert Rpa().detector().rpn.positive_iou == DaPro().detector().rpn.positive_iou == 0.7


def test_statuses():
    assert [status(39.0, measured, [])[0] for measured in (37.9, 38.0, 40.0, 40.1)] == [
        "below",
        "reproduced",
        "reproduced",
        "above",
    ]
    assert status(39.0, 39.0, ["other data"]) == ("not comparable", "other data")
    assert status(None, 39.0, [])[0] == "not comparable"


def test_a_scenes_images_are_resampled_together():
    """The better model finds more in one scene of three images, which is no evidence; in three scenes, it is."""
    box = np.array([[0.0, 0, 9, 9]])

    def interval(scenes):
        test = Dataset(
            Path(),
            "",
            [Sample(i, Path(), 9, 9, box, np.zeros(1, int), np.zeros(1, int), scene=s) for i, s in enumerate(scenes)],
            ("car",),
        )
        runs = [
            [
                Measurement(
                    Matches(test, Results(np.arange(n), box.repeat(n, 0), np.zeros(n, int), np.ones(n))),
                    None,
                    0,
                    Path(),
                )
            ]
            for n in (4, 1)
        ]
        return gain_interval(*runs, test, eleven_point=False)

    assert interval("abbb") == (75, 0, 100)
    assert interval("abcd") == (75, 25, 100)
