"""How far other test text, and other seeds, would move the figures."""

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import KL, KL_MEAN, RECOVERED, Log, Measure, Share
from cdtrack.report.parts import Column, Figure, Finding, Note, Part, Section, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count, number, percent, points, whole

CELLS = """
    SELECT model, method, objective, seed, layer, checkpoint, checkpoint_rank, weak_site, against_shuffled, kl_mean,
           kl, kl_low, kl_high, kl_recovered, kl_recovered_low, kl_recovered_high,
           shuffle_gap, shuffle_gap_low, shuffle_gap_high
    FROM cdtrack.cell_uncertainty
    WHERE {scope}
    ORDER BY model, method = 'svd' DESC, method, objective = 'downstream' DESC, objective,
             layer, checkpoint_rank, seed
"""

SUMMARY = """
    SELECT objective,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY cdtrack.ratio(kl_high - kl_low, 2 * kl)) AS kl_margin,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY (kl_recovered_high - kl_recovered_low) / 2) AS margin,
           avg((against_shuffled = 'better')::int) AS better,
           avg((against_shuffled = 'unclear')::int) AS unclear,
           avg((against_shuffled = 'worse')::int) AS worse,
           avg(weak_site::int) AS weak, count(against_shuffled) AS judged, count(*) AS n
    FROM cdtrack.cell_uncertainty
    WHERE {scope}
    GROUP BY objective
    ORDER BY objective = 'downstream' DESC, objective
"""

SEEDS = """
    SELECT objective,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_sd) AS kl_sd,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_se) AS kl_se,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_recovered_sd) AS kl_recovered_sd,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY soft_occupancy_sd) AS soft_occupancy_sd,
           count(*) AS n
    FROM cdtrack.seed_spread
    WHERE {scope} AND n > 1
    GROUP BY objective
    ORDER BY objective
"""

SUMMARY_COLUMNS = (
    Column("objective", "Objective"),
    Column("kl_margin", "KL, ± share of itself", percent),
    Column("margin", "KL recovered, ± points", points),
    Column("better", "Beats shuffled gates", percent),
    Column("unclear", "No clear gap", percent),
    Column("worse", "Loses to them", percent),
    Column("weak", "At a weak site", percent),
    Column("n", "Cells", whole),
)
SEED_COLUMNS = (
    Column("objective", "Objective"),
    Column("kl_sd", "KL (nats)", number),
    Column("kl_se", "From test text alone", number),
    Column("kl_recovered_sd", "KL recovered (points)", points),
    Column("soft_occupancy_sd", "Soft occupancy (points)", points),
    Column("n", "Groups of seeds", whole),
)

GAP = Measure("shuffle_gap", "Shuffled minus fitted KL (nats)")


def build(scope: StudyScope) -> list[Part]:
    cells, summary, seeds = scope.query(CELLS), scope.query(SUMMARY), scope.query(SEEDS)
    views = [_bars(cells, measure) for measure in (RECOVERED, KL, GAP)]
    parts: list[Part] = [
        *_finding(summary),
        Figure("Intervals over test documents", cells, views, pick=["model", "method", "objective"]),
        Table(
            "Intervals by objective",
            summary,
            SUMMARY_COLUMNS,
            "Median half-widths, then shares of cells. Each interval stands alone: among many cells, a few will "
            "miss zero by chance. A site is weak if the interval of its KL of the mean reaches below 0.001 nats.",
        ),
        Table(
            "Standard deviation over seeds",
            seeds,
            SEED_COLUMNS,
            "Medians over the groups of cells that differ only in seed. A seed changes the text and every fit, "
            "but not the model.",
        ),
    ]
    if cells.rows and not cells.values("kl_low"):
        few = "There are no intervals, since the test split has fewer than 10 documents of like size. The marks are the measured values."
        parts.insert(0, Note(few, cells))
    if cells.rows and not seeds.rows:
        lack = "The spread over seeds needs two finished seeds. Without it, nothing here shows how much another sample of text would change the dictionaries and masks."
        parts.append(Note(lack, seeds))
    return parts


def _finding(summary: Result) -> list[Finding]:
    return [
        Finding(
            percent(row["better"]),
            f"of {row['objective']} masks clearly beat their own gates shuffled, and {percent(row['worse'])} clearly "
            "lose. For the rest, the gap is uncertain or negligible.",
            f"Paired 95% bootstrap intervals, over {count(row['judged'], 'cell')}",
            summary,
        )
        for row in summary.rows[:1]
        if row["judged"]
    ]


def _bars(cells: Result, measure: Measure) -> View:
    ends = {"y": measure.column, "low": f"{measure.column}_low", "high": f"{measure.column}_high"}
    site = alt.Chart().transform_calculate(site="datum.weak_site ? 'Weak site' : 'Site has an effect'")
    if measure == GAP:
        site = site.transform_calculate(**{name: f"datum.{column}" for name, column in ends.items()})
        y, low = (
            alt.Y(f"{name}:Q", title="Shuffled − fitted (nats)", axis=alt.Axis(format="~g", tickCount=4))
            for name in ("y", "low")
        )
        note = " Above zero, it mattered which concepts were chosen. Both masks keep the means of closed concepts, and the interval is paired."
    else:
        scale = (Log if measure == KL else Share).over(cells, *ends.values())
        site = site.transform_calculate(**scale.lift(**ends))
        y, low = (alt.Y(**scale.position(name, measure.title)) for name in ("y", "low"))
        note = scale.note
    styles = charts.series(
        "site", ["Site has an effect", "Weak site"], [charts.BLUE, charts.ORANGE], ["circle", "cross"]
    )
    site = site.encode(
        x=charts.checkpoints(cells, width=charts.layer_width(cells)), xOffset=alt.XOffset("seed:N")
    )
    tooltip = charts.tips(
        "checkpoint", "layer", "seed", measure, *charts.interval(measure), KL_MEAN, "against_shuffled"
    )
    has_bars = bool(cells.values(ends["low"]))
    layers = [
        *[site.mark_rule(strokeWidth=2).encode(y=low, y2=alt.Y2("high"), color=styles["color"])] * has_bars,
        site.mark_point(filled=True, size=26, opacity=1).encode(y=y, tooltip=tooltip, **styles),
    ]
    chart = charts.by_layer(alt.layer(*[charts.rule(0, "y")] * (measure == GAP), *layers), cells, height=180)
    return View(
        chart.resolve_scale(y="independent" if measure == GAP else "shared"),
        f"A point is one cell{', and its bar the 95% bootstrap interval over test documents' * has_bars}.{note}",
        {"measure": "Against shuffled gates" if measure == GAP else measure.title},
    )


SECTION = Section(
    "Uncertainty",
    "How sure are these figures?",
    "A bar shows how far other test documents would move one fitted mask's figure; it leaves out the fit itself and "
    "the training run, and at a weak site KL recovered is a share of next to nothing.",
    build,
    is_folded=True,
)
