"""The report's sections, in reading order. A new one is a file here and an entry below."""

from collections.abc import Callable, Hashable
from importlib import import_module

from cdtrack.domain import axes
from cdtrack.domain.cells import BEHAVIOUR, CIRCUIT, CONCEPTS
from cdtrack.report import overview
from cdtrack.report.parts import Section
from cdtrack.report.snapshot import LabelledCondition, StudyScope


def _section(name: str) -> Section:
    return import_module(f"{__name__}.{name}").SECTION


# Those of plain text, which see one condition at a time: the paper's results, and then what is folded.
_ORDER = (
    "answer", "occupancy", "controls", "trajectories", "methods", "transfer", "passages",
    "heat_maps", "frontiers", "onset", "lineage", "uncertainty", "gates", "fisher", "diagnostics", "paper",
)  # fmt: skip

SECTIONS: tuple[Section, ...] = tuple(map(_section, _ORDER))


def leading(study: StudyScope) -> list[Section]:
    """These see the whole study at once."""
    return list(_leading(study))


def arranged(study: StudyScope) -> dict[Section, list[str]]:
    """The page's sections, each with the topics under which it shows. A topic is a task, or plain text."""
    of_text = SECTIONS if axes.PLAIN_TEXT in study.topics() else ()
    sections = {section: [axes.PLAIN_TEXT] for section in of_text if section.name == "answer"}
    sections |= {section: topics for section, topics in _leading(study).items() if topics}
    return sections | {section: [axes.PLAIN_TEXT] for section in of_text}


def _leading(study: StudyScope) -> dict[Section, list[str]]:
    tasks, kinds = study.tasks(), study.kinds()
    # A search adds its cells of concepts last, and an open dashboard must have a place for them by then.
    if any(study.query(overview.SEARCHES).values("seeks_concepts")):
        kinds = [*kinds, CONCEPTS]
    grids = [scope.condition for scope in study.conditions() if not scope.condition.is_searched]

    def varying(key: Callable[[LabelledCondition], Hashable]) -> list[str]:
        return [
            topic
            for topic in study.topics()
            if len({key(grid) for grid in grids if (grid.task or axes.PLAIN_TEXT) == topic} - {None}) > 1
        ]

    topics = {
        "when": tasks,
        "where": tasks if {CIRCUIT, CONCEPTS} & set(kinds) else [],
        "what": tasks if CONCEPTS in kinds else [],
        "how_sure": tasks,
        "sites": varying(lambda grid: tuple(grid.values[axis.key] for axis in axes.OF_PLACE)),
        "sizes": varying(lambda grid: grid.values[axes.K.key]),
    }
    # The page leaves out a suite of one task, which `db.plot` still draws.
    suite = {_section("suite"): tasks if len(tasks) > 1 else []} if BEHAVIOUR in kinds else {}
    return suite | {_section(name): shown for name, shown in topics.items() if shown}
