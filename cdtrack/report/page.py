"""A study's report: one HTML file that needs nothing else."""

from datetime import UTC
from importlib.metadata import version
from pathlib import Path

import sqlalchemy as sa

from cdtrack.domain import files
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.thresholds import DEFAULTS, Thresholds
from cdtrack.report import layout, overview
from cdtrack.report.layout import Panel
from cdtrack.report.parts import Section
from cdtrack.report.sections import arranged, leading
from cdtrack.report.snapshot import StudyScope, snapshot


def write(engine: sa.Engine, study: str, output: Path, thresholds: Thresholds = DEFAULTS) -> None:
    if not output.parent.is_dir():
        raise CdtrackError(f"Cannot write {output}: the folder {output.parent} does not exist.")
    files.replace(output, render(engine, study, thresholds).encode())


def render(engine: sa.Engine, study: str, thresholds: Thresholds = DEFAULTS) -> str:
    with snapshot(engine, study, thresholds) as whole:
        texts, leads = whole.of_text(), leading(whole)
        grids = [overview.read(scope) for scope in _by_penalty(texts)]
        sections = [
            (section, topics, _panels(section, [whole] if section in leads else texts))
            for section, topics in arranged(whole).items()
        ]
        progress, topics, models = overview.progress(whole), whole.topics(), overview.models(whole)
    return (
        layout.templates()
        .get_template("page.html.j2")
        .render(
            study=study,
            taken_at=whole.taken_at.astimezone(UTC),
            version=version("cdtrack"),
            progress=progress,
            topics=topics,
            models=models,
            grids=grids,
            conditions=[scope.condition for scope in texts],
            sections=sections,
            script=layout.script(),
            vega=layout.vega(),
        )
    )


def _panels(section: Section, conditions: list[StudyScope]) -> list[Panel]:
    scopes = _by_penalty(conditions) if section.per_penalty else conditions
    return [Panel.of(section, scope) for scope in scopes]


def _by_penalty(conditions: list[StudyScope]) -> list[StudyScope]:
    return [scope for condition in conditions for scope in condition.penalties() or [condition]]
