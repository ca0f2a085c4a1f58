import re
from pathlib import Path

import pytest

from reproductions.engine.sweep import Sweep
from reproductions.options import Options
from tests.reproductions.test_compare import means
from tests.test_docs import ROOT, blocks, run_commands  # noqa: F401

(EXAMPLE,) = blocks("docs/own-method.md", "python")
TECHNIQUE = EXAMPLE.partition("ROWS")[0]


@pytest.fixture
def plugin(tmp_path):
    def write(rows, code=TECHNIQUE):
        (path := tmp_path / "mine.py").write_text(f"{code}\nROWS = [{rows}]\n")
        return path

    return write


def test_the_page_on_your_own_method_is_short_and_its_plugin_is_compared(run_commands):  # noqa: F811
    assert len((ROOT / "docs/own-method.md").read_text(encoding="utf-8").splitlines()) < 40
    Path("entropy.py").write_text(EXAMPLE)
    (comparison,) = run_commands("docs/own-method.md")
    assert "low-entropy beats Teacher (default)" in comparison
    assert "low-entropy beats Source-only" in comparison


def test_a_row_joins_a_papers_table(compare, own_data, plugin, tmp_path):
    path = plugin('NewRow(name="mine", paper="rpa", table=1, based_on="Ours (Final)", techniques=[Entropy()])')
    status, printed, results = compare(*own_data, "--plugin", path, "--rows", "RPA (Final)", "mine", paper="rpa")
    assert status == 0
    assert means(results)["mine"]["models"] != means(results)["Ours (Final)"]["models"]
    assert "mine beats RPA (Final)" in printed
    assert "Ours" not in (tmp_path / "out/tables.tex").read_text(encoding="utf-8")


def test_the_comparing_pages_commands_measure_and_plan_as_written(run_commands):  # noqa: F811
    measured, planned = run_commands("docs/comparing.md")
    assert re.search(r"ALDI\+\+ +[\d.]+ ± [\d.]+", measured)
    assert "C→B, mic" in planned


def test_an_edit_trains_the_plugins_stages_again_and_no_others(compare, own_data, plugin, trained_stages):
    rows = 'NewRow(name="mine", based_on="default", techniques=[Entropy()])'
    arguments = *own_data, "--methods", "mine", "--plugin", plugin(rows)
    first = compare(*arguments)[2]
    assert list(means(first)) == ["source-only", "mine", "oracle"]
    assert [claim["claim"] for claim in first["claims"]] == ["mine beats source-only"]
    trained_stages.clear()
    assert compare(*arguments)[2]["cells"] == first["cells"]
    assert not trained_stages

    plugin(rows, TECHNIQUE.replace("weight * masked_mean", "2 * weight * masked_mean"))
    assert re.findall(r"(\S+, \S+) +\S+ +to do", compare(*arguments, "--plan")[1]) == ["mine, teacher", "mine, testing"]
    compare(*arguments)
    compare(*arguments, "--set", "Entropy.weight=0.5")
    assert trained_stages == ["teacher", "teacher"]


def test_a_job_trains_a_plugins_technique_and_method(compare, own_data, plugin, monkeypatch):
    code = f"""{TECHNIQUE}
from daod.methods.baselines import Baseline
class Mine(Baseline):
    stage_name = "mine"
    has_teacher = False
    def adaptation(self):
        return (Entropy(),)
"""
    path = plugin('NewRow(name="mine", based_on="source-only", change=lambda base: Mine())', code)
    arguments = *own_data, "--methods", "mine", "--plugin", path, "--rows"
    compare(*arguments, "source-only")
    monkeypatch.setattr("reproductions.engine.runner.task_graph", only_training)  # each job takes seconds to start
    status, printed, _ = compare(*arguments, "mine", "--jobs", 1)
    assert (status, "mine, mine: job" in printed) == (0, True)
    assert re.search(r"mine, mine +1 +done", compare(*arguments, "mine", "--plan")[1])


def only_training(*args):
    from reproductions.engine.tasks import Training, task_graph

    return {path: task for path, task in task_graph(*args).items() if isinstance(task, Training)}


def test_a_row_that_reads_the_targets_labels_is_an_oracle(plugin):
    code = f"{TECHNIQUE}\nfrom daod.techniques.true_labels import TrueLabels"
    path = plugin('NewRow(name="peek", based_on="swda", techniques=[TrueLabels()])', code)
    entries = Sweep(Options("compare", plugin=(path,))).entries
    assert [entry.row.name for entry in entries if entry.is_oracle] == ["peek", "oracle"]


def test_a_papers_own_bound_does_not_bound_a_new_row(plugin):
    path = plugin(
        'NewRow(name="new", paper="dapro", based_on="DA-Pro"), NewRow(name="new", paper="rpa", based_on="Baseline")'
    )
    tables = [Sweep(Options(paper, plugin=(path,))).tables[0] for paper in ("dapro", "rpa")]
    assert [table.bound_of(table.claims[-1]) for table in tables] == [None, "Oracle"]


def test_each_row_that_is_left_out_is_named(plugin, capsys):
    path = plugin(
        'NewRow(name="a", based_on="mic"), NewRow(name="b", based_on="a"), NewRow(name="c", paper="rpa", based_on="x")'
    )
    (table,) = Sweep(Options("compare", methods=("b",), plugin=(path,))).tables
    assert [row.name for row in table.rows] == ["source-only", "b", "oracle"]
    said = capsys.readouterr().err
    assert "'a' is left out" in said
    assert "'c' is for `rpa --tables 1`, which is not being run" in said


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "mine.py: must define ROWS"),
        ("1 / 0", r"mine.py, line \d+: ZeroDivisionError"),
        ("(", "mine.py: SyntaxError"),
        ('NewRow(name="MIC", based_on="swda")', "mine.py: the table has a row 'MIC' already"),
        ('NewRow(name="a", based_on="yolo")', "mine.py: 'a' can be based on .* and not on 'yolo'"),
        ('NewRow(name="a", based_on="swda", beats=["mic"])', "mine.py: 'a' claims to beat 'mic'"),
        ('NewRow(name="a", based_on="swda", beats="swda")', "beats takes a list"),
        ('NewRow(name="a", based_on="swda", techniques=[Entropy])', "techniques takes a list of instances"),
        ('NewRow(name="a", based_on="swda", set={"gama": 1})', "mine.py: --set gama: .* Did you mean gamma"),
        ('NewRow(name="a", based_on="swda", change=lambda base: None)', "mine.py: TypeError: change must return"),
        ('NewRow(name="a", based_on="swda", table=2)', "mine.py: 'a' is for Table 2"),
        ('NewRow(name="a", paper="rpa", based_on="Baseline")', "mine.py: 'a' is for `rpa --tables 1`"),
    ],
)
def test_a_faulty_plugin_is_named_before_any_training(rows, cause, compare, plugin):
    status, printed, results = compare("--methods", "swda", "--plugin", plugin(rows))
    assert (status, results) == (1, None)
    assert re.search(cause, printed)
