"""Whether early concepts are enough for the last checkpoint."""

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import KL, RECOVERED, Log, Measure, Share
from cdtrack.report.parts import Column, Figure, Finding, Part, Section, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count, number, whole

SOURCES = """
    SELECT model, method, checkpoint, min(checkpoint_rank) AS checkpoint_rank,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl) AS kl,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_recovered) AS kl_recovered,
           count(*) AS n
    FROM cdtrack.trajectories
    WHERE {scope} AND objective = 'transfer'
    GROUP BY model, method, checkpoint
    ORDER BY model, method, checkpoint_rank, checkpoint
"""

ENDS = """
    SELECT model, method, first_kl, last_kl, fell, n
    FROM cdtrack.transfer_endpoints
    WHERE {scope}
    ORDER BY model, method
"""

COLUMNS = (
    Column("model", "Model"),
    Column("method", "Method"),
    Column("first_kl", "Median KL from the first", number),
    Column("last_kl", "Median KL from the last", number),
    Column("fell", "Fell", lambda fell: "yes" if fell else "no"),
    Column("n", "Trajectories", whole),
)


def build(scope: StudyScope) -> list[Part]:
    sources, ends = scope.query(SOURCES), scope.query(ENDS)
    views = [
        _curves(sources, KL, Log.over(sources, "kl")),
        _curves(sources, RECOVERED, Share.over(sources, "kl_recovered")),
    ]
    return [
        *_finding(ends),
        Figure("Transfer to the last checkpoint, by source", sources, views),
        Table("First and last checkpoint as the source", ends, COLUMNS, folded=len(ends.rows) > 8),
    ]


def _finding(ends: Result) -> list[Finding]:
    if not ends.rows:
        return []
    claim = (
        "pairs of model and method have a lower median transfer KL from the last checkpoint's own concepts "
        "than from the first checkpoint's."
    )
    basis = "Over " + count(sum(ends.values("n")), "finished trajectory", "finished trajectories")
    return [Finding(f"{sum(ends.values('fell'))} of {len(ends.rows)}", claim, basis, ends)]


def _curves(sources: Result, measure: Measure, scale: Log | Share) -> View:
    across = min(4, max(1, len(sources.distinct("model"))))
    width = min(620, charts.WIDTH // across - 40)
    styles = charts.kind(sources, "method")
    curve = (
        alt.Chart()
        .transform_calculate(**scale.lift(y=measure.column))
        .encode(x=charts.checkpoints(sources, width=width), y=alt.Y(**scale.position("y", measure.title)))
    )
    points = curve.mark_point(filled=True, size=42, opacity=1).encode(
        tooltip=charts.tips("model", "checkpoint", "method", KL, RECOVERED, charts.cases("Layers")), **styles
    )
    chart = (
        alt.layer(curve.mark_line(strokeWidth=1.6).encode(color=styles["color"]), points)
        .properties(width=width, height=charts.row_height(sources) + 20)
        .facet(
            facet=alt.Facet("model:N", title=None, header=alt.Header(labelLimit=width)),
            columns=across,
            data=charts.ROWS,
        )
        .resolve_scale(x="independent", y="independent")
    )
    caption = (
        "Medians over the layers whose trajectory is finished, with seeds and training runs averaged. The "
        "last point aligns the last checkpoint with itself: it is the yardstick for the others."
    )
    return View(chart, caption + scale.note, {"measure": measure.title})


SECTION = Section(
    "Transfer",
    "Do early concepts serve the final model?",
    "Each checkpoint's concepts are aligned to the last checkpoint's and put into that model; where a curve "
    "reaches the level of its last point, the earlier concepts serve as well as the final ones.",
    build,
    needs="This needs the transfer objective, done for every checkpoint of a layer.",
)
