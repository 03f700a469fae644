"""Several tasks side by side, in the order in which they are learned."""

from typing import Any

import altair as alt

from cdtrack.report import charts
from cdtrack.report.parts import Figure, Part, Section, Statement, View
from cdtrack.report.snapshot import Result, Row, StudyScope
from cdtrack.report.task_charts import ACCURACY, LOGIT_DIFF
from cdtrack.report.words import count, level, some

# A task that ends at min_accuracy is learned where `timeline` says that a thing forms: at the first checkpoint from
# which it keeps half of its rise from chance to its peak. The others follow, best first.
CURVES = """
    WITH points AS (
        SELECT *, max(accuracy) OVER (PARTITION BY series_id) AS peak,
                  first_value(accuracy) OVER (PARTITION BY series_id ORDER BY checkpoint_rank DESC) AS last_accuracy
        FROM cdtrack.behaviour_curves
        WHERE {scope}
    ), judged AS (
        SELECT *, bool_and(coalesce(last_accuracy >= {min_accuracy} AND accuracy >= (chance + peak) / 2, false))
                      OVER (PARTITION BY series_id ORDER BY checkpoint_rank DESC) AS is_learned
        FROM points
    ), onsets AS (
        SELECT *, min(checkpoint_rank) FILTER (WHERE is_learned) OVER (PARTITION BY series_id) AS onset_rank FROM judged
    )
    SELECT dense_rank() OVER (ORDER BY model, onset_rank, last_accuracy DESC NULLS LAST, task) AS place,
           model, task, checkpoint, checkpoint_rank, step, cell_id, n, chance, coalesce(checkpoint_rank = onset_rank, false) AS is_onset,
           accuracy, accuracy_low, accuracy_high, logit_diff, logit_diff_low, logit_diff_high, verdict
    FROM onsets
    LEFT JOIN (
        SELECT model, task, verdict FROM cdtrack.timeline_at({study}, {min_accuracy}) WHERE what = 'behaviour'
    ) AS verdicts USING (model, task)
    ORDER BY place, checkpoint_rank
"""


def build(scope: StudyScope) -> list[Part]:
    curves = scope.query(CURVES, min_accuracy=scope.thresholds.min_accuracy)
    if not curves.values("accuracy"):
        return []
    min_accuracy = scope.thresholds.min_accuracy
    statements = [
        Statement("", sentences(curves.where(model=model), min_accuracy), curves, model=model)
        for model in curves.distinct("model")
    ]
    return [
        *statements,
        Figure("Tasks by checkpoint", curves, [_map(curves, min_accuracy)], pick=["model"], marks="task"),
    ]


def sentences(curves: Result, min_accuracy: float) -> str:
    model, tasks = curves.rows[0]["model"], curves.distinct("task")
    if unscored := len(curves.rows) - len(curves.values("accuracy")):
        return f"It is not known yet which tasks {model} learns: {unscored:,} of its {len(curves.rows):,} points are not scored."
    last = max(curves.rows, key=lambda row: row["checkpoint_rank"])["checkpoint"]
    passed = sum(accuracy >= min_accuracy for accuracy in curves.where(checkpoint=last).values("accuracy"))
    opening = f"At {last}, {model} is right on at least {level(min_accuracy)} of the rows in {passed} of {count(len(tasks), 'task')}"
    onsets = curves.where(is_onset=True).rows
    lines = [f"{opening}. {_order([row for row in onsets if row['step'] != 0])}".strip()]
    if untrained := [row for row in onsets if row["step"] == 0]:
        lines.append(f"It passes {_some(untrained)} from step 0 on, before any training.")
    if unsure := sum(row["verdict"] == "unsure" for row in onsets):
        lines.append(
            f"For {unsure} of these {len(onsets)} the verdict is unsure. Choose a task, and When says why."
        )
    return "\n".join(lines)


def _order(onsets: list[Row]) -> str:
    if len({row["checkpoint"] for row in onsets}) < 2:
        return ""
    first, last = onsets[0]["checkpoint"], onsets[-1]["checkpoint"]
    early, late = ([row for row in onsets if row["checkpoint"] == end] for end in (first, last))
    return f"It learns {_some(early)} first, by {first}, and {_some(late)} last, by {last}."


def _some(onsets: list[Row]) -> str:
    return some([row["task"] for row in onsets], 2)


def _map(curves: Result, min_accuracy: float) -> View:
    points = curves.most("checkpoint", per="model")
    width = min(charts.WIDTH - 400, 60 * points)
    # White is chance, whatever that is for the task.
    scale = alt.Scale(domain=[-1, 0, 1], range=[charts.VERMILION, "white", charts.BLUE], interpolate="rgb")
    legend = alt.Legend(
        title="Accuracy", values=[-1, 0, 1], labelExpr="['0%', 'chance', '100%'][datum.value + 1]"
    )
    across = charts.checkpoints(curves, width=width)
    # A suite is taller than the screen, and is read from the top.
    across["axis"].orient = "top"
    # Vega cuts a long name at its end, where the tasks of one file differ. So their common start is left out.
    is_one_file = len({name.partition("/")[0] for name in curves.distinct("task")}) == 1
    labels = "slice(datum.value, indexof(datum.value, '/') + 1)" if is_one_file else "datum.value"
    task = alt.Y(
        "task:N",
        sort=alt.EncodingSortField("place", op="min"),
        axis=alt.Axis(
            title=None, ticks=False, domain=False, labelLimit=380, labelPadding=14, labelExpr=labels
        ),
    )
    tile = (
        alt.Chart()
        .transform_calculate(
            gain="isValid(datum.accuracy) ? (datum.accuracy - datum.chance) / (datum.accuracy < datum.chance ? datum.chance : 1 - datum.chance) : null"
        )
        .encode(
            x=across,
            y=task,
            tooltip=charts.tips(
                "task",
                "checkpoint",
                "verdict",
                ACCURACY,
                *charts.interval(ACCURACY),
                LOGIT_DIFF,
                charts.cases("Rows"),
            ),
        )
    )
    onset = tile.transform_filter("datum.is_onset")
    outline: dict[str, Any] = {"filled": False, "stroke": charts.INK, "strokeWidth": 1.5}
    layers = [
        tile.mark_rect(stroke="white", strokeWidth=1).encode(
            color=alt.Color("gain:Q", scale=scale, legend=legend)
        ),
        onset.transform_filter("datum.verdict != 'unsure'").mark_rect(**outline),
        onset.transform_filter("datum.verdict == 'unsure'").mark_rect(strokeDash=[2, 2], **outline),
        alt.Chart()
        .transform_filter("datum.is_marked && datum.checkpoint_rank == 0")
        .mark_point(
            shape="triangle-right", filled=True, x=-6, size=70, color=charts.INK, opacity=1, aria=False
        )
        .encode(y=task),
    ]
    if width / points > 34:
        layers.append(
            tile.transform_filter("isValid(datum.accuracy)")
            .mark_text(fontSize=10)
            .encode(
                text=alt.Text("accuracy:Q", format=".0%"),
                color=alt.condition("abs(datum.gain) > 0.7", alt.value("white"), alt.value(charts.INK)),
            )
        )
    return View(
        alt.layer(*layers, data=charts.ROWS).properties(width=width, height=alt.Step(16)),
        "Accuracy on all rows. The outlined tile is the first from which a task keeps half of its rise from chance to its peak. "
        "The outline is dotted if the verdict is unsure. "
        f"Tasks that end under {level(min_accuracy)} have none, and come last. A grey tile is not scored.",
    )


SECTION = Section(
    "Suite",
    "In which order are the tasks learned?",
    "Each line is a task, and training runs left to right. A row of a task is right if the model prefers its answer to its foil. A click on a tile chooses its task.",
    build,
    per_penalty=False,
)
