"""The third stage: the concepts of the components that matter most in the last checkpoint."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from cdtrack.domain import catalogue
from cdtrack.domain.catalogue import ALL, HEAD, TRANSFER
from cdtrack.domain.cells import CONCEPTS
from cdtrack.domain.plan import Axes, Budget, Checkpoint, Condition, PlannedCell, PlannedMethod
from cdtrack.study.search import ranks
from cdtrack.study.search.circuits import MOST_CIRCUITS, Circuit, half_way_gaps
from cdtrack.study.search.plan import SearchedMethod, SearchedTask, SearchPlan
from cdtrack.study.search.rounds import LEAST_EFFECT, ChosenSeries, Rounds
from cdtrack.study.series_cells import SeriesCells
from cdtrack.study.spec.limits import MOST_CONCEPTS

COMPONENTS = 3
# A component's effect must be this share of clean-less-empty. It is taken at the target if that has this share of it.
_LEAST_SHARE, _SHARE_AT_TARGET = 0.05, 2 / 3
# If the empty circuit keeps this share of the clean score, the embeddings are enough.
_ENOUGH = 0.8
# K starts at this, or at a sixteenth of the site's rank. It doubles until all gates open have this faithfulness.
_FIRST_K, _CEILING = 8, 0.9
# The penalties are tried in this order, until a mask's faithfulness is within this of that with all gates open.
PENALTIES, _FAITHFUL_WITHIN = (0.03, 0.003, 0.0003, 0.00003), 0.1
# Concepts are first sought at this many of the checkpoints that have a circuit.
_FIRST_CHECKPOINTS = 8

Component = Mapping[str, Any]


def main_components(circuit: Circuit, has_foil: bool) -> list[Component]:
    """The circuit's few largest, by their total or their direct effect."""
    clean, empty = circuit["clean"], circuit["empty"]
    # A log-probability has no zero to take a share from, so without foils it is the share of the probability.
    if not circuit["is_fitted"] or empty >= (_ENOUGH * clean if has_foil else clean + math.log(_ENOUGH)):
        return []

    def size(component: Component) -> float:
        return max(abs(component["effect"] or 0), abs(component["direct_effect"] or 0))

    candidates = [
        component
        for component in circuit["components"]
        if component["site"] in catalogue.SITES
        and (component["in_circuit"] or not circuit["members"])
        and size(component) >= max(LEAST_EFFECT, _LEAST_SHARE * (clean - empty))
    ]
    return sorted(candidates, key=size, reverse=True)[:COMPONENTS]


def first_checkpoints(
    component: Component, circuits: Mapping[int, Circuit], curve: Mapping[int, ranks.Accuracy]
) -> set[int]:
    """Both ends of the run, both sides of the behaviour's onset and of the component's own, and more in the widest gaps."""
    gaps = [*(ranks.onset(curve) if curve else ()), *half_way_gaps(circuits, component["name"])]
    chosen = {min(circuits), max(circuits)}.union(*gaps) & circuits.keys()
    return ranks.filled(chosen, sorted(circuits), _FIRST_CHECKPOINTS)


def k_choices(plan: SearchPlan, task: SearchedTask, is_head: bool, positions: str) -> list[int]:
    """In the order in which they are tried."""
    rank = min((is_head and plan.head_width) or plan.width, MOST_CONCEPTS)
    if positions != ALL:
        # A factorisation of n activations that subtracts their mean has at most n - 1 concepts.
        rank = min(rank, task.train_rows - 1)
    if plan.k:
        return [min(plan.k, rank)]
    choices = [min(max(_FIRST_K, rank // 16), rank)]
    while choices[-1] < rank and any(method.k is None for method in plan.methods):
        choices.append(min(2 * choices[-1], rank))
    return choices


class Concepts:
    """Of one component. K and the penalty are chosen at the last checkpoint, with the first seed and method."""

    def __init__(self, plan: SearchPlan, task: SearchedTask, component: Component, rounds: Rounds) -> None:
        self._plan, self._task, self._rounds, self._layer = plan, task, rounds, component["layer"]
        self._is_head = component["site"] == HEAD
        self._site = catalogue.head_site(component["head"]) if self._is_head else component["site"]
        self._positions = "target" if _acts_at_target(component) else ALL
        self._last = len(plan.checkpoints) - 1
        self._objectives = [
            name for name in plan.objectives if self._last or name != TRANSFER
        ] or plan.objectives
        self._leading_method = min(plan.methods, key=lambda method: method.k is not None)

    def search(
        self, at: Collection[int], preferred: Collection[int], score: Callable[[Iterable[int]], None]
    ) -> None:
        """Begins `at` these ranks, and halves a gap at a `preferred` one if it can. `score` adds ranks to the behaviour's curve."""
        plan = self._plan
        k, penalties = self._k_and_penalties()
        if TRANSFER in self._objectives:
            for untrained in plan.untrained:
                self._rounds.add(self._cells(k, [self._last], [TRANSFER], penalties, untrained=untrained))
        finished = self._rounds.possible(self._cells(k, plan.deleted, self._objectives, penalties))
        unusable = set(plan.deleted) - {cell.checkpoint_rank for cell in finished}
        usable = [rank for rank in range(self._last + 1) if rank not in unusable]
        looked_at, chosen = set[int](), set(at)
        while chosen:
            score(chosen)
            self._rounds.add(self._cells(k, chosen, self._objectives, penalties))
            looked_at |= chosen
            if not plan.chooses_checkpoints:
                return
            halves = ranks.middles(self._crossings(k, penalties[0], looked_at), usable, preferred)
            chosen = set([r for r in halves if r not in looked_at][: max(0, MOST_CIRCUITS - len(looked_at))])

    def _k_and_penalties(self) -> tuple[int, Sequence[float]]:
        plan, objective = self._plan, min(self._objectives, key=lambda name: name == TRANSFER)

        def tried(k: int, penalties: Sequence[float]) -> dict[Any, Any]:
            cells = self._cells(k, [self._last], [objective], penalties, only_leading=True)
            return {cell.penalty: result["mask"] for cell, result in self._rounds.results(cells, CONCEPTS)}

        # At the target a mask costs less than another round, which reads the rows again. At all positions it costs far more.
        together = 1 if self._positions == ALL else 2
        batches = [PENALTIES[start : start + together] for start in range(0, len(PENALTIES), together)]
        for k in k_choices(plan, self._task, self._is_head, self._positions):
            masks = tried(k, plan.penalties or batches[0])
            # It is None where the site's effect cannot be told from zero, which no K would change.
            ceiling = next((mask["ceiling"] for mask in masks.values()), None)
            if ceiling is None or ceiling >= _CEILING:
                break
        if plan.penalties or ceiling is None:
            return k, plan.penalties or batches[0][-1:]
        for penalties in batches:
            for penalty, mask in tried(k, penalties).items():
                if abs(mask["faithfulness"] - 1) <= abs(ceiling - 1) + _FAITHFUL_WITHIN:
                    return k, [penalty]
        return k, PENALTIES[-1:]

    def _crossings(self, k: int, penalty: float, at: Collection[int]) -> list[ranks.Gap]:
        """Where the recovered score last passes half of its rise. Transfer's rises from that of untrained weights."""

        def recovered(
            objective: str, where: Collection[int], untrained: Checkpoint | None = None
        ) -> dict[int, float]:
            cells = self._cells(k, where, [objective], [penalty], untrained, only_leading=True)
            results = self._rounds.results(cells, CONCEPTS)
            return {cell.checkpoint_rank: result["mask"]["recovered"] for cell, result in results}

        gaps = []
        for objective in self._objectives:
            if not (values := recovered(objective, at)):
                continue
            sign = math.copysign(1, values[max(values)])
            sizes, zeros = {rank: sign * value for rank, value in values.items()}, [0.0]
            if objective == TRANSFER:
                controls = [recovered(objective, [self._last], each) for each in self._plan.untrained]
                zeros = [max([0, *(sign * value for control in controls for value in control.values())])]
                # The run's own step 0 may be a control too: see the view `transfer_controls`.
                zeros += [
                    max(zeros[0], size)
                    for rank, size in sizes.items()
                    if self._plan.checkpoints[rank].step == 0
                ]
            for zero in zeros:
                if max(sizes.values()) - zero >= LEAST_EFFECT:
                    gaps += ranks.crossings(sizes, zero)[-1:]
        return gaps

    def _cells(
        self,
        k: int,
        at: Collection[int],
        objectives: Sequence[str],
        penalties: Sequence[float],
        untrained: Checkpoint | None = None,
        only_leading: bool = False,
    ) -> Iterator[PlannedCell]:
        plan, inputs = self._plan, list(self._task.concept_inputs.items())
        axes = Axes(Condition(self._task.name, k, site=self._site, positions=self._positions), plan.dtype)
        settings = plan.mask_settings | axes.settings
        self._rounds.series[axes] = ChosenSeries(k, settings, self._sizes(k))
        methods = [
            self._planned(method, k) for method in ([self._leading_method] if only_leading else plan.methods)
        ]
        for seed, input_id in inputs[: 1 if only_leading else None]:
            series = SeriesCells(plan.model, plan.checkpoints, axes, settings, input_id, seed)
            for objective, rank, method, penalty in product(
                objectives, sorted(at, reverse=True), methods, penalties
            ):
                if cell := series.of_concepts(rank, method, self._layer, objective, penalty, untrained):
                    yield cell

    def _planned(self, method: SearchedMethod, k: int) -> PlannedMethod:
        return PlannedMethod(method.name, self._layer, Budget(k=method.k or k), {None: method.id})

    def _sizes(self, k: int) -> Any:
        if not (sizes := self._task.sizes):
            return None
        methods = {
            method.name: (method.k or k, sizes.methods[method.name][1]) for method in self._plan.methods
        }
        return replace(sizes, site=self._site, all_positions=self._positions == ALL, methods=methods)


def _acts_at_target(component: Component) -> bool:
    """A direct effect is always at the target."""
    total, direct, at_target = (component[name] or 0 for name in ("effect", "direct_effect", "target_effect"))
    return abs(direct) >= abs(total) or at_target / total >= _SHARE_AT_TARGET
