"""A retracted result counts in no view, function or section of the report, present or future."""

import html
from types import SimpleNamespace

import pytest

import cdtrack
from cdtrack.db import connection, query, views
from cdtrack.db.statement import execute
from cdtrack.domain.plan import Condition
from cdtrack.report import overview
from cdtrack.report.sections import SECTIONS, leading
from cdtrack.report.snapshot import snapshot
from cdtrack.server import comparison
from tests.support import dashboards, synthetic
from tests.support.synthetic import ARGUMENTS, Model, Study

MODELS = tuple(
    Model(name, family="lm", parameters=size, k=4, steps=(0, 10, 20), layers=(0, 2), condition=condition)
    for name, size in (("small", 10**6), ("large", 10**7))
    for condition in (Condition(), Condition(task="agreement", site="residual"))
)
STUDY = Study("s", MODELS, ("svd", "nmf"), (*Study.objectives, "fisher"), (1e-6, 1))
# Scattered cells, all of a dictionary at the end of training, and all of a checkpoint in its middle.
RETRACT = """
    INSERT INTO cdtrack.retractions (cell_id, reason)
    SELECT cell_id, 'It was <b>wrong.' FROM cdtrack.cell_status
    WHERE cell_id % 23 = 0
       OR (model, checkpoint_rank, layer, method) = ('large', 2, 0, 'svd')
       OR (model, checkpoint_rank) = ('small', 1)
"""
RETRACTED = "(SELECT cell_id FROM cdtrack.retractions)"
UNUSED = f"(SELECT id FROM cdtrack.dictionaries EXCEPT SELECT dictionary_id FROM cdtrack.results WHERE cell_id NOT IN {RETRACTED})"
POISONED = {
    **dict.fromkeys(("results", "task_results", "concept_scores"), f"cell_id IN {RETRACTED}"),
    **dict.fromkeys(
        ("concept_effects", "concept_profiles", "concept_passages", "concept_prompts"),
        f"dictionary_id IN {UNUSED}",
    ),
    "dictionaries": f"id IN {UNUSED}",
    "matched_concepts": f"earlier_id IN {UNUSED} OR later_id IN {UNUSED}",
    "sites": f"(input_id, checkpoint_id, layer) NOT IN (SELECT input_id, checkpoint_id, layer FROM cdtrack.dictionaries WHERE id NOT IN {UNUSED})",
}
FORGET = (
    f"""WITH undone AS (UPDATE cdtrack.cells SET state = 'pending' WHERE id IN {RETRACTED})
        SELECT cdtrack.delete_results(ARRAY{RETRACTED})""",
    "DELETE FROM cdtrack.retractions",
)


def poison(engine):
    for table, condition in POISONED.items():
        columns = execute(
            engine,
            "SELECT attname FROM pg_attribute WHERE attrelid = CAST(:table AS regclass) AND atttypid = 'float8'::regtype",
            table=f"cdtrack.{table}",
        )
        values = ", ".join(f"{name} = 0.987" for (name,) in columns)
        assert execute(engine, f"UPDATE cdtrack.{table} SET {values} WHERE {condition} RETURNING 1"), table


def written(rows):
    """Without the digits that depend on the order of a sum."""
    return sorted(
        repr([f"{value:.9g}" if isinstance(value, float) else value for value in row]) for row in rows
    )


def of_views(db):
    shown = {}
    for name, view in views.catalogue(db.engine).items():
        given = {argument: (ARGUMENTS | {"study": "s"})[argument] for argument in view.arguments}
        shown[name] = written(query.run(db.engine, views.select(view, given)).rows)
    of_cells = "SELECT id, svd_prefix(id, 0.9), selection(id), ARRAY(SELECT signal FROM batch_gate_signal(id, 8)) FROM cells"
    return shown | {"functions of a cell": written(query.run(db.engine, of_cells).rows)}


def queries_of_pages(db):
    with snapshot(db.engine, "s") as whole:
        conditions = whole.conditions()
        for section in leading(whole):
            section.build(whole)
        overview.read(conditions[0])
        for section in SECTIONS:
            section.build(conditions[0].penalties()[0] if section.per_penalty else conditions[0])
    answers = [*whole.answers.values(), comparison.chart(db.engine, ["s"])["figure"].source]
    return [answer.sql for answer in answers]


def of_all(db, queries):
    return of_views(db) | {sql: written(query.run(db.engine, sql).rows) for sql in queries}


@pytest.fixture(scope="module")
def shown(server):
    """What one study shows as its cells are retracted, then poisoned, and last put back in the queue."""
    url, stages = server.create(), SimpleNamespace()
    engine = connection.open_engine(url)
    synthetic.load(engine, STUDY)
    synthetic.set_some_aside(engine)
    with cdtrack.Database(engine) as db:
        stages.sound = of_views(db)
        execute(engine, RETRACT)
        queries = queries_of_pages(db)
        stages.retracted = of_all(db, queries)
        poison(engine)
        stages.poisoned = of_all(db, queries)
        for statement in FORGET:
            execute(engine, statement)
        stages.pending = of_all(db, queries)
    server.drop(url)
    return stages


def differing(before, after):
    return {name for name in before if before[name] != after.get(name)}


def test_wild_values_in_retracted_results_change_nothing_that_is_shown(shown):
    assert differing(shown.retracted, shown.poisoned) == set()


def test_the_retraction_reaches_every_view_that_has_measures(shown):
    without_measures = {"cell_status", "paper_figures", "series_axes", "study_passages", "task_prompts"}
    unreached = shown.sound.keys() - differing(shown.sound, shown.retracted)
    assert unreached == {*without_measures, "task_series", *synthetic.OF_WHOLE_MODEL}


def test_every_statistic_and_verdict_is_as_if_those_cells_were_not_done(shown):
    # These say which cells are retracted. The diagnostics of K also read sites whose cells are still to come.
    of_states = (
        "cell_status",
        "cell_results",
        "set_aside_results",
        "grid_coverage",
        "study_warnings",
        "budget_diagnostics",
        "paper_comparison",
    )
    changed = differing(shown.retracted, shown.pending)
    assert {name for name in changed if not name.startswith(("SELECT", "WITH"))} == set(of_states)
    for sql in changed - set(of_states):
        assert any(word in sql for word in (*of_states[3:], "'retracted'")), sql
    for name in ("onset", "task_onset", "frontier_at", "births"):
        assert "incomplete" in str(shown.retracted[name])
        assert "incomplete" not in str(shown.sound[name])


def test_a_retracted_result_is_read_by_cell_with_its_reason(database, cdtrack):
    synthetic.load(database, Study("s", MODELS[:1], ("svd",), ("downstream",)))
    execute(database, "UPDATE cdtrack.results SET kl = 0.123456")
    execute(
        database,
        "INSERT INTO cdtrack.retractions (cell_id, reason) SELECT cell_id, 'It was <b>wrong.' FROM cdtrack.results",
    )
    assert query.run(database, "SELECT DISTINCT retracted, kl FROM cell_results").rows == [
        ("It was <b>wrong.", None)
    ]
    printed = cdtrack("show", 1).stdout
    assert "It was <b>wrong." in printed
    assert "0.123" in printed
    assert "Cell 1 is retracted. It was <b>wrong." in cdtrack("concepts", 1, status=1).stderr
    with dashboards.serving(database) as dashboard:
        for page in ("concepts?cell=1", "concept?cell=1&concept=0", "cell?cell=1"):
            text = dashboard.get(page)
            assert html.escape("It was <b>wrong.") in text
        assert "0.123456" in text
        assert "retracted: see the cell" in dashboard.get("cells?study=s")
        assert "6 retracted" in dashboard.get("part?study=s&section=progress")
        for section in SECTIONS:
            text = dashboard.get(f"part?study=s&section={section.name}")
            assert "No cell has finished" not in text, section.name
