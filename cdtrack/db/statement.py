from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa


def execute(engine: sa.Engine, statement: str | sa.Executable, /, **parameters: Any) -> Sequence[sa.Row]:
    """One statement that commits by itself, so that no transaction is ever left open."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        result = connection.execute(
            sa.text(statement) if isinstance(statement, str) else statement, parameters
        )
        return result.all() if result.returns_rows else []
