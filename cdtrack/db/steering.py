"""Which cells the studies want, and how much."""

import sqlalchemy as sa

from cdtrack.errors import CdtrackError


def study_id(connection: sa.Connection, name: str) -> int:
    known: dict[str, int] = dict(
        connection.execute(sa.text("SELECT name, id FROM cdtrack.studies ORDER BY name")).all()
    )
    if name not in known:
        others = f"There are: {', '.join(list(known)[:20])}." if known else "Add one with `cdtrack enqueue`."
        raise CdtrackError(f"There is no study called {name!r}. {others}")
    return known[name]


def lock(connection: sa.Connection) -> None:
    """Until the transaction ends, no other changes a study. Workers are not held up."""
    connection.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = '5min'"))
    connection.execute(sa.text("SELECT pg_advisory_xact_lock(hashtext('cdtrack.studies'))"))


def refresh_priorities(connection: sa.Connection, cell_ids: list[int]) -> None:
    """Each cell takes the highest priority among the studies that want it. Call it under `lock`."""
    connection.execute(
        sa.text("""
            WITH wished AS (
                SELECT given.id, max(s.priority) AS priority
                FROM unnest(CAST(:ids AS bigint[])) AS given (id)
                LEFT JOIN cdtrack.study_cells g ON g.cell_id = given.id AND g.steering = 'wanted'
                LEFT JOIN cdtrack.studies s ON s.id = g.study_id
                GROUP BY given.id
            ), changed AS MATERIALIZED (
                -- In the order in which workers lock their cells, so that neither waits for the other forever.
                SELECT c.id, wished.priority FROM cdtrack.cells c JOIN wished USING (id)
                WHERE c.priority IS DISTINCT FROM wished.priority
                ORDER BY c.id FOR NO KEY UPDATE OF c
            )
            UPDATE cdtrack.cells c SET priority = changed.priority FROM changed WHERE c.id = changed.id"""),
        {"ids": cell_ids},
    )
