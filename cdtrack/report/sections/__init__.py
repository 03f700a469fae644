"""The report's sections, in reading order. A new one is a file here and an entry below."""

from importlib import import_module

from cdtrack.report.parts import Section

_ORDER = (
    "occupancy", "heat_maps", "trajectories", "controls", "methods", "frontiers", "transfer", "onset",
    "uncertainty", "passages", "lineage", "gates", "fisher", "diagnostics", "paper",
)  # fmt: skip

SECTIONS: tuple[Section, ...] = tuple(import_module(f"{__name__}.{name}").SECTION for name in _ORDER)
# Above them all, in a study that has tasks.
LEAD: Section = import_module(f"{__name__}.behaviour").SECTION
