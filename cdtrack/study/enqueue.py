"""From a study file to cells in the queue."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from cdtrack.db import control, estimates, retractions, searches, stores, studies, study_writing
from cdtrack.domain.catalogue import TRANSFER
from cdtrack.domain.cells import CONCEPTS
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.home import login_name
from cdtrack.domain.plan import (
    EarlierModel,
    Model,
    PlannedCell,
    PlannedSeries,
    PlannedStudy,
    Sample,
)
from cdtrack.study import changes, deleted, grid, leaving, run_history, spec
from cdtrack.study.dictionaries.plan import Methods
from cdtrack.study.dictionaries.upload import require_uploaded, upload
from cdtrack.study.models import order, pinning, untrained
from cdtrack.study.models.checkpoints import Warn
from cdtrack.study.models.snapshots import Incomplete
from cdtrack.study.search.start import Started, start
from cdtrack.study.tasks import plan as task_plans
from cdtrack.study.tasks.bos_trials import runs_to_try
from cdtrack.study.tasks.plan import LoadedTask
from cdtrack.study.tasks.summaries import TaskSummary
from cdtrack.study.text import passages

log = logging.getLogger(__name__)

_MANY_CELLS = 50_000


@dataclass(frozen=True)
class ModelSummary:
    name: str
    kind: str
    checkpoints: list[str]
    layers: list[int]
    cells: int
    done: int
    download: int | None  # bytes of weights on the hub; None if it does not say
    missed: list[str]  # checkpoints that were deleted before a worker read them
    in_use: frozenset[str]  # ids of deleted checkpoints whose cells a worker is running


@dataclass(frozen=True)
class Summary:
    study: str
    models: list[ModelSummary]
    cells: int  # in the grid
    added: int  # of those, new to the database
    done: int
    failed: int
    held: int  # paused or cancelled
    dropped: int  # no longer in the grid; their results stay in the database
    tasks: list[TaskSummary] = field(default_factory=list)  # for each model and task
    # In a dry run, of the cells that are still to run: their time, and the least and the ample memory in bytes.
    estimate: estimates.Estimate | None = None
    memory: tuple[int, int] | None = None
    set_aside: int = 0  # of the dropped cells: the results that the study keeps outside its grid
    study_id: int | None = None  # None in a dry run
    stages: dict[str, str] = field(default_factory=dict)  # of the searches that will add more cells, by model
    # In a dry run: the most cells that those searches could have in all, and their time.
    bound: tuple[int, estimates.Estimate] | None = None
    has_first_defaults: bool = False  # those of 0.3.0 or an earlier release, which first enqueued the study


@dataclass(frozen=True)
class Texts:
    """All that a study's models read."""

    sample: Sample
    tasks: list[LoadedTask]

    @staticmethod
    def of(study: spec.Study) -> "Texts":
        tasks = task_plans.read_all(study)
        return Texts(passages.sample(study.data, study.seeds) if study.data else Sample({}, []), tasks)


@dataclass(frozen=True)
class Following:
    """What a follower knows beyond the study file."""

    live: Collection[str]  # the models that are being trained, which get no transfer cells yet
    study_id: int | None  # None before its first write
    watched: Collection[str]  # the ids of the checkpoints that were on the disk at its last write


def enqueue(
    database: sa.Engine,
    given: Path | Mapping[str, Any],
    *,
    dry_run: bool = False,
    replace: bool = False,
    set_aside: bool = False,
) -> Summary:
    """All that is slow or can be wrong happens first, the quickest checks foremost."""
    path, study = spec.read(given)
    # What the file alone tells, before any request to the hub.
    limit(path, study, sum(len(model.checkpoints or [0]) * len(model.conditions()) for model in study.models))
    with database.connect() as connection:
        known = before.models if (before := studies.earlier(connection, study.name)) else []
    study = with_its_defaults(study, before)
    gone = [run_history.deleted_from_list(entry, known) for entry in study.models]
    readable = study.model_copy(update={"models": list(map(_without, study.models, gone))})
    abandoned = run_history.abandoned_ids(known)
    checked = [
        pinning.find(path, readable, entry, log.warning, abandoned_ids=abandoned) for entry in readable.models
    ]
    limit(path, study, sum(model.sites for model in checked))
    methods, texts = Methods(path, study, log.warning), Texts.of(study)
    pinned = list(map(run_history.with_deleted, [model.pin() for model in checked], study.models, gone))
    return write(
        database,
        study,
        texts,
        methods,
        pinned,
        log.warning,
        dry_run=dry_run,
        replace=replace,
        set_aside=set_aside,
    )


def with_its_defaults(study: spec.Study, before: studies.Earlier | None) -> spec.Study:
    """A study keeps the defaults with which it was first enqueued."""
    return study.with_first_defaults() if before and before.has_first_defaults else study


def _without(entry: spec.ModelEntry, labels: Collection[str]) -> spec.ModelEntry:
    kept = [given for given in entry.checkpoints or () if not (isinstance(given, str) and given in labels)]
    return entry.model_copy(update={"checkpoints": kept}) if labels else entry


def write(
    database: sa.Engine,
    study: spec.Study,
    texts: Texts,
    methods: Methods,
    pinned: Sequence[Model],
    warn: Warn,
    *,
    dry_run: bool = False,
    replace: bool = False,
    set_aside: bool = False,
    following: Following | None = None,
) -> Summary:
    """In one transaction."""
    # Before the lock, which other submitters wait for. What this reads is kept, and its warnings come below.
    for model, task in product(pinned, texts.tasks):
        if len(model.tokenizers) == 1:
            task.read(study, model, model.tokenizers[0], lambda _: None, runs_to_try(model, pinned))
    for model in pinned:
        # Its deleted checkpoints are not known yet.
        methods.check(model, is_growing=model.scanned)
    if not dry_run:
        upload(database, methods.saved)
    live = following.live if following else ()
    with database.begin() as connection:
        if dry_run:
            connection.exec_driver_sql("SET TRANSACTION READ ONLY")
        else:
            control.lock_cells(connection)
            control.lock(connection, study.name)
            require_uploaded(database, methods.saved)
        before = studies.earlier(connection, study.name)
        if following and following.study_id is not None:
            if before is None or before.id != following.study_id:
                raise Incomplete(f"{study.name} has just been renamed or deleted.")
            study = study.model_copy(update={"priority": before.priority})
        known = changes.carried_over(before, study, texts.sample, texts.tasks, replace)
        waited_for = {model.name for model in study.models} - {model.name for model in pinned}
        if unseen := waited_for & {model.name for model in known if model.is_current}:
            # Its disk may only be out of reach for a while.
            raise Incomplete(f"{min(unseen)} has no checkpoint at present, so the study stays as it was.")

        histories, planned, cells, readings, started = [], [], [], [], []
        retracted, former_budgets = retractions.inputs(connection), before.former_budgets if before else []
        has_search = any(study.has_search(model.name) for model in pinned)
        scored = searches.scored_checkpoints(connection, before.id) if before and has_search else set()
        for model in pinned:
            history = run_history.of_model(
                model, _free_for(model, study, known), following.watched if following else (), warn
            )
            histories.append(history)
            controls = untrained.like(history.model.checkpoints, study.controls)
            whole, earlier = dataclasses.replace(history.model, untrained=controls), history.earlier
            order.warn_of_repeats(whole, warn)
            methods.check(whole, is_growing=model.name in live)
            tokenizer = grid.choose_tokenizer(whole, earlier, warn)
            runs = runs_to_try(whole, pinned)
            plan = grid.ModelPlan(
                study, whole, tokenizer, earlier, former_budgets, methods, retracted, runs=runs
            )
            series, read = plan.series(texts.sample, texts.tasks, warn)
            readings += read
            patterns, fixed = [s for s in series if s.is_searched], [s for s in series if not s.is_searched]
            gone = [checkpoint.id for checkpoint in whole.checkpoints if not checkpoint.files]
            never_wanted = searches.passed_over(connection, before.id, gone) if before and gone else ()
            series, own = deleted.settle(
                study, fixed, partial(studies.remains, connection), warn, never_wanted
            )
            own = [cell for cell in own if cell.objective != TRANSFER or cell.model not in live]
            if study.has_search(model.name):
                results = partial(searches.results, connection)
                started.append(start(study, series, patterns, scored, results, model.name in live))
                series += started[-1].series
                # The search has all cells of the whole model.
                own = [*started[-1].cells, *(cell for cell in own if cell.kind == CONCEPTS)]
            planned += series
            cells += own

        if len(cells) > spec.MOST_CELLS:
            raise CdtrackError(
                f"{study.name} has {len(cells):,} cells; the limit is {spec.MOST_CELLS:,}. Divide the study."
            )
        if len(cells) >= _MANY_CELLS:
            log.info(
                "Planned %s cells. Comparing them with the database's%s.",
                f"{len(cells):,}",
                "" if dry_run else ", and writing them",
            )
        departures = before and leaving.departures(connection, before, histories, planned, cells, live)
        if departures and not set_aside:
            departures.require_none_dropped(study.name)
        states, dropped = studies.survey(connection, study.name, cells)
        estimate, memory = _foresee(connection, study.name, planned, cells) if dry_run else (None, None)
        open_searches = [each for each in started if each.search.stage]
        bound = _bound(connection, study.name, open_searches) if dry_run and open_searches else None
        study_id = None
        if not dry_run:
            stores.record_first(connection)
            if departures:
                departures.record(connection)
            described = study.name, login_name(), study.priority, study.model_dump(), study.unpooled_methods
            tasks = [task.planned for task in texts.tasks]
            whole_study = PlannedStudy(
                *described,
                texts.sample,
                planned,
                cells,
                tasks,
                study.has_first_defaults,
                [s.search for s in started],
            )
            study_id = study_writing.save(connection, whole_study, keep_pause=following is not None)

    def count(state: str) -> int:
        return sum(of_model[state] for of_model in states.values())

    models = {series.model.name: series for series in planned}
    return Summary(
        study.name,
        [_summarised(series, states[name]) for name, series in models.items()],
        len(cells),
        added=count("new"),
        done=count("done"),
        failed=count("failed"),
        held=count("held"),
        dropped=dropped,
        tasks=readings,
        estimate=estimate,
        memory=memory,
        set_aside=len(departures.reasons) if departures else 0,
        study_id=study_id,
        stages={each.search.model: str(each.search.stage) for each in open_searches},
        bound=bound,
        has_first_defaults=study.has_first_defaults,
    )


def _free_for(model: Model, study: spec.Study, known: Sequence[EarlierModel]) -> list[EarlierModel]:
    """The earlier models that this one may continue: all but those that stay in the study as they were."""
    others = {(entry.name, entry.repo or entry.path) for entry in study.models if entry.name != model.name}
    return [earlier for earlier in known if (earlier.name, earlier.origin) not in others]


def _foresee(
    connection: sa.Connection, study: str, planned: Sequence[PlannedSeries], cells: Sequence[PlannedCell]
) -> tuple[estimates.Estimate | None, tuple[int, int] | None]:
    ended = studies.ended(connection, cells)
    sizes = {(series.model.name, series.axes): series.sizes for series in planned if series.sizes}
    counts = Counter(
        ((c.model, c.axes), c.layer, c.method, c.objective) for c in cells if c.identity not in ended
    )
    if not counts:
        return None, None
    cost = estimates.total((sizes[series].cost(*place), count) for (series, *place), count in counts.items())
    needed = [sizes[series] for series in {series for series, *_ in counts}]
    memory = max(size.least_memory for size in needed), max(size.ample_memory for size in needed)
    return estimates.of_cost(connection, cost, study), memory


def _bound(
    connection: sa.Connection, study: str, started: Sequence[Started]
) -> tuple[int, estimates.Estimate]:
    most = sum((each.most() for each in started), Counter())
    return most.total(), estimates.of_cost(connection, estimates.total(most.items()), study)


def limit(path: Path, study: spec.Study, sites: int) -> None:
    has_grid = not all(study.searches_sites(model.name) for model in study.models)
    objectives = sum(len(study.objectives_of(task)) for task in study.measured if task is None or has_grid)
    cells = sites * len(study.methods) * objectives * len(study.penalties) * len(study.seeds)
    if cells > spec.MOST_CELLS:
        raise CdtrackError(
            f"{path} has {cells:,} cells or more; the limit is {spec.MOST_CELLS:,}. Divide the study."
        )


def _summarised(planned: PlannedSeries, states: Counter[str]) -> ModelSummary:
    model = planned.model
    parts = [part for checkpoint in model.checkpoints for part in (checkpoint, checkpoint.base) if part]
    sizes = list({part.id: part.download for part in parts}.values())
    return ModelSummary(
        model.name,
        model.shape.kind,
        [checkpoint.label for checkpoint in model.checkpoints],
        model.layers,
        states.total(),
        states["done"],
        None if None in sizes else sum(filter(None, sizes)),
        [checkpoint.label for checkpoint in planned.missed],
        planned.in_use,
    )
