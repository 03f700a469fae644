"""Each mask beside what its site can lose at all."""

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import Log, Measure
from cdtrack.report.parts import Column, Figure, Finding, Part, Section, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count, number, percent, whole

MASKS = """
    SELECT model, method, objective, layer, checkpoint, checkpoint_rank,
           avg(kl) AS kl, avg(kl_hard) AS kl_hard, avg(kl_full) AS kl_full, avg(kl_centred) AS kl_centred,
           avg(kl_shuffled) AS kl_shuffled, avg(kl_mean) AS kl_mean, avg(kl_zero) AS kl_zero
    FROM cdtrack.cell_results
    WHERE {scope} AND kl IS NOT NULL
    GROUP BY model, method, objective, layer, checkpoint, checkpoint_rank
    ORDER BY model, method = 'svd' DESC, method, objective = 'downstream' DESC, objective,
             layer, checkpoint_rank
"""

SUMMARY = """
    SELECT objective,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_recovered) AS kl_recovered,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_mean) AS kl_mean,
           avg((kl < kl_mean)::int) FILTER (WHERE kl_recovered IS NOT NULL) AS beats_mean,
           avg((kl_centred < kl_shuffled)::int) FILTER (WHERE kl_recovered IS NOT NULL) AS beats_shuffled,
           avg((kl_mean < 0.01 * entropy)::int) AS hardly_matters,
           count(kl_recovered) AS defined, count(*) AS n
    FROM cdtrack.cell_results
    WHERE {scope} AND kl IS NOT NULL AND pooled
    GROUP BY objective
    ORDER BY objective = 'downstream' DESC, objective
"""

COLUMNS = (
    Column("objective", "Objective"),
    Column("kl_mean", "Median KL of the mean", number),
    Column("kl_recovered", "Median KL recovered", percent),
    Column("beats_mean", "Mask beats the mean", percent),
    Column("beats_shuffled", "Gates beat shuffled gates", percent),
    Column("hardly_matters", "Site hardly matters", percent),
    Column("n", "Cells", whole),
)

# Column: label, colour, shape.
LINES = {
    "kl": ("Soft mask", charts.BLUE, "circle"),
    "kl_hard": ("0/1 mask", charts.SKY, "square"),
    "kl_full": ("All gates open", charts.GREEN, "triangle-up"),
    "kl_centred": ("Fitted gates, centred", charts.BLUE, "circle"),
    "kl_shuffled": ("Shuffled gates, centred", charts.ORANGE, "square"),
    "kl_mean": ("Mean activation", charts.INK, "triangle-down"),
    "kl_zero": ("Zero", charts.PINK, "diamond"),
}

COMPARISONS = (
    (
        "The site",
        ["kl", "kl_full", "kl_mean"],
        "The shaded gap lies between keeping every concept and keeping none. Where it is thin, the "
        "dictionary holds little that the model needs.",
    ),
    (
        "Shuffled gates",
        ["kl_centred", "kl_shuffled", "kl_mean"],
        "In both masks a closed gate keeps its concept's mean. If fitted gates do no better than shuffled "
        "ones, it did not matter which concepts were chosen.",
    ),
    (
        "Rounding and zero",
        ["kl", "kl_hard", "kl_mean", "kl_zero"],
        "The 0/1 mask rounds each gate. Zero removes the site's mean as well as its variation.",
    ),
)


def build(scope: StudyScope) -> list[Part]:
    masks, summary = scope.query(MASKS), scope.query(SUMMARY)
    caption = (
        "The last three shares are of cells. A site hardly matters if its mean activation, which keeps no "
        "concept, costs a KL under 1% of the model's entropy."
    )
    return [
        *_finding(summary, scope.pooled()),
        figure(masks),
        Table("Controls by objective", summary, COLUMNS, caption),
    ]


def figure(masks: Result) -> Figure:
    views = [_lines(masks, *comparison) for comparison in COMPARISONS]
    return Figure("Masks beside their controls", masks, views, pick=["model", "method", "objective"])


def _finding(summary: Result, methods: list[str]) -> list[Finding]:
    return [
        Finding(
            percent(row["kl_recovered"]),
            f"of a site's effect is what the median {row['objective']} mask recovers. The site hardly "
            f"matters (under 1% of the model's entropy) in {percent(row['hardly_matters'])} of these cells.",
            f"Against the mean activation, over {count(row['defined'], 'cell')} of {', '.join(methods)}",
            summary,
        )
        for row in summary.rows[:1]
        if row["defined"]
    ]


def _lines(masks: Result, name: str, columns: list[str], caption: str) -> View:
    log = Log.over(masks, *columns)
    labels, colours, shapes = zip(*(LINES[column] for column in columns), strict=True)
    styles = charts.series("line", labels, colours, shapes)
    site = alt.Chart().encode(x=charts.checkpoints(masks, width=charts.layer_width(masks)))
    folded = (
        site.transform_calculate(**log.lift(**dict(zip(labels, columns, strict=True))))
        .transform_fold(list(labels), as_=["line", "y"])
        .encode(y=alt.Y(**log.position("y", "KL (nats)")))
    )
    tooltip = charts.tips("checkpoint", "layer", *(Measure(column, LINES[column][0]) for column in LINES))
    layers = [
        folded.mark_line(strokeWidth=1.8).encode(color=styles["color"]),
        folded.mark_point(filled=True, size=42, opacity=1).encode(tooltip=tooltip, **styles),
    ]
    if "kl_full" in columns:
        gap = site.transform_calculate(**log.lift(y="kl_full", y2="kl_mean")).mark_area(
            color=charts.PALE, opacity=0.6
        )
        layers.insert(0, gap.encode(y=alt.Y(**log.position("y", "KL (nats)")), y2=alt.Y2("y2")))
    return View(
        charts.by_layer(alt.layer(*layers), masks, height=150),
        f"{caption} Means over the seeds that are done. Transfer is measured in the last checkpoint.{log.note}",
        {"against": name},
    )


SECTION = Section(
    "Controls",
    "Does the site matter at all?",
    "A low KL means something only if it lies well below that of the site's mean activation, which keeps "
    "no concept; where the mean itself costs little, any mask looks good.",
    build,
)
