"""Each layer through training, with bands that say what varies within them."""

from dataclasses import dataclass

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import KL, KL_MEAN, OCCUPANCY, RECOVERED, Log, Measure, Share
from cdtrack.report.parts import Figure, Finding, Part, Section, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count

LINES = """
    SELECT model, method, objective, layer, checkpoint, checkpoint_rank, seeds, replicates,
           kl, kl_se, kl - kl_se AS kl_example_min, kl + kl_se AS kl_example_max,
           kl_seed_min, kl_seed_max, kl_replicate_min, kl_replicate_max,
           kl_recovered, kl_recovered_seed_min, kl_recovered_seed_max,
           kl_recovered_replicate_min, kl_recovered_replicate_max,
           soft_occupancy, soft_occupancy_seed_min, soft_occupancy_seed_max,
           soft_occupancy_replicate_min, soft_occupancy_replicate_max,
           kl_mean, kl_mean_seed_min, kl_mean_seed_max, kl_mean_replicate_min, kl_mean_replicate_max
    FROM cdtrack.trajectories
    WHERE {scope}
    ORDER BY method = 'svd' DESC, method, model, objective, layer, checkpoint_rank, checkpoint
"""

TRENDS = """
    SELECT 'checkpoint' AS axis, model, objective, spearman, n
    FROM cdtrack.checkpoint_correlations
    WHERE {scope} AND spearman IS NOT NULL
    UNION ALL
    SELECT 'layer', model, objective, spearman, n
    FROM cdtrack.layer_correlations
    WHERE {scope} AND spearman IS NOT NULL
    ORDER BY model, axis, objective
"""


@dataclass(frozen=True)
class Band:
    name: str
    infix: str | None
    caption: str


RUNS = Band(
    "Training runs",
    "replicate",
    "Bands run from the lowest training run to the highest. A line with one finished run has none.",
)
SEEDS = Band(
    "Seeds",
    "seed",
    "Bands run from the lowest seed to the highest: other text and other fits, in the same weights. "
    "A line with one finished seed has none.",
)
EXAMPLES = Band(
    "Test examples",
    "example",
    "Bands are one standard error either side of one cell's KL over its test examples, clustered by document: not a "
    "95% interval, for which see Uncertainty. They say nothing of other seeds or training runs.",
)
NO_BAND = Band("None", None, "No band: this measure needs a second seed or training run for one.")


def build(scope: StudyScope) -> list[Part]:
    lines, trends = scope.query(LINES), scope.query(TRENDS)
    views = [
        _lines(lines, measure, band)
        for measure in (KL, RECOVERED, OCCUPANCY, KL_MEAN)
        for band in _bands(lines, measure)
    ]
    return [
        *_finding(trends, scope.pooled()),
        Figure("Trajectories", lines, views, pick=["method"], repeat="model"),
        Figure("Does KL rise with training, and with depth?", trends, [_trends(trends)]),
    ]


def _bands(lines: Result, measure: Measure) -> list[Band]:
    offered = {
        RUNS: max(lines.values("replicates"), default=0) > 1,
        SEEDS: max(lines.values("seeds"), default=0) > 1,
        EXAMPLES: measure == KL and bool(lines.values("kl_se")),
    }
    return [band for band, there in offered.items() if there] or [NO_BAND]


def _finding(trends: Result, methods: list[str]) -> list[Finding]:
    training = trends.where(axis="checkpoint")
    present = training.distinct("objective")
    objective = next(
        (name for name in ("downstream", "reconstruction", "fixed_head") if name in present), None
    )
    if objective is None:
        return []
    models = training.where(objective=objective)
    values = models.values("spearman")
    if len(values) == 1:
        figure = f"ρ = {values[0]:.2f}"
        claim = f"is the median rank correlation of {objective} KL with training, in {models.rows[0]['model']}. Above 0, KL tends to rise."
    else:
        figure = f"{sum(value > 0 for value in values)} of {len(values)} models"
        claim = (
            f"have {objective} KL that tends to rise with training: median rank correlations run from "
            f"{min(values):.2f} to {max(values):.2f}."
        )
    finished = count(sum(models.values("n")), "finished trajectory", "finished trajectories")
    basis = f"Over {finished} of {', '.join(methods)}"
    return [Finding(figure, claim, basis, trends)]


def _lines(lines: Result, measure: Measure, band: Band) -> View:
    column = measure.column
    ends = {"low": f"{column}_{band.infix}_min", "high": f"{column}_{band.infix}_max"} if band.infix else {}
    scale = (Log if measure in (KL, KL_MEAN) else Share).over(lines, column, *ends.values())
    site = (
        alt.Chart()
        .transform_calculate(**scale.lift(y=column, **ends))
        .encode(
            x=charts.checkpoints(lines, width=charts.panel_width(lines, margin=130)), color=charts.depth()
        )
    )
    line = site.encode(y=alt.Y(**scale.position("y", measure.title)))
    limits = [Measure(name, f"Band, {end} end", measure.format) for end, name in ends.items()]
    counts = Measure("seeds", "Seeds", "d"), Measure("replicates", "Training runs", "d")
    layers = [
        line.mark_line(strokeWidth=1.6),
        line.mark_circle(size=30, opacity=1).encode(
            tooltip=charts.tips("checkpoint", "layer", measure, *limits, *counts)
        ),
    ]
    if ends:
        span = site.encode(y=alt.Y(**scale.position("low", measure.title)), y2=alt.Y2("high"))
        # An area needs two checkpoints to have any width.
        bar = (
            span.transform_joinaggregate(points="distinct(checkpoint)", groupby=["layer"])
            .mark_rule(strokeWidth=10, aria=False)
            .encode(opacity=alt.condition("datum.points == 1", alt.value(0.2), alt.value(0)))
        )
        layers = [span.mark_area(opacity=0.16), bar, *layers]
    return View(
        charts.by_objective(alt.layer(*layers), lines, height=charts.row_height(lines), margin=130),
        f"Lines are means over seeds and training runs, of finished trajectories only. {band.caption}{scale.note}",
        {"measure": measure.title, "band": band.name},
    )


def _trends(trends: Result) -> View:
    spearman = Measure("spearman", "Median Spearman correlation", ".2f")
    x = alt.X("spearman:Q", title=spearman.title, scale=alt.Scale(domain=[-1, 1], padding=8, nice=False))
    points = charts.dots(trends, "objective").encode(
        x=charts.changed(x, axis=alt.Axis(values=[-1, -0.5, 0, 0.5, 1], format=".1f")),
        y=charts.rows("model"),
        tooltip=charts.tips("model", "objective", spearman, charts.cases("Trajectories or profiles")),
    )
    header = alt.Header(title=None, labelExpr="'KL with ' + datum.value")
    chart = (
        alt.layer(charts.rule(0), points)
        .properties(width=440, height=charts.model_step(trends))
        .facet(column=alt.Column("axis:N", header=header), data=charts.ROWS, spacing=36)
    )
    return View(chart, "Right of the line, KL tends to rise. For transfer, the checkpoint is the source.")


SECTION = Section(
    "Trajectories",
    "What changes during training?",
    "Each line follows one layer through the checkpoints, which are evenly spaced in training order; a "
    "rising KL may only mean that the site matters more, so check it against KL recovered.",
    build,
    needs="No trajectory has all its checkpoints done yet.",
)
