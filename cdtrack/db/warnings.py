"""Reasons to doubt a study's results, as sentences."""

import logging
from collections.abc import Collection

import sqlalchemy as sa

from cdtrack.db import cells

log = logging.getLogger(__name__)

# These are stated wherever results are shown.
SERIOUS = ("retracted", "unchecked", "leak")
_ANY_SERIOUS = """
    SELECT EXISTS (SELECT FROM cdtrack.retractions) OR EXISTS (
        SELECT FROM cdtrack.token_ids LEFT JOIN cdtrack.input_checks USING (input_id)
        WHERE (leaked_test + leaked_calibration = 0) IS NOT true)"""


def of_studies(
    connection: sa.Connection, studies: Collection[str] | None, kinds: Collection[str] | None = None
) -> list[str]:
    """None stands for all."""
    filters = [
        "true",
        *["study = ANY(:studies)"] * (studies is not None),
        *["kind = ANY(:kinds)"] * bool(kinds),
    ]
    rows = connection.execute(
        sa.text(f"""SELECT DISTINCT study, model, task, kind, message FROM cdtrack.study_warnings
                    WHERE {" AND ".join(filters)} ORDER BY 1, 2, 3 NULLS FIRST, 4, 5"""),
        {"studies": list(studies or ()), "kinds": list(kinds or ())},
    )
    return [
        f"In {row.study}, {row.model}{f' on {row.task}' if row.task else ''}: {row.message}" for row in rows
    ]


def log_serious(database: sa.Engine, studies: Collection[str] | None) -> None:
    with database.connect() as connection:
        # Far quicker than the view, and nearly always false.
        if connection.scalar(sa.text(_ANY_SERIOUS)):
            connection.execute(sa.text("SET LOCAL jit = off"))
            for sentence in of_studies(connection, studies, SERIOUS):
                log.warning("%s", sentence)


def log_for_cell(database: sa.Engine, cell_id: int) -> None:
    found = cells.provenance(database, cell_id)
    if found["retracted"]:
        log.warning("Cell %d is among the results that are wrong. %s", cell_id, found["retracted"])
    if leaked := found["leaked_examples"]:
        log.warning("%d of cell %d's test examples are not held out: see study_warnings.", leaked, cell_id)


def log_for_query(database: sa.Engine, sql: str, parameters: Collection[object] = ()) -> None:
    """For the studies that a user's query names or, if it names none, for all."""
    with database.connect() as connection:
        names = connection.scalars(sa.text("SELECT name FROM cdtrack.studies")).all()
    given = {value for value in parameters if isinstance(value, str)}
    named = [name for name in names if name in given or "'" + name.replace("'", "''") + "'" in sql]
    log_serious(database, named or None)
