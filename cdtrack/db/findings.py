"""A study's findings, for the terminal."""

from collections.abc import Sequence

import sqlalchemy as sa

from cdtrack.db import views
from cdtrack.db.statement import execute
from cdtrack.domain.thresholds import DEFAULTS


def of_study(database: sa.Engine, study: str) -> Sequence[sa.Row]:
    """The rows of the view `findings`, in reading order."""
    views.require_study(database, study)
    query = "SELECT * FROM cdtrack.findings_at(:study, :min_accuracy)"
    return execute(database, query, study=study, min_accuracy=DEFAULTS.min_accuracy)
