"""How many concepts each objective keeps, and at what cost."""

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import KL, OCCUPANCY, RECOVERED, RELATIVE_KL, Log, Measure, Share
from cdtrack.report.parts import Column, Figure, Finding, Part, Section, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count, number, percent, whole

CELLS = """
    SELECT model, checkpoint, layer, method, objective, seed, cell_id, soft_occupancy, compared_occupancy, kl, relative_kl
    FROM cdtrack.cell_results
    WHERE {scope} AND kl IS NOT NULL
    ORDER BY cell_id
"""

MEDIANS = """
    SELECT objective, soft_occupancy, hard_occupancy, kl, relative_kl, kl_recovered,
           nmse, delta_ce, accuracy_damage, n
    FROM cdtrack.operating_points
    WHERE {scope}
    ORDER BY soft_occupancy, objective
"""

MODELS = """
    SELECT model, objective, soft_occupancy, kl, relative_kl, kl_recovered, n
    FROM cdtrack.model_operating_points
    WHERE {scope}
    ORDER BY model, objective
"""

COLUMNS = (
    Column("objective", "Objective"),
    Column("soft_occupancy", "Soft occupancy", percent),
    Column("hard_occupancy", "Hard occupancy", percent),
    Column("kl", "KL (nats)", number),
    Column("relative_kl", "Relative KL", number),
    Column("kl_recovered", "KL recovered", percent),
    Column("nmse", "NMSE", number),
    Column("delta_ce", "ΔCE (nats)", number),
    Column("accuracy_damage", "Accuracy lost (points)", number),
    Column("n", "Cells", whole),
)


def build(scope: StudyScope) -> list[Part]:
    cells, medians, models = scope.query(CELLS), scope.query(MEDIANS), scope.query(MODELS)
    parts: list[Part] = [
        *_finding(medians, scope.pooled()),
        Figure("Occupancy against KL", cells, [_scatter(cells, measure) for measure in (KL, RELATIVE_KL)]),
        Table("Medians by objective", medians, COLUMNS),
    ]
    if len(models.distinct("model")) > 1:
        parts.append(Figure("Medians by model", models, [_models(models)]))
    return parts


def _finding(medians: Result, methods: list[str]) -> list[Finding]:
    if not medians.rows:
        return []
    row, *others = sorted(
        medians.rows, key=lambda row: (row["objective"] != "task", row["objective"] != "downstream")
    )
    claim = f"of concepts are kept by {row['objective']} masks, at a KL of {number(row['kl'])}."
    if others:
        claim += f" The others keep: {', '.join(other['objective'] + ' ' + percent(other['soft_occupancy']) for other in others)}."
    basis = f"Median soft occupancy and KL, over {count(row['n'], 'cell')} of {', '.join(methods)}"
    return [Finding(percent(row["soft_occupancy"]), claim, basis, medians)]


def _scatter(cells: Result, measure: Measure) -> View:
    log, occupancy = Log.over(cells, measure.column), charts.occupancy(cells)
    crowded = len(cells.rows) > 1000
    points = (
        alt.Chart()
        .mark_point(filled=True, size=14 if crowded else 44, opacity=0.5 if crowded else 0.75)
        .transform_calculate(**log.lift(y=measure.column))
        .encode(
            x=alt.X(**Share().position(occupancy.column, occupancy.title)),
            y=alt.Y(**log.position("y", measure.title)),
            tooltip=charts.tips(
                "model", "checkpoint", "layer", "method", "seed", occupancy, KL, RELATIVE_KL, "cell_id"
            ),
            **charts.kind(cells, "method"),
        )
        .properties(view=alt.ViewBackground(stroke=charts.PALE))
    )
    chart = charts.by_objective(points, cells, height=260, margin=40)
    return View(chart, "Each point is one cell." + log.note, {"measure": measure.title})


def _models(models: Result) -> View:
    log = Log.over(models, "kl")
    points = (
        charts.dots(models, "objective")
        .encode(tooltip=charts.tips("model", "objective", OCCUPANCY, KL, RECOVERED, charts.cases("Cells")))
        .properties(width=440, height=charts.model_step(models))
    )
    left = points.encode(
        x=alt.X(**Share().position(OCCUPANCY.column, OCCUPANCY.title)), y=charts.rows("model")
    )
    right = points.transform_calculate(**log.lift(x="kl")).encode(
        x=alt.X(**log.position("x", KL.title)), y=charts.rows("model", labels=False)
    )
    chart = alt.hconcat(left, right, data=charts.ROWS, spacing=36)
    return View(chart, "Medians over each model's checkpoints, layers, methods and seeds." + log.note)


SECTION = Section(
    "Occupancy",
    "How many concepts are enough?",
    "A mask further left keeps fewer of its site's concepts, and one further down changes the model's "
    "predictions less, so the lower left is where few concepts suffice.",
    build,
)
