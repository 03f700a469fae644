"""From `analyze`'s arguments to cells, by enqueue's own steps."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

from cdtrack.domain.cells import CONCEPTS, CellDefinition
from cdtrack.domain.errors import CdtrackError, suggestion
from cdtrack.domain.plan import Dataset, Model, PlannedCell, PlannedSeries, Sample
from cdtrack.study import enqueue, grid, spec
from cdtrack.study.dictionaries.plan import Methods
from cdtrack.study.models import pinning
from cdtrack.study.tasks import plan as task_plans
from cdtrack.study.tasks.bos_trials import Run
from cdtrack.study.text import passages
from cdtrack_runner.analysis import models

log = logging.getLogger(__name__)

MODEL = "model"
# Keys of a study that `analyze` does not take: they say where a model's files are, or mean nothing without a queue.
_NOT_TAKEN = {
    "models",
    "repo",
    "path",
    "checkpoints",
    "tokenizer",
    "weights",
    "base",
    "adapter",
    "dtype",
    "replicate_of",
    "priority",
    "search",
    "controls",
}
# The keys of `[[tasks]]` that it takes.
_TASK_KEYS = {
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
    "counterfactual",
    "ablation",
    "split_by",
    "chat",
    "token_ids",
}


@dataclass(frozen=True)
class Plan:
    study: spec.Study
    methods: Methods
    datasets: dict[str, Dataset]
    series: list[PlannedSeries]
    cells: list[PlannedCell]

    @cached_property
    def cell_ids(self) -> dict[str, int]:
        """From 1, those of concepts first, by identity. Two planned cells that differ only in their names are one cell."""
        identities = dict.fromkeys(
            cell.identity for cell in sorted(self.cells, key=lambda cell: cell.kind != CONCEPTS)
        )
        return {identity: number for number, identity in enumerate(identities, 1)}

    def groups(self) -> list[list[CellDefinition]]:
        """The cells that a worker would claim together, in the queue's order."""
        settings = {series.axes: series.settings for series in self.series}
        groups: dict[str, dict[str, CellDefinition]] = defaultdict(dict)
        for cell in self.cells:
            columns: dict[str, Any] = cell._asdict()
            columns |= {"id": self.cell_ids[cell.identity], "method": cell.method_id}
            columns["settings"] = settings[cell.axes] | (cell.own_settings or {})
            groups[cell.group_key][cell.identity] = CellDefinition(
                **{part.name: columns[part.name] for part in fields(CellDefinition)}
            )
        return [list(group.values()) for group in groups.values()]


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
    entry, labels = study.models[0], list(checkpoints)
    shapes = {label: models.shape(label, checkpoint, entry.kind) for label, checkpoint in checkpoints.items()}
    shape = shapes[labels[-1]]
    for label in labels:
        pinning.check_shape(shapes[label], shape, label, study.data.tokens if study.data else 0)
    layers = pinning.checked_layers(MODEL, study, entry, shape)
    enqueue.limit(spec.UNSAVED, study, len(labels) * entry.count_sites(layers))
    files = models.tokenizer_files(tokenizer, shape.model_type)
    model = Model(
        MODEL,
        None,
        None,
        entry.family,
        None,
        entry.largest_k,
        shape,
        layers,
        [*map(models.checkpoint, labels)],
        [files],
        False,
        heads=entry.head_layers,
    )
    methods = Methods(spec.UNSAVED, study, log.warning)
    methods.check(model)

    records = None if task is None or isinstance(task, str) else _records(task)
    tasks = task_plans.read_all(study, records)
    sample = (
        passages.sample(study.data, study.seeds, None if texts is None else _records(texts))
        if study.data
        else Sample({}, [])
    )
    run = Run(model, partial(models.score_sentences, checkpoints[labels[-1]]))
    series, _ = grid.ModelPlan(study, model, files, None, (), methods, runs=[run]).series(
        sample, tasks, log.warning
    )
    datasets = {
        dataset.id: dataset
        for by_seed in (sample.datasets, *(task.planned.datasets for task in tasks))
        for dataset in by_seed.values()
    } | {task.planned.of_curve.id: task.planned.of_curve for task in tasks}
    # An analysis has no table of overlaps, and so needs no fits to halves of train.
    cells = [cell for planned in series for cell in grid.cells(study, planned)]
    return Plan(study, methods, datasets, series, cells)


def _records(rows: Any) -> Iterable[Any]:
    """A DataFrame's rows, or the iterable itself."""
    return rows.to_dict("records") if hasattr(rows, "itertuples") else rows


def _study_keys(has_texts: bool, task: Any, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a study file. `analyze` takes them side by side, and here each goes to the table that it belongs in."""
    study: dict[str, Any] = {"name": "analysis"}
    tables: dict[str, dict[str, Any]] = {name: dict(keys.get(name) or {}) for name in ("data", "mask")}
    tables |= {"models": {"name": MODEL, "repo": MODEL}, "tasks": {}}
    # With its layers named, a model gets a grid. A search needs the queue.
    tables["models"]["layers"] = spec.ModelEntry.model_fields["layers"].default
    has_data = has_texts or "sources" in {*keys, *tables["data"]}
    keys_of_table = {
        "": set(spec.Study.model_fields) - _NOT_TAKEN,
        "data": set(spec.Data.model_fields) if has_data else set(),
        "mask": set(spec.MaskOptions.model_fields),
        "models": set(spec.ModelEntry.model_fields) - _NOT_TAKEN,
        "tasks": {*_TASK_KEYS, "tokens"} if task is not None else set(),
    }
    for key, value in keys.items():
        table = next((name for name, known in keys_of_table.items() if key in known), None)
        if table is None and (key in spec.Data.model_fields or key in _TASK_KEYS):
            raise CdtrackError(
                f"`{key}` only applies to {'`task`' if key in _TASK_KEYS else '`texts`; a task has `splits`'}. Remove it."
            )
        if table is None:
            raise CdtrackError(
                f"analyze has no argument {key!r}. {suggestion(key, sorted(set().union(*keys_of_table.values())))}"
            )
        if key not in ("data", "mask"):
            (tables[table] if table else study)[key] = value
    if (has_texts and "sources" in tables["data"]) or (task is not None and "tasks" in study):
        raise CdtrackError("Give `texts` or `sources`, and `task` or `tasks`, but not both of a pair.")
    if not has_data and task is None and not study.get("tasks"):
        raise CdtrackError("There is nothing to measure. Give `texts`, a `task`, or both.")
    # The rows come from memory. "texts" and "task" are only what messages call them, and no data set is fetched.
    if has_texts:
        tables["data"]["sources"] = [{"dataset": "texts"}]
    if task is not None:
        study["tasks"] = [
            ({"builtin": task} if isinstance(task, str) else {"name": "task", "dataset": "task"})
            | tables["tasks"]
        ]
    if entries := study.get("dictionaries"):
        study["dictionaries"] = [
            {"model": MODEL, **entry} for entry in ([entries] if isinstance(entries, Mapping) else entries)
        ]
    return study | {"data": tables["data"] or None, "mask": tables["mask"], "models": [tables["models"]]}
