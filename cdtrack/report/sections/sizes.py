"""The ceiling and the concepts that a mask keeps, as K grows."""

from dataclasses import replace

import altair as alt

from cdtrack.domain import axes
from cdtrack.report import charts, site_charts
from cdtrack.report.parts import Figure, Part, Section, View
from cdtrack.report.snapshot import StudyScope


def build(scope: StudyScope) -> list[Part]:
    cells = site_charts.cells(scope)
    cells = replace(cells, rows=[row for row in cells.rows if row["swept_k"]])
    x = alt.X(
        "K:Q", title="K, the number of concepts", scale=alt.Scale(type="log", base=2, nice=False, padding=14)
    )
    x = charts.changed(x, axis=alt.Axis(values=sorted(cells.distinct("K")), format="d"))
    measures = charts.CEILING, charts.RECOVERED, site_charts.SELECTED
    chart, notes = site_charts.side_by_side(cells, x, measures, {"color": charts.depth()}, margin=75)
    caption = "Each line is a layer." + site_charts.over_seeds(cells) + notes
    place = [axis.key for axis in axes.OF_PLACE]
    pick = ["on", "model", *site_charts.varied(cells, *place, "checkpoint", "method", "objective", "penalty")]
    return [
        *site_charts.notes(scope, cells, swept=True),
        Figure("The ceiling, the mask and its size, as K grows", cells, [View(chart, caption)], pick),
    ]


SECTION = Section(
    "K",
    "How many concepts does a site need?",
    "K is large enough where the ceiling, which is what all gates open keep of a site's effect, nears 100%. Where the number selected stops "
    "growing with K, the mask has all that it wants at this penalty. Occupancy is a share of K, so compare the numbers here, and not occupancies.",
    build,
    per_penalty=False,
)
