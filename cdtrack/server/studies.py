"""The list of studies, and a study's findings section by section."""

from collections.abc import Hashable
from typing import Any

import sqlalchemy as sa

from cdtrack.db.statement import execute
from cdtrack.db.status import status
from cdtrack.domain.thresholds import Thresholds
from cdtrack.report import overview
from cdtrack.report.layout import Panel
from cdtrack.report.plots import usual_penalty
from cdtrack.report.sections import SECTIONS, arranged, leading
from cdtrack.report.snapshot import StudyScope, snapshot
from cdtrack.server.address import BadAddress

PROGRESS, BASIS = "progress", "basis"


def fleet(database: sa.Engine) -> dict[str, Any]:
    return {"status": status(database, of_results=False)}


def fingerprint(database: sa.Engine, study: str) -> Hashable:
    """It changes with the study's grid, the state of its cells, and what workers add to dictionaries afterwards."""
    return tuple(
        execute(
            database,
            """SELECT sum(hashtext(concat_ws(' ', cell_id, series_id, checkpoint, state, attempts))),
                      (SELECT count(*) FROM cdtrack.matchings), (SELECT count(*) FROM cdtrack.effect_sets),
                      (SELECT count(*) FROM cdtrack.retractions), (SELECT count(stage) FROM cdtrack.searches)
               FROM cdtrack.cell_status WHERE study = :study""",
            study=study,
        )[0]
    )


def outline(database: sa.Engine, study: str) -> dict[str, Any]:
    """All that the page needs before it asks for its sections."""
    with snapshot(database, study) as whole:
        texts = whole.of_text()
        penalties = sorted({scope.penalty or 0.0 for text in texts for scope in text.penalties()})
        return {
            "study": study,
            "topics": whole.topics(),
            "models": overview.models(whole),
            "conditions": [scope.condition for scope in texts],
            "penalties": penalties,
            "usual": usual_penalty(penalties or [0]),
            "leads": leading(whole),
            "sections": arranged(whole),
        }


def part(
    database: sa.Engine, thresholds: Thresholds, study: str, name: str, condition: str, penalty: str
) -> dict[str, Any]:
    """A section, the progress or the basis. A condition or penalty that the study lacks gives way to its usual one, as in the menus."""
    with snapshot(database, study, thresholds) as whole:
        if name == PROGRESS:
            return {"progress": overview.progress(whole)}
        conditions = whole.conditions()
        scope = next(
            (narrowed for narrowed in conditions if str(narrowed.condition.id) == condition), conditions[0]
        )
        if name == BASIS:
            return {"grid": overview.read(_at(scope, penalty))}
        leads = leading(whole)
        if (
            section := next((section for section in (*leads, *SECTIONS) if section.name == name), None)
        ) is None:
            raise BadAddress(f"The study has no section {name!r}.")
        scope = whole if section in leads else _at(scope, penalty) if section.per_penalty else scope
        return {"section": section, "panel": Panel.of(section, scope)}


def _at(scope: StudyScope, penalty: str) -> StudyScope:
    scopes = {str(narrowed.penalty): narrowed for narrowed in scope.penalties()}
    if not scopes:
        return scope
    return scopes.get(penalty) or scopes[str(usual_penalty([*map(float, scopes)]))]
