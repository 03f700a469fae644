"""What cells share. A worker stores what it found missing, the first commit wins, and all use the winner's."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from cdtrack.db import tables as t
from cdtrack.db.statement import execute, insert_family
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.store import Artifact


class Gone(CdtrackError):
    """A row was superseded, or collected as garbage, since it was named."""


@dataclass(frozen=True)
class SiteKey:
    input_id: str
    checkpoint_id: str
    layer: int
    site: str
    positions: str


@dataclass(frozen=True)
class DictionaryKey:
    input_id: str
    checkpoint_id: str
    layer: int
    method: str
    k: int
    site: str
    positions: str

    @property
    def of_site(self) -> SiteKey:
        return SiteKey(self.input_id, self.checkpoint_id, self.layer, self.site, self.positions)


def row(database: sa.Engine, table: sa.Table, row_id: Any) -> sa.Row:
    if not (found := execute(database, sa.select(table).where(table.c.id == row_id))):
        raise Gone(f"The row {row_id} of {table.name} has been deleted.")
    return found[0]


def artifact(database: sa.Engine, artifact_id: int) -> Artifact:
    found = row(database, t.artifacts, artifact_id)
    return Artifact(found.run_id, found.path, found.sha256)


def passages(database: sa.Engine, dataset_id: str, split: str) -> Sequence[sa.Row]:
    return execute(
        database, sa.select(t.passages).filter_by(dataset_id=dataset_id, split=split).order_by("position")
    )


def task_examples(database: sa.Engine, input_id: str, split: str) -> Sequence[sa.Row]:
    """Those that are used, each with its group's number as `document`."""
    return execute(
        database,
        """SELECT e.*, p.document FROM cdtrack.task_examples e
           JOIN cdtrack.inputs i ON i.id = e.input_id
           JOIN cdtrack.passages p ON (p.dataset_id, p.split, p.position) = (i.dataset_id, e.split, e.position)
           WHERE e.input_id = :input_id AND e.split = :split AND left_out IS NULL ORDER BY e.position""",
        input_id=input_id,
        split=split,
    )


def tokenizer_files(database: sa.Engine, tokenizer_id: str) -> dict[str, bytes]:
    return {
        r.name: r.content
        for r in execute(database, sa.select(t.tokenizer_files).filter_by(tokenizer_id=tokenizer_id))
    }


def locations(database: sa.Engine, checkpoint_id: str) -> Sequence[sa.Row]:
    """Newest first."""
    found = sa.select(t.checkpoint_locations).filter_by(checkpoint_id=checkpoint_id)
    return execute(database, found.order_by(t.checkpoint_locations.c.created_at.desc()))


def neighbours(database: sa.Engine, host: str, folder: str) -> Sequence[sa.Row]:
    """The location and files of the checkpoints that were enqueued from under this folder of that host."""
    place = t.checkpoint_locations.c
    found = sa.select(place.location, t.checkpoints.c.files).join_from(t.checkpoint_locations, t.checkpoints)
    under = place.location.startswith(f"{folder}/", autoescape=True)
    return execute(database, found.where(place.host == host, under).order_by(place.created_at.desc()))


def token_ids(database: sa.Engine, input_id: str) -> Artifact | None:
    found = execute(database, sa.select(t.token_ids).filter_by(input_id=input_id))
    return artifact(database, found[0].artifact_id) if found else None


def token_ids_are_as_saved(database: sa.Engine, input_id: str) -> bool:
    return execute(database, sa.select(t.token_ids).filter_by(input_id=input_id))[0].as_saved


def add_token_ids(database: sa.Engine, input_id: str, file: Artifact) -> None:
    _add(database, t.token_ids, input_id=input_id, as_saved=True, artifact_id=add_artifact(database, file))


def site(database: sa.Engine, key: SiteKey) -> sa.Row | None:
    return next(iter(execute(database, sa.select(t.sites).filter_by(**asdict(key)))), None)


def add_site(database: sa.Engine, key: SiteKey, module: str, twonn: float | None) -> None:
    _add(database, t.sites, **asdict(key), module=module, twonn=twonn)


def settle_budget(database: sa.Engine, budget_id: str, k: int, low: int, high: int) -> int:
    """The K that stands."""
    execute(database, sa.update(t.budgets).filter_by(id=budget_id, k=None).values(k=k, low=low, high=high))
    return row(database, t.budgets, budget_id).k


class FoundDictionary(NamedTuple):
    id: int
    artifact_id: int
    file: Artifact


def dictionary(database: sa.Engine, key: DictionaryKey) -> FoundDictionary | None:
    file = t.artifacts.c
    query = sa.select(
        t.dictionaries.c.id, t.dictionaries.c.artifact_id, file.run_id, file.path, file.sha256
    ).select_from(t.dictionaries)
    found = execute(database, query.filter_by(**asdict(key)).join(t.artifacts))
    return FoundDictionary(found[0].id, found[0].artifact_id, Artifact(*found[0][2:])) if found else None


def add_dictionary(
    database: sa.Engine,
    key: DictionaryKey,
    quality: Mapping[str, Any],
    file: Artifact,
    strongest: Sequence[Mapping[str, Any]],
    text_id: int | None = None,
) -> None:
    """`text_id` is the dictionary whose atoms a task's has."""
    values = {**asdict(key), **quality, "text_id": text_id, "artifact_id": add_artifact(database, file)}
    insert_family(database, t.dictionaries, values, t.concept_passages, strongest)


def note_fingerprint(database: sa.Engine, checkpoint_id: str, fingerprint: str) -> None:
    execute(
        database,
        sa.update(t.checkpoints)
        .filter_by(id=checkpoint_id, fingerprint=None)
        .values(fingerprint=fingerprint),
    )


def add_artifact(database: sa.Engine, file: Artifact) -> int:
    return execute(database, insert(t.artifacts).values(**asdict(file)).returning(t.artifacts.c.id))[0].id


def _add(database: sa.Engine, table: sa.Table, **values: Any) -> None:
    execute(database, insert(table).values(**values).on_conflict_do_nothing())
