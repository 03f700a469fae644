"""At which step a model learns a task."""

from itertools import groupby

from cdtrack.report import findings, step_charts
from cdtrack.report.parts import Figure, Note, Part, Section
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.task_charts import ACCURACY, LOGIT_DIFF
from cdtrack.report.words import some

CURVES = """
    SELECT study, task, model, curve.checkpoint, curve.checkpoint_rank, curve.step, curve.cell_id, n, chance,
           accuracy, accuracy_low, accuracy_high, logit_diff, logit_diff_low, logit_diff_high,
           verdict, judged.checkpoint AS onset, checkpoint_low AS onset_low, checkpoint_high AS onset_high
    FROM (
        SELECT DISTINCT ON (study, task, model, checkpoint_rank) * FROM cdtrack.task_curves
        WHERE study = ANY({studies}) AND accuracy IS NOT NULL
        ORDER BY study, task, model, checkpoint_rank, series_id
    ) AS curve
    JOIN (
        SELECT * FROM unnest({studies}::text[]) AS study, cdtrack.timeline_at(study, {min_accuracy}) WHERE what = 'behaviour'
    ) AS judged USING (study, task, model)
    ORDER BY task, study, model, curve.checkpoint_rank
"""

UNSCORED = """
    SELECT task, model, state, array_agg(checkpoint ORDER BY checkpoint_rank) AS checkpoints
    FROM cdtrack.cell_status
    WHERE {scope} AND kind = 'behaviour' AND state <> 'done'
    GROUP BY task, model, state
    ORDER BY task, model, state
"""


def build(scope: StudyScope) -> list[Part]:
    curves = scope.query(CURVES, studies=[scope.study], min_accuracy=scope.thresholds.min_accuracy)
    return [
        *findings.answers(scope, "when", otherwise="No checkpoint has been scored."),
        *_gaps(scope.query(UNSCORED)),
        figure(curves, "model"),
    ]


def _gaps(unscored: Result) -> list[Note]:
    """The curve runs straight past a checkpoint that has no score."""
    notes = []
    for (task, model), rows in groupby(unscored.rows, lambda row: (row["task"], row["model"])):
        lacking = "; ".join(f"{some(row['checkpoints'], 5)} ({row['state']})" for row in rows)
        notes.append(Note(f"The curve of {model} lacks {lacking}.", unscored, True, task, model))
    return notes


def figure(curves: Result, line: str) -> Figure:
    caption = "The untouched model. The dashed line is chance, or a logit difference of zero."
    views = step_charts.views(curves, (ACCURACY, LOGIT_DIFF), line, caption)
    return Figure(
        "The behaviour through training",
        curves,
        views,
        ["task"],
        folded=curves.most("checkpoint", per=line) == 1,
        marks="model" if line == "model" else None,
    )


SECTION = Section(
    "When",
    "At which step is it learned?",
    "A row of the task is right if the model prefers its answer to its foil or, without a foil, gives that answer. The onset is the first checkpoint from which "
    "accuracy keeps half of its rise, from chance to its peak.",
    build,
    per_penalty=False,
)
