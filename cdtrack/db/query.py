"""Users' own SQL, read-only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import psycopg
import sqlalchemy as sa

from cdtrack.errors import CdtrackError, scrub


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[tuple[Any, ...]]


def run(engine: sa.Engine, sql: str, parameters: Mapping[str, Any] | Sequence[Any] | None = None) -> Table:
    """One statement, with `cdtrack` on the search path. Parameters are psycopg's: `%s` or `%(name)s`."""
    with engine.connect() as connection:
        connection.execute(sa.text("SET TRANSACTION READ ONLY"))
        connection.execute(sa.text("SET LOCAL search_path = cdtrack, public"))
        driver = cast(psycopg.Connection, connection.connection.driver_connection)
        try:
            # A pipeline takes single statements only, so "COMMIT; DELETE ..." cannot leave the transaction.
            with driver.pipeline():
                cursor = driver.execute(sql.encode(), parameters)
        except psycopg.errors.ReadOnlySqlTransaction:
            raise CdtrackError(
                "Queries are read-only. To change data, use psql with `cdtrack db url`."
            ) from None
        except psycopg.Error as error:
            raise CdtrackError(f"The query failed: {scrub(str(error))}") from None
        if cursor.description is None:
            raise CdtrackError(
                "That statement gives no rows. Write a query, such as SELECT * FROM cell_results."
            )
        return Table([column.name for column in cursor.description], cursor.fetchall())
