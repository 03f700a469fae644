"""The changes of a study that make all its results other ones, and so need `--replace`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pydantic

from cdtrack.db import studies
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.home import login_name
from cdtrack.domain.plan import EarlierBudget, EarlierModel, Sample
from cdtrack.study import spec
from cdtrack.study.tasks.plan import LoadedTask


def carried_over(
    earlier: studies.Earlier | None,
    study: spec.Study,
    sample: Sample,
    tasks: Sequence[LoadedTask],
    replace: bool,
) -> list[EarlierModel]:
    """The study's earlier models, without the budgets whose text has changed."""
    if earlier is None:
        return []
    changed_data = _data_changes(earlier, study, sample)
    now = {task.spec.name: task.planned.content for task in tasks}
    stale: list[str | None] = [name for name in now if earlier.tasks.get(name, now[name]) != now[name]]
    if not replace:
        of_tasks = [
            f"the task {name} has other rows, or other `bos`, `tokens`, `splits`, `fit_on`, `chat` or `token_ids`"
            for name in stale
        ]
        _refuse_changes(earlier, study, changed_data + of_tasks)

    def holds(task: str | None, budget: EarlierBudget) -> bool:
        is_of_text = task is None or (budget.input is not None and budget.input.reading is None)
        return task not in stale and not (changed_data and is_of_text)

    return [
        dataclasses.replace(
            model, budgets={key: budget for key, budget in model.budgets.items() if holds(key.task, budget)}
        )
        for model in earlier.models
    ]


def _changes(table: str, before: dict[str, Any], given: pydantic.BaseModel) -> list[str]:
    """A key that the study's release did not have was at its default."""
    old = {key: field.default for key, field in type(given).model_fields.items()} | before[table]
    now = given.model_dump(exclude={"sources"})
    return [f"{table}.{key} was {old[key]}, and is now {new}" for key, new in now.items() if old[key] != new]


def _data_changes(earlier: studies.Earlier, study: spec.Study, sample: Sample) -> list[str]:
    if not (study.data and earlier.sources):
        # Text that comes or goes is a change of the grid, as a task is.
        return []
    changes = _changes("data", earlier.definition, study.data)
    if len(earlier.sources) != len(sample.sources):
        return [*changes, f"it had {len(earlier.sources)} sources, and now has {len(sample.sources)}"]
    return changes + [
        f"data.sources[{index}] ({source.label}) holds other text"
        for index, source in enumerate(study.data.sources)
        if earlier.sources[index] != sample.sources[index]
    ]


def _refuse_changes(earlier: studies.Earlier, study: spec.Study, changed_data: list[str]) -> None:
    changes = changed_data + _changes("mask", earlier.definition, study.mask)
    if earlier.owner != login_name() or not earlier.same_role:
        changes.insert(0, f"it belongs to {earlier.owner} (database role {earlier.owner_role})")
    if changes:
        listed = "".join(f"\n  - {change}" for change in changes)
        raise CdtrackError(
            f"A study called {study.name!r} exists, and:{listed}\n"
            "Choose another name, rename that study with `cdtrack rename`, or pass --replace. No result is deleted."
        )
