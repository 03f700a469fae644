"""What cells share. A worker stores what it found missing, the first commit wins, and all use the winner's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from cdtrack.artifacts import Artifact
from cdtrack.db import tables as t
from cdtrack.db.statement import execute, insert_family


@dataclass(frozen=True)
class DictionaryKey:
    input_id: str
    checkpoint_id: str
    layer: int
    method: str
    k: int


def row(engine: sa.Engine, table: sa.Table, row_id: Any) -> sa.Row:
    return execute(engine, sa.select(table).where(table.c.id == row_id))[0]


def artifact(engine: sa.Engine, artifact_id: int) -> Artifact:
    found = row(engine, t.artifacts, artifact_id)
    return Artifact(found.run_id, found.path, found.sha256)


def passages(engine: sa.Engine, dataset_id: str, split: str) -> Sequence[sa.Row]:
    return execute(
        engine, sa.select(t.passages).filter_by(dataset_id=dataset_id, split=split).order_by("position")
    )


def tokenizer_files(engine: sa.Engine, tokenizer_id: str) -> dict[str, bytes]:
    return {
        r.name: r.content
        for r in execute(engine, sa.select(t.tokenizer_files).filter_by(tokenizer_id=tokenizer_id))
    }


def locations(engine: sa.Engine, checkpoint_id: str) -> Sequence[sa.Row]:
    """Newest first."""
    found = sa.select(t.checkpoint_locations).filter_by(checkpoint_id=checkpoint_id)
    return execute(engine, found.order_by(t.checkpoint_locations.c.created_at.desc()))


def neighbours(engine: sa.Engine, host: str, folder: str) -> Sequence[sa.Row]:
    """The location and files of the checkpoints that were enqueued from under this folder of that host."""
    place = t.checkpoint_locations.c
    found = sa.select(place.location, t.checkpoints.c.files).join_from(t.checkpoint_locations, t.checkpoints)
    under = place.location.startswith(f"{folder}/", autoescape=True)
    return execute(engine, found.where(place.host == host, under).order_by(place.created_at.desc()))


def token_ids(engine: sa.Engine, input_id: str) -> Artifact | None:
    found = execute(engine, sa.select(t.token_ids).filter_by(input_id=input_id))
    return artifact(engine, found[0].artifact_id) if found else None


def add_token_ids(engine: sa.Engine, input_id: str, file: Artifact) -> None:
    _add(engine, t.token_ids, input_id=input_id, artifact_id=_add_artifact(engine, file))


def site(engine: sa.Engine, input_id: str, checkpoint_id: str, layer: int) -> sa.Row | None:
    found = execute(
        engine, sa.select(t.sites).filter_by(input_id=input_id, checkpoint_id=checkpoint_id, layer=layer)
    )
    return next(iter(found), None)


def add_site(
    engine: sa.Engine, input_id: str, checkpoint_id: str, layer: int, module: str, twonn: float | None
) -> None:
    _add(
        engine,
        t.sites,
        input_id=input_id,
        checkpoint_id=checkpoint_id,
        layer=layer,
        module=module,
        twonn=twonn,
    )


def settle_budget(engine: sa.Engine, budget_id: str, k: int, low: int, high: int) -> int:
    """The K that stands."""
    execute(engine, sa.update(t.budgets).filter_by(id=budget_id, k=None).values(k=k, low=low, high=high))
    return row(engine, t.budgets, budget_id).k


def dictionary(engine: sa.Engine, key: DictionaryKey) -> tuple[int, Artifact] | None:
    file = t.artifacts.c
    query = sa.select(t.dictionaries.c.id, file.run_id, file.path, file.sha256).select_from(t.dictionaries)
    found = execute(engine, query.filter_by(**asdict(key)).join(t.artifacts))
    return (found[0].id, Artifact(*found[0][1:])) if found else None


def add_dictionary(
    engine: sa.Engine,
    key: DictionaryKey,
    quality: Mapping[str, Any],
    file: Artifact,
    strongest: Sequence[Mapping[str, Any]],
) -> None:
    values = {**asdict(key), **quality, "artifact_id": _add_artifact(engine, file)}
    insert_family(engine, t.dictionaries, values, t.concept_passages, strongest)


def note_fingerprint(engine: sa.Engine, checkpoint_id: str, fingerprint: str) -> None:
    execute(
        engine,
        sa.update(t.checkpoints)
        .filter_by(id=checkpoint_id, fingerprint=None)
        .values(fingerprint=fingerprint),
    )


def _add_artifact(engine: sa.Engine, file: Artifact) -> int:
    return execute(engine, insert(t.artifacts).values(**asdict(file)).returning(t.artifacts.c.id))[0].id


def _add(engine: sa.Engine, table: sa.Table, **values: Any) -> None:
    execute(engine, insert(table).values(**values).on_conflict_do_nothing())
