"""Committing a cell's result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from cdtrack.artifacts import Artifact
from cdtrack.db import tables
from cdtrack.db.queue import Cell
from cdtrack.db.statement import execute

MEASURES = tuple(column.name for column in tables.MEASURES)
SCORES = ("gate", "energy", "tau", "omega")


@dataclass(frozen=True)
class Result:
    dictionary_id: int
    target_dictionary_id: int
    engine: str
    parameters: int
    measures: Mapping[str, float | None]
    scores: Mapping[str, Sequence[float]]  # K values under each name of SCORES


_COMMIT = f"""
    WITH own AS (
        UPDATE cdtrack.cells SET state = 'done', lease_ends_at = NULL, error = NULL
        WHERE id = :cell_id AND attempt = :attempt AND state = 'running' RETURNING id, attempt
    ), ended AS (
        UPDATE cdtrack.attempts a SET ended_at = clock_timestamp(), outcome = 'done'
        FROM own WHERE a.cell_id = own.id AND a.attempt = own.attempt
    ), artifact AS (
        INSERT INTO cdtrack.artifacts (run_id, path, sha256) SELECT :run_id, :path, :sha256 FROM own RETURNING id
    ), result AS (
        INSERT INTO cdtrack.results (cell_id, attempt, artifact_id, mlflow_run_id, dictionary_id,
                                     target_dictionary_id, engine, parameters, k, {", ".join(MEASURES)})
        SELECT own.id, own.attempt, artifact.id, :run_id, :dictionary_id,
               :target_dictionary_id, :engine, :parameters, :k, {", ".join(f":{name}" for name in MEASURES)}
        FROM own, artifact
    ), scores AS (
        INSERT INTO cdtrack.concept_scores (cell_id, concept, {", ".join(SCORES)})
        SELECT own.id, place - 1, {", ".join(SCORES)}
        FROM own, unnest({", ".join(f"CAST(:{name} AS float8[])" for name in SCORES)})
             WITH ORDINALITY AS given ({", ".join(SCORES)}, place)
    )
    SELECT id FROM own"""


def commit(engine: sa.Engine, cell: Cell, result: Result, artifact: Artifact) -> bool:
    """Result, concept rows and state, all or nothing. False if the attempt is no longer the worker's own.

    Repeating a commit that succeeded changes nothing, and is true again.
    """
    committed = execute(
        engine,
        _COMMIT,
        cell_id=cell.id,
        attempt=cell.attempt,
        dictionary_id=result.dictionary_id,
        target_dictionary_id=result.target_dictionary_id,
        engine=result.engine,
        parameters=result.parameters,
        k=len(result.scores["gate"]),
        **asdict(artifact),
        **result.measures,
        **result.scores,
    )
    return bool(committed) or run_status(engine, cell.id, cell.attempt, artifact.run_id) == "FINISHED"


def run_status(engine: sa.Engine, cell_id: int, attempt: int, run_id: str) -> str:
    """The status that an attempt's MLflow run should have."""
    return execute(
        engine,
        """SELECT CASE
               WHEN EXISTS (SELECT FROM cdtrack.results WHERE cell_id = :id AND mlflow_run_id = :run_id) THEN 'FINISHED'
               WHEN EXISTS (SELECT FROM cdtrack.cells WHERE id = :id AND attempt = :attempt AND state = 'running')
                   THEN 'RUNNING'
               ELSE 'KILLED' END""",
        id=cell_id,
        attempt=attempt,
        run_id=run_id,
    )[0][0]
