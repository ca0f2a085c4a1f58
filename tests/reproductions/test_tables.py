import itertools
from pathlib import Path

import numpy as np
import pytest

from daod.data import Dataset, Sample
from daod.methods import DaPro, Rpa
from daod.scoring import Matches, Results
from reproductions.engine.cells import MeasuredRow, Outcome, status
from reproductions.engine.measuring import Measurement
from reproductions.engine.verdicts import Gain, gain_interval, judge, verdict
from reproductions.options import Options
from reproductions.papers import load_paper
from reproductions.tables import MEAN, Claim

PAPERS = {name: load_paper(Options(name)) for name in ("dapro", "rpa")}
TABLES = {f"{name} {table.number}": table for name, paper in PAPERS.items() for table in paper.tables}


@pytest.mark.parametrize("name", ["dapro 1", "rpa 1", "rpa 3"])
def test_each_rows_classes_average_to_its_mean_unless_a_note_says_otherwise(name):
    table = TABLES[name]
    count = [column for _, column in table.columns].index(MEAN)
    for row in filter(lambda row: row.published, table.rows):
        *classes, mean = [*table.published(row).values()][: count + 1]
        if MEAN in row.notes:
            assert f"{np.mean(classes):.1f}" in row.notes[MEAN]
        else:
            assert np.mean(classes) == pytest.approx(mean, abs=0.08), row.name


@pytest.mark.parametrize("name", TABLES)
def test_rows_differ_and_claims_agree_with_the_published_numbers(name):
    table = TABLES[name]
    own = [(row.change(table.scenarios[0].method).stages(), row.trains_on_target) for row in table.rows if row.change]
    assert len(set(own)) == len(own)
    compared = 0
    for claim, scenario in itertools.product(table.claims, table.scenarios):
        first, second = (
            table.published(table.row(row)).get((scenario.name, claim.column)) for row in (claim.row, claim.other)
        )
        if first and second and claim.scenario in (None, scenario.name):
            assert first > second if claim.within is None else abs(first - second) <= claim.within, claim
            compared += 1
    assert compared


def test_there_are_thirteen_tables_and_rows_that_are_one_model_have_one_number():
    """Table 2's two rows with a note, and Table 7's copied one, aside."""
    assert len(TABLES) == 13
    values = {}
    for table in TABLES.values():
        for row, scenario in itertools.product(table.rows, table.scenarios):
            if (
                row.change
                and (value := table.published(row)[scenario.name, MEAN])
                and "best" not in row.notes.get(MEAN, "")
            ):
                values.setdefault((scenario, row.change(scenario.method), row.trains_on_target), set()).add(value)
    assert {len(found) for found in values.values()} == {1}


def test_a_verdict_follows_the_interval_unless_the_oracle_shows_no_room():
    gains = Gain(1, 0.1, 2), Gain(0, -1, 1), Gain(-2, -3, -1.1)
    assert [verdict(gain) for gain in gains] == ["holds", "inconclusive", "fails"]
    assert [verdict(gain, within=1) for gain in gains] == ["inconclusive", "holds", "fails"]
    assert [verdict(gain, room=Gain(4, 2, 6)) for gain in gains] == ["holds", "inconclusive", "fails"]
    assert {verdict(gain, room=Gain(0.5, -0.4, 1.4)) for gain in gains} == {"untestable"}


@pytest.mark.parametrize(("oracle_finds", "wanted", "share"), [(80, "holds", 0.25), (41, "untestable", None)])
def test_the_share_of_the_room_is_the_gain_over_the_oracles_gain(oracle_finds, wanted, share):
    """Of a hundred objects, the Baseline finds 40 and the method 50."""
    box = np.array([[0.0, 0, 9, 9]])
    test = Dataset(
        Path(), "", [Sample(i, Path(), 9, 9, box, np.zeros(1, int), np.zeros(1, int)) for i in range(100)], ("car",)
    )
    table = TABLES["dapro 1"]
    outcome = Outcome("", test=test, differences=["other data"])
    for row, count in {"Baseline": 40, "DA-Pro": 50, table.bound: oracle_finds}.items():
        found = Results(np.arange(count), box.repeat(count, 0), np.zeros(count, int), np.ones(count))
        outcome.measured[row] = MeasuredRow(
            "", [], False, [Measurement({"hard": Matches(test, found)}, np.ones(100), Path())]
        )
    judged = judge(PAPERS["dapro"], table, table.scenarios[0], Claim("DA-Pro", "Baseline"), outcome)
    assert (judged["gain"], judged["room"]) == pytest.approx((10, oracle_finds - 40))
    assert (judged["verdict"], judged.get("share_of_room")) == (wanted, pytest.approx(share))


@pytest.mark.parametrize("name", TABLES)
def test_each_gain_over_a_trained_row_is_bounded_by_an_oracle(name):
    table = TABLES[name]
    for claim in table.claims:
        if claim.within is None and claim.row != claim.other and table.row(claim.other).change:
            bound = table.row(table.bound_of(claim))
            stages = bound.change(table.scenarios[0].method).stages()
            assert bound.name.startswith("Oracle")
            assert bound.trains_on_target or stages[-1].is_oracle
    for row in filter(lambda row: row.change and not row.name.startswith("Oracle"), table.rows):
        assert not row.trains_on_target
        assert not any(stage.is_oracle for stage in row.change(table.scenarios[0].method).stages())


def test_the_paper_scale_has_the_papers_schedules_and_steps_shrink_them():
    assert [stage.steps for stage in Rpa().stages()] == [25_000, 55_000]
    assert [stage.steps for stage in DaPro().stages()] == [55_000, 25_000, 25_000]
    assert [stage.steps for stage in DaPro(steps=105).stages()] == [55, 25, 25]
    assert {stage.solver.optimizer for method in (Rpa(), DaPro()) for stage in method.stages()} == {"sgd"}
    assert [
        (head.samples, head.dropout, head.smooth_l1_beta) for head in (Rpa().detector().head, DaPro().detector().head)
    ] == [(256, 0.5, 1), (512, 0, 0)]
    assert Rpa().detector().rpn.positive_iou == DaPro().detector().rpn.positive_iou == 0.7


def test_a_value_within_a_point_of_the_published_one_is_reproduced_if_it_is_comparable():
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
        found = (Results(np.arange(n), box.repeat(n, 0), np.zeros(n, int), np.ones(n)) for n in (4, 1))
        runs = [([Measurement({"hard": Matches(test, results)}, np.ones(4), Path())], MEAN) for results in found]
        return gain_interval(*runs, test, eleven_point=False)

    assert interval("abbb") == (75, 0, 100)
    assert interval("abcd") == (75, 25, 100)
