"""Which way of finding concepts gives the better masks."""

from collections import Counter

import altair as alt

from cdtrack.report import charts
from cdtrack.report.charts import Measure
from cdtrack.report.parts import Column, Figure, Finding, Part, Section, Statement, Table, View
from cdtrack.report.snapshot import Result, StudyScope
from cdtrack.report.words import count, number, percent, whole

DOMINANCE = """
    SELECT objective, method, rate, n
    FROM cdtrack.method_dominance
    WHERE {scope}
    ORDER BY objective, method
"""

MEDIANS = """
    SELECT objective, method, soft_occupancy, kl, kl_recovered, nmse, n
    FROM cdtrack.method_operating_points
    WHERE {scope}
    ORDER BY objective, method
"""

COLUMNS = (
    Column("objective", "Objective"),
    Column("method", "Method"),
    Column("soft_occupancy", "Soft occupancy", percent),
    Column("kl", "KL (nats)", number),
    Column("kl_recovered", "KL recovered", percent),
    Column("nmse", "NMSE", number),
    Column("n", "Cells", whole),
)


def build(scope: StudyScope) -> list[Part]:
    dominance = scope.query(DOMINANCE)
    return [
        *_finding(dominance),
        Figure("Method dominance", dominance, [_bars(dominance)]),
        Table("Medians by method", scope.query(MEDIANS), COLUMNS, folded=bool(dominance.rows)),
    ]


def _finding(dominance: Result) -> list[Part]:
    pairs: Counter[str] = Counter()
    wins: Counter[str] = Counter()
    for row in dominance.rows:
        pairs[row["method"]] += row["n"]
        wins[row["method"]] += round(row["rate"] * row["n"])
    rates = {method: wins[method] / pairs[method] for method in pairs}
    ranked = sorted(rates, key=lambda method: -rates[method])
    if not any(rates.values()):
        return [Statement("", "No method dominates another.", dominance)] * bool(rates)
    best, second = ranked[:2]
    rival = "Level with it is" if rates[best] == rates[second] else "Next is"
    claim = (
        f"of the time, {best} dominates another method: no worse in occupancy or KL, and better "
        f"in one. {rival} {second}, with {percent(rates[second])}."
    )
    basis = f"Over {count(pairs[best], 'matched pair')}, all objectives together"
    return [Finding(percent(rates[best]), claim, basis, dominance)]


def _bars(dominance: Result) -> View:
    rate = Measure("rate", "Pairs won", ".1%")
    row = alt.Chart().encode(
        x=alt.X("rate:Q", title=rate.title, scale=alt.Scale(domain=[0, 1]), axis=charts.PERCENT_AXIS),
        y=alt.Y(
            "method:N",
            sort=charts.order(dominance, "method"),
            title=None,
            axis=alt.Axis(ticks=False, labelPadding=6),
        ),
        tooltip=charts.tips("objective", "method", rate, charts.cases("Pairs")),
    )
    bars = row.mark_bar(height=16).encode(
        color=charts.changed(charts.kind(dominance, "method")["color"], legend=None)
    )
    labels = row.mark_text(align="left", dx=4, color=charts.INK).encode(text=alt.Text("rate:Q", format=".0%"))
    height = 26 * len(dominance.distinct("method"))
    return View(
        charts.by_objective(bars + labels, dominance, height=height, margin=70),
        "Pairs that tie or trade occupancy against KL count for neither method. Any margin wins, so among masks "
        "that keep nearly everything, a hair decides. Frontiers compares methods at equal occupancy.",
    )


SECTION = Section(
    "Methods",
    "Which dictionary serves best?",
    "A method wins a pair when, at the same site and objective, it is no worse than another in both "
    "occupancy and KL, and better in one.",
    build,
)
