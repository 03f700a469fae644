"""The pairs of dictionaries whose concepts are to be matched. As with all shared work, the first commit wins."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from cdtrack.catalogue import METHOD_VERSION
from cdtrack.db import tables as t
from cdtrack.db.statement import execute, insert_family


def missing(engine: sa.Engine, study_id: int | None) -> Sequence[sa.Row]:
    """Each checkpoint goes with the one before it, and with the first as a yardstick.

    Workers that ask together get different orders, and so rarely repeat each other's work.
    """
    return execute(
        engine,
        f"""
        WITH used AS (
            SELECT DISTINCT g.study_id, g.model, g.seed, g.layer, g.method, g.checkpoint_rank, r.dictionary_id AS id
            FROM cdtrack.study_cells g JOIN cdtrack.results r USING (cell_id)
            WHERE g.study_id = coalesce(:study_id, g.study_id)
        ), wanted AS (
            SELECT DISTINCT earlier.id AS earlier_id, later.id AS later_id
            FROM used earlier JOIN used later USING (study_id, model, seed, layer, method)
            WHERE later.checkpoint_rank > 0 AND earlier.checkpoint_rank IN (0, later.checkpoint_rank - 1)
            EXCEPT SELECT earlier_id, later_id FROM cdtrack.matchings
        )
        SELECT earlier_id, later_id FROM wanted
        JOIN cdtrack.dictionaries d ON d.id = later_id
        JOIN cdtrack.inputs i ON i.id = d.input_id AND i.method_version = {METHOD_VERSION}
        ORDER BY random()""",
        study_id=study_id,
    )


def exists(engine: sa.Engine, earlier_id: int, later_id: int) -> bool:
    return bool(execute(engine, sa.select(t.matchings).filter_by(earlier_id=earlier_id, later_id=later_id)))


def add(engine: sa.Engine, earlier_id: int, later_id: int, pairs: Sequence[dict[str, Any]]) -> None:
    key = {"earlier_id": earlier_id, "later_id": later_id}
    insert_family(engine, t.matchings, key, t.matched_concepts, pairs)
