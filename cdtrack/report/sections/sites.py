"""The MLP, attention and the residual stream, side by side."""

import altair as alt

from cdtrack.domain import axes
from cdtrack.report import charts, site_charts
from cdtrack.report.charts import CEILING, KL_MEAN, OCCUPANCY, RECOVERED, Measure
from cdtrack.report.parts import Figure, Part, Section, View
from cdtrack.report.snapshot import Result, StudyScope


def build(scope: StudyScope) -> list[Part]:
    cells = site_charts.cells(scope).mapped(lambda row: {"concepts": row["swept_k"] or "the model's own"})
    views = [_by_layer(cells)]
    if cells.most("checkpoint", per="model") > 1:
        views += [_through_training(cells, measure) for measure in (KL_MEAN, CEILING, RECOVERED, OCCUPANCY)]
    others = [axis.key for axis in axes.OF_PLACE if axis is not axes.SITE]
    pick = ["on", "model", *site_charts.varied(cells, *others, "concepts", "method", "objective", "penalty")]
    return [
        *site_charts.notes(scope, cells, swept=False),
        Figure("Each site's effect, and what its concepts keep of it", cells, views, pick),
    ]


def _by_layer(cells: Result) -> View:
    x = alt.X("layer:O", title="Layer", axis=alt.Axis(labelAngle=0))
    measures = KL_MEAN, CEILING, RECOVERED, OCCUPANCY
    chart, notes = site_charts.side_by_side(cells, x, measures, site_charts.by_site(cells), margin=50)
    caption = f"In turn: how much the site matters, how much of that the dictionary and then the mask keep, and the mask's size.{site_charts.over_seeds(cells)}"
    return View(chart, caption + notes, {"show": "By layer"}, pick=["checkpoint"])


def _through_training(cells: Result, measure: Measure) -> View:
    x = charts.checkpoints(cells, width=charts.layer_width(cells))
    chart, note = site_charts.lines(cells, x, measure, site_charts.by_site(cells))
    return View(
        charts.by_layer(chart, cells, height=190),
        "Each line is a site." + site_charts.over_seeds(cells) + note,
        {"show": f"{measure.title.partition(',')[0]} through training"},
    )


SECTION = Section(
    "Sites",
    "Which part of a block matters?",
    "A site is the output of a block's MLP or attention, or the residual stream that leaves the block. Its effect is the KL with its mean "
    "put in its place. The residual stream holds all that came before it, so its effect is large. "
    "The ceiling is the share of the effect that the dictionary keeps with all gates open.",
    build,
    per_penalty=False,
)
