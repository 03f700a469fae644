"""No view or function, present or future, pools two series."""

from dataclasses import replace

import pandas as pd
import pytest

import cdtrack
from cdtrack.db import connection
from cdtrack.domain.plan import Condition
from cdtrack.report.sections import SECTIONS
from cdtrack.report.snapshot import snapshot
from tests.support import synthetic
from tests.support.synthetic import ARGUMENTS, Model, Study

MODELS = (
    Model("small", family="lm", k=4, steps=(0, 10, 20), layers=(0, 2)),
    Model(
        "again", family="lm", k=4, steps=(0, 10, 20), layers=(0, 2), replicate_of="small", parameters=10**7
    ),
)
# Each differs from the first in one axis.
CONDITIONS = {
    "plain": Condition(),
    "task": Condition(task="agreement"),
    "other task": Condition(task="ioi"),
    "site": Condition(site="residual"),
    "positions": Condition(positions="all"),
    "k": Condition(k=6),
}
OF_TASKS = (
    "task_prompts",
    "task_curves",
    "task_masks",
    "task_onset",
    "task_onset_at",
    "effect_lineage",
    "strongest_prompts",
)
# These set a task's series side by side. test_timeline.py has them.
OF_TIMELINE = (
    *(
        "findings",
        "findings_at",
        "site_verdicts",
        "timeline",
        "timeline_at",
        "timeline_masks",
        "timeline_points",
    ),
    *("timeline_runs", "timeline_runs_at"),
)


def conditions_in(view):
    return {name for name, condition in CONDITIONS.items() if condition.task or view not in OF_TASKS}


def series(*conditions):
    return tuple(replace(model, condition=one, k=one.k or model.k) for one in conditions for model in MODELS)


@pytest.fixture(scope="module")
def db(server):
    url = server.create()
    engine = connection.open_engine(url)
    grid = Study(
        objectives=(*Study.objectives, "fisher"),
        methods=("svd", "nmf"),
        penalties=(1e-6, 1),
        pending=0.02,
        zero_kl=0.05,
        empty=0.1,
    )
    synthetic.load(engine, replace(grid, name="together", models=series(*CONDITIONS.values())))
    for name, condition in CONDITIONS.items():
        synthetic.load(engine, replace(grid, name=name, models=series(condition)))
    synthetic.set_some_aside(engine)
    with cdtrack.Database(engine) as opened:
        yield opened
    server.drop(url)


@pytest.fixture(scope="module")
def of_all_series(db):
    """For each view and function that has a study's rows: its further arguments, and its rows in the study of all series."""
    shown = {}
    for name, arguments in db.views()[["view", "arguments"]].itertuples(index=False):
        if name not in (
            "paper_figures",
            "series_axes",
            "task_series",
            *synthetic.OF_WHOLE_MODEL,
            *OF_TIMELINE,
        ):
            given = {argument: ARGUMENTS[argument] for argument in arguments[1:]}
            shown[name] = given, db.view(name, "together", **given)
    assert len(shown) >= 51
    return shown


def in_order(frame):
    """With arrays as text, so that its rows can be sorted."""
    arrays = {name: frame[name].map(str) for name in frame if frame[name].dtype == object}
    return frame.assign(**arrays).sort_values(list(frame), ignore_index=True)


def test_each_series_has_the_rows_that_it_has_in_a_study_of_its_own(db, of_all_series):
    for name, (given, together) in of_all_series.items():
        alone = db.view(name, list(CONDITIONS), **given)
        assert set(alone.study) == conditions_in(name), name
        columns = [column for column in together if column not in ("study", "series_id")]
        expected = alone[columns]
        # The series of one task read the same passages.
        expected = expected.drop_duplicates() if name == "study_passages" else expected
        pd.testing.assert_frame_equal(in_order(together[columns]), in_order(expected), rtol=1e-9, obj=name)


def test_every_view_shows_the_axes_of_its_series_or_of_its_condition(db, of_all_series):
    axes = db.view("series_axes")
    conditions = db.query("SELECT id AS condition_id, task, site, positions, k AS series_k FROM conditions")
    for name, (_, rows) in of_all_series.items():
        if name != "study_passages":
            known = axes if "series_id" in rows else conditions
            shown = rows[list(known)].drop_duplicates()
            assert shown.condition_id.nunique() == len(conditions_in(name)), name
            assert len(shown.astype(known.dtypes).merge(known)) == len(shown), name


def test_each_section_of_the_report_has_the_rows_that_a_study_of_that_condition_alone_gives(db):
    def rows(scope):
        answers = []
        for section in SECTIONS:
            scope.answers.clear()
            section.build(scope.penalties()[0] if section.per_penalty else scope)
            answers += [(section.name, sorted(map(written, one.rows))) for one in scope.answers.values()]
        return answers

    def written(row):
        return repr(
            [
                f"{value:.9g}" if isinstance(value, float) else value
                for key, value in row.items()
                if key != "series_id"
            ]
        )

    with snapshot(db.engine, "together") as whole:
        together = {scope.condition.label: scope for scope in whole.conditions()}
        assert len(together) == len(CONDITIONS)
        with snapshot(db.engine, "task") as alone:
            assert rows(together["agreement, mlp, the target"]) == rows(*alone.conditions())
