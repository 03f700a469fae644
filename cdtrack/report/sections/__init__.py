"""The report's sections, in reading order. A new one is a file here and an entry below."""

from collections.abc import Sequence
from importlib import import_module

from cdtrack.report.parts import Section
from cdtrack.report.snapshot import Condition

_ORDER = (
    "occupancy", "heat_maps", "trajectories", "controls", "methods", "frontiers", "transfer", "onset",
    "uncertainty", "passages", "lineage", "gates", "fisher", "diagnostics", "paper",
)  # fmt: skip

SECTIONS: tuple[Section, ...] = tuple(import_module(f"{__name__}.{name}").SECTION for name in _ORDER)


def leading(conditions: Sequence[Condition]) -> list[Section]:
    """These stand above the others, and see all conditions at once."""
    applies = {
        "behaviour": any(one.task for one in conditions),
        "sites": len({(one.site, one.positions) for one in conditions}) > 1,
        "sizes": len({one.k for one in conditions if one.k}) > 1,
    }
    return [import_module(f"{__name__}.{name}").SECTION for name in applies if applies[name]]
