"""From a study file to cells in the queue."""

import getpass
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from cdtrack.db import steering, stores, studies
from cdtrack.errors import CdtrackError
from cdtrack.study import grid, models, passages, spec


@dataclass(frozen=True)
class ModelSummary:
    name: str
    kind: str
    checkpoints: list[str]
    layers: list[int]
    cells: int
    download: int | None  # bytes of weights on the hub; None if it does not say


@dataclass(frozen=True)
class Summary:
    study: str
    models: list[ModelSummary]
    cells: int  # in the grid
    added: int  # of those, new to the database
    done: int
    failed: int
    dropped: int  # no longer in the grid; their results stay in the database


def enqueue(engine: sa.Engine, path: Path, *, dry_run: bool = False, replace: bool = False) -> Summary:
    """All that is slow or can be wrong happens first. Then one transaction writes the study."""
    study = spec.load(path)
    # Before any download or hashing, with what the file alone tells.
    per_site = len(study.methods) * len(study.objectives) * len(study.penalties) * len(study.seeds)
    _limit(path, per_site * sum(len(model.checkpoints or [0]) for model in study.models))
    resolved = [
        models.resolve(model, study.data.tokens, path.absolute().parent, f"{path}: models[{index}]")
        for index, model in enumerate(study.models)
    ]
    _limit(path, sum(grid.size(study, model) for model in resolved))
    sample = passages.sample(study.data, study.seeds)

    with engine.begin() as connection:
        if not dry_run:
            steering.lock(connection)
        earlier = studies.earlier(connection, study.name)
        changed_data = _data_changes(earlier, study, sample) if earlier else []
        if earlier and not replace:
            _refuse_changes(earlier, study, changed_data)
        kept = earlier.models if earlier and not changed_data else {}
        planned = [grid.plan_model(study, model, sample, kept.get(model.spec.name)) for model in resolved]
        cells = [cell for model in planned for cell in grid.cells(study, model)]
        states, dropped = studies.survey(connection, study.name, [cell.identity for cell in cells])
        if not dry_run:
            stores.record_first(connection)
            studies.save(connection, study, getpass.getuser(), sample, planned, cells)
    summaries = [_summarised(study, one.model) for one in planned]
    return Summary(study.name, summaries, len(cells), states[None], states["done"], states["failed"], dropped)


def _limit(path: Path, cells: int) -> None:
    if cells > spec.MOST_CELLS:
        raise CdtrackError(
            f"{path} has {cells:,} cells or more; the limit is {spec.MOST_CELLS:,}. Divide the study."
        )


def _changes(table: str, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    old = before[table]
    return [
        f"{table}.{key} was {old.get(key)}, and is now {new}"
        for key, new in now.items()
        if old.get(key) != new
    ]


def _data_changes(earlier: studies.Earlier, study: spec.Study, sample: passages.Sample) -> list[str]:
    changes = _changes("data", earlier.definition, study.data.model_dump(exclude={"sources"}))
    if len(earlier.sources) != len(sample.sources):
        return [*changes, f"it had {len(earlier.sources)} sources, and now has {len(sample.sources)}"]
    return changes + [
        f"data.sources[{index}] ({source.label}) holds other text"
        for index, source in enumerate(study.data.sources)
        if earlier.sources[index] != sample.sources[index]
    ]


def _refuse_changes(earlier: studies.Earlier, study: spec.Study, changed_data: list[str]) -> None:
    changes = changed_data + _changes("mask", earlier.definition, grid.settings_of(study))
    if earlier.owner != getpass.getuser() or not earlier.same_role:
        changes.insert(0, f"it belongs to {earlier.owner} (database role {earlier.owner_role})")
    if changes:
        listed = "".join(f"\n  - {change}" for change in changes)
        raise CdtrackError(
            f"A study called {study.name!r} exists, and:{listed}\n"
            "Choose another name, or pass --replace. No result is deleted either way."
        )


def _summarised(study: spec.Study, model: models.Model) -> ModelSummary:
    sizes = list({checkpoint.id: checkpoint.download for checkpoint in model.checkpoints}.values())
    labels = [checkpoint.label for checkpoint in model.checkpoints]
    download = None if None in sizes else sum(filter(None, sizes))
    return ModelSummary(
        model.spec.name, model.shape.kind, labels, model.layers, grid.size(study, model), download
    )
