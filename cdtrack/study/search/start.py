"""`enqueue`'s part in the search: its plan, and the cells that it has reached."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cdtrack.domain.catalogue import ALL, TRANSFER
from cdtrack.domain.cells import BEHAVIOUR, CIRCUIT, CONCEPTS
from cdtrack.domain.cost import Cost
from cdtrack.domain.plan import Budget, Checkpoint, PlannedCell, PlannedMethod, PlannedSearch, PlannedSeries
from cdtrack.study import spec
from cdtrack.study.search import concepts
from cdtrack.study.search.circuits import MOST_CIRCUITS
from cdtrack.study.search.plan import SearchedMethod, SearchedTask, SearchPlan
from cdtrack.study.search.replay import replay
from cdtrack.study.search.rounds import Results


@dataclass(frozen=True)
class Started:
    search: PlannedSearch
    series: list[PlannedSeries]  # of concepts, as far as they are chosen
    cells: list[PlannedCell]  # those of the whole model too
    # Counts the most cells of each cost that the search could come to. Only a dry run asks.
    most: Callable[[], Counter[Cost]]


def start(
    study: spec.Study,
    series: Sequence[PlannedSeries],
    patterns: Sequence[PlannedSeries],
    scored_ids: Collection[str],
    results: Results,
    is_live: bool,
) -> Started:
    """`series` are one model's. Each of the `patterns` is a task's series of concepts at some site."""
    plan = _plan(study, series, patterns, scored_ids)
    rounds = replay(plan, results, is_live)
    pattern_of = {pattern.axes.condition.task: pattern for pattern in patterns}
    chosen = [
        replace(
            pattern_of[axes.condition.task],
            model=series[0].model,
            axes=axes,
            budget=Budget(k=choice.k),
            settings=choice.settings,
            methods=tuple(
                PlannedMethod(m.name, 0, Budget(k=m.k or choice.k), {None: m.id}) for m in plan.methods
            ),
            sizes=choice.sizes,
            is_searched=True,
        )
        for axes, choice in rounds.series.items()
    ]
    has_circuits = any(task.circuit_input for task in plan.tasks)
    stage = CIRCUIT if is_live and has_circuits else rounds.stage
    awaited = list(rounds.awaited) if rounds.awaited else None
    search = PlannedSearch(plan.model, plan.as_json(), stage, awaited, list(patterns))
    return Started(search, chosen, list(rounds.cells.values()), partial(_most, plan, series))


def _plan(
    study: spec.Study,
    series: Sequence[PlannedSeries],
    patterns: Sequence[PlannedSeries],
    scored_ids: Collection[str],
) -> SearchPlan:
    model, in_use = series[0].model, series[0].in_use
    of_whole_model = [planned for planned in series if planned.kind != CONCEPTS]
    inputs = {
        (each.axes.condition.task, each.kind): next(iter(each.inputs.values())).id for each in of_whole_model
    }
    readings = {str(each.axes.condition.task): each.reading for each in of_whole_model if each.reading}
    tasks = {
        name: SearchedTask(
            name,
            next(iter(reading.examples)).foil is not None,
            inputs.get((name, BEHAVIOUR)),
            inputs.get((name, CIRCUIT)),
        )
        for name, reading in readings.items()
    }
    for pattern in patterns:
        name = str(pattern.axes.condition.task)
        tasks[name] = replace(
            tasks[name],
            concept_inputs={seed: given.id for seed, given in pattern.inputs.items()},
            sizes=pattern.sizes and replace(pattern.sizes, layers=1, objectives=study.task_objectives),
            train_rows=pattern.train_rows,
        )
    methods = {
        method.name: SearchedMethod(
            method.name, method.ids[None], None if method.budget == pattern.budget else method.budget.k
        )
        for pattern in patterns[:1]
        for method in pattern.methods
    }
    return SearchPlan(
        model.name,
        series[0].axes.dtype,
        list(map(_named, model.checkpoints)),
        list(map(_named, model.untrained)),
        deleted=[rank for rank, c in enumerate(model.checkpoints) if not c.files and c.id not in in_use],
        scored=[rank for rank, c in enumerate(model.checkpoints) if c.id in scored_ids],
        chooses_checkpoints=study.chooses_checkpoints(model.name),
        tasks=list(tasks.values()),
        circuit_settings=next((planned.settings for planned in series if planned.kind == CIRCUIT), {}),
        mask_settings=study.mask_settings,
        methods=[methods[name] for name in study.searched_methods if name in methods],
        objectives=study.task_objectives,
        k=model.concepts,
        penalties=study.penalties if "penalties" in study.model_fields_set else None,
        width=model.shape.width,
        head_width=model.shape.head_width,
    )


def _named(checkpoint: Checkpoint) -> Checkpoint:
    """Without its files and its place, which no choice depends on."""
    return Checkpoint(
        checkpoint.label, checkpoint.step, checkpoint.id, "", untrained_seed=checkpoint.untrained_seed
    )


def _most(plan: SearchPlan, series: Sequence[PlannedSeries]) -> Counter[Cost]:
    """As if the curve needed every checkpoint, and each component the largest K at all positions."""
    everywhere = len(plan.checkpoints)
    chosen = min(everywhere, MOST_CIRCUITS + len(plan.deleted)) if plan.chooses_checkpoints else everywhere
    most: Counter[Cost] = Counter()
    for planned in series:
        if planned.sizes and planned.kind != CONCEPTS:
            # Beside its own circuit, a checkpoint has that of the last checkpoint, or else those of train's halves.
            most[planned.sizes.cost(None, None, None)] += (
                everywhere if planned.kind == BEHAVIOUR else 2 * chosen
            )
    for task in plan.tasks:
        if not task.sizes:
            continue
        ks, penalties = concepts.k_choices(plan, task, False, ALL), len(plan.penalties or [None])
        trials = len(ks) * len(plan.penalties or concepts.PENALTIES[:2]) + len(concepts.PENALTIES[2:])
        for method in plan.methods:
            methods = {method.name: (method.k or ks[-1], task.sizes.methods[method.name][1])}
            sizes = replace(task.sizes, all_positions=True, methods=methods)
            for objective in plan.objectives:
                sources = chosen + len(plan.untrained) * (objective == TRANSFER)
                count = sources * penalties * len(task.concept_inputs) + trials * (
                    objective == plan.objectives[0]
                )
                most[sizes.cost(0, method.name, objective)] += concepts.COMPONENTS * count
    return most
