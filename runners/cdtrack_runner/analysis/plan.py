"""From `analyze`'s arguments to cells, by enqueue's own steps."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Dataset, Model, PlannedCell, PlannedSeries, Sample
from cdtrack.study import enqueue, grid, spec
from cdtrack.study.dictionaries.plan import Methods
from cdtrack.study.models import pinning
from cdtrack.study.tasks.plan import Task
from cdtrack.study.text import passages
from cdtrack_runner.analysis import models

log = logging.getLogger(__name__)

MODEL = "model"
# These say where a model's files are, or mean nothing without a queue.
_NOT_TAKEN = {
    "models",
    "repo",
    "path",
    "checkpoints",
    "tokenizer",
    "weights",
    "dtype",
    "replicate_of",
    "priority",
}
_OF_TASK = {
    "prompt",
    "answer",
    "foil",
    "suffix",
    "good",
    "bad",
    "group",
    "separator",
    "bos",
    "splits",
    "fit_on",
    "rows",
}


@dataclass(frozen=True)
class Plan:
    study: spec.Study
    methods: Methods
    datasets: dict[str, Dataset]
    series: list[PlannedSeries]
    cells: list[PlannedCell]


def make(
    checkpoints: Mapping[str, Any],
    tokenizer: Any,
    texts: Iterable[str] | None,
    task: Any,
    keys: Mapping[str, Any],
) -> Plan:
    for name, given in (("texts", texts), ("task", task)):
        if isinstance(given, os.PathLike | Mapping) or (name == "texts" and isinstance(given, str)):
            other = "sources" if name == "texts" else "tasks"
            raise CdtrackError(
                f"`{name}` is one {type(given).__name__}, but should be a list. For files, there is `{other}`, as in a study."
            )
    study = spec.of_keys(_study_keys(texts is not None, task, keys))
    given, labels = study.models[0], list(checkpoints)
    shapes = {label: models.shape(label, one, given.kind) for label, one in checkpoints.items()}
    shape = shapes[labels[-1]]
    for label in labels:
        pinning.check_shape(shapes[label], shape, label, study.data.tokens if study.data else 0)
    layers = pinning.checked_layers(MODEL, study, given, shape)
    enqueue.limit(spec.UNSAVED, study, len(labels) * len(layers) * len(given.conditions()))
    files = models.tokenizer_files(tokenizer, shape.model_type)
    model = Model(
        MODEL,
        None,
        None,
        given.family,
        None,
        given.largest_k,
        shape,
        layers,
        [*map(models.checkpoint, labels)],
        [files],
        False,
    )
    methods = Methods(spec.UNSAVED, study, log.warning)
    methods.check(model)

    records = None if task is None or isinstance(task, str) else _records(task)
    tasks = [Task(one, study.seeds, records) for one in study.tasks]
    sample = (
        passages.sample(study.data, study.seeds, None if texts is None else _records(texts))
        if study.data
        else Sample({}, [])
    )
    series, _ = grid.ModelPlan(study, model, files, None, (), methods).series(sample, tasks, log.warning)
    by_seed = sample.datasets, *(task.planned.datasets for task in tasks)
    datasets = {one.id: one for held in by_seed for one in held.values()}
    return Plan(study, methods, datasets, series, [cell for one in series for cell in grid.cells(study, one)])


def _records(rows: Any) -> Iterable[Any]:
    """A DataFrame's rows, or the iterable itself."""
    return rows.to_dict("records") if hasattr(rows, "itertuples") else rows


def _study_keys(has_texts: bool, task: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Each key goes to its table."""
    study: dict[str, Any] = {"name": "analysis"}
    tables: dict[str, dict[str, Any]] = {name: dict(keys.get(name) or {}) for name in ("data", "mask")}
    tables |= {"models": {"name": MODEL, "repo": MODEL}, "tasks": {}}
    has_data = has_texts or "sources" in {*keys, *tables["data"]}
    homes = {
        "": set(spec.Study.model_fields) - _NOT_TAKEN,
        "data": set(spec.Data.model_fields) if has_data else set(),
        "mask": set(spec.Mask.model_fields),
        "models": set(spec.Model.model_fields) - _NOT_TAKEN,
        "tasks": {*_OF_TASK, "tokens"} if task is not None else set(),
    }
    for key, value in keys.items():
        home = next((name for name, known in homes.items() if key in known), None)
        if home is None and (key in spec.Data.model_fields or key in _OF_TASK):
            raise CdtrackError(
                f"`{key}` only applies to {'`task`' if key in _OF_TASK else '`texts`; a task has `splits`'}. Remove it."
            )
        if home is None:
            raise CdtrackError(
                f"analyze has no argument {key!r}. {spec.suggestion(key, sorted(set().union(*homes.values())))}"
            )
        if key not in ("data", "mask"):
            (tables[home] if home else study)[key] = value
    if (has_texts and "sources" in tables["data"]) or (task is not None and "tasks" in study):
        raise CdtrackError("Give `texts` or `sources`, and `task` or `tasks`, but not both of a pair.")
    if not has_data and task is None and not study.get("tasks"):
        raise CdtrackError("There is nothing to measure. Give `texts`, a `task`, or both.")
    # As the names of data sets, these only label the rows in messages.
    if has_texts:
        tables["data"]["sources"] = [{"dataset": "texts"}]
    if task is not None:
        study["tasks"] = [
            ({"builtin": task} if isinstance(task, str) else {"name": "task", "dataset": "task"})
            | tables["tasks"]
        ]
    if entries := study.get("dictionaries"):
        study["dictionaries"] = [
            {"model": MODEL, **one} for one in ([entries] if isinstance(entries, Mapping) else entries)
        ]
    return study | {"data": tables["data"] or None, "mask": tables["mask"], "models": [tables["models"]]}
