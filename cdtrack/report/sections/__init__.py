"""The report's sections, in reading order. A new one is a file here and an entry below."""

from cdtrack.report.sections import (
    controls,
    diagnostics,
    gates,
    heat_maps,
    methods,
    occupancy,
    paper,
    trajectories,
    transfer,
)

SECTIONS = tuple(
    module.SECTION
    for module in (occupancy, heat_maps, trajectories, controls, methods, transfer, gates, diagnostics, paper)
)
