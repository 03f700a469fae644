"""The second stage: the checkpoints at which a task's circuit is found."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cdtrack.domain.cells import CIRCUIT, HALVES, LAST_CIRCUIT
from cdtrack.domain.plan import Axes, Condition, PlannedCell
from cdtrack.study.search import ranks
from cdtrack.study.search.plan import SearchedTask, SearchPlan
from cdtrack.study.search.ranks import Accuracy, Gap
from cdtrack.study.search.rounds import LEAST_EFFECT, Rounds
from cdtrack.study.series_cells import SeriesCells

# Circuits are first found at this many checkpoints, of which at most this many are chosen for the curve's changes.
_FIRST_CIRCUITS, _AT_CHANGES = 8, 6
MOST_CIRCUITS = 24
# So many components are followed at most, and each must at some time have this share of clean-less-empty.
_MAIN_COMPONENTS, _MAIN_SHARE = 4, 0.2

Circuit = Mapping[str, Any]  # as `db.searches.results` gives it


class Circuits:
    def __init__(self, plan: SearchPlan, task: SearchedTask, rounds: Rounds) -> None:
        assert task.circuit_input
        self._plan, self._rounds = plan, rounds
        axes = Axes(Condition.of_circuits(task.name), plan.dtype)
        self._series = SeriesCells(
            plan.model, plan.checkpoints, axes, plan.circuit_settings, task.circuit_input
        )
        self._last = len(plan.checkpoints) - 1
        self._also: dict[str, Any] | None = None

    def begin(self, is_live: bool = False) -> None:
        """Adds the cells that follow from no result. A run that `is_live` has no last checkpoint yet."""
        # The circuits of deleted checkpoints stay, even if the run's growth has changed the search's choices.
        self._rounds.add(
            self._cells(self._plan.deleted if self._plan.chooses_checkpoints else range(self._last + 1))
        )
        if not is_live:
            self._rounds.add(self._cells([self._last]))
        if self._last and not is_live:
            # The noise floor, against which the checkpoints' circuits are compared.
            self._rounds.add([self._series.of_whole_model(CIRCUIT, self._last, HALVES)])

    def search(
        self, curve: Mapping[int, Accuracy], score: Callable[[Iterable[int]], None]
    ) -> dict[int, Circuit]:
        """The circuits by rank; where all checkpoints have one, only the last. `score` adds ranks to the curve."""
        circuits, everywhere = self._found([self._last]), range(self._last + 1)
        last = circuits.get(self._last)
        if not self._plan.chooses_checkpoints:
            self._compare(last, everywhere)
            return circuits
        if last and any(component["effect"] is None for component in last["components"]):
            # A large model's components are not all measured, but those that matter in the end must be.
            names = sorted(component["name"] for component in last["components"] if component["in_circuit"])
            self._also = {"also": names} if names else None

        usable = sorted(cell.checkpoint_rank for cell in self._rounds.possible(self._cells(everywhere)))
        # Again, since their settings may differ now.
        self._rounds.add(self._cells(self._plan.deleted))
        chosen = _first_choice(curve, usable)
        while chosen:
            score(chosen)
            self._compare(last, chosen)
            circuits |= self._found(chosen)
            halves = ranks.middles(_handovers(circuits), usable, curve.keys())
            chosen = set(
                [rank for rank in halves if rank not in circuits][: max(0, MOST_CIRCUITS - len(circuits))]
            )
        return circuits

    def _found(self, at: Iterable[int]) -> dict[int, Circuit]:
        results = self._rounds.results(self._cells(at), CIRCUIT)
        return {cell.checkpoint_rank: result["circuit"] for cell, result in results}

    def _cells(self, at: Iterable[int]) -> list[PlannedCell]:
        return [
            self._series.of_whole_model(
                CIRCUIT, rank, own_settings=None if rank == self._last else self._also
            )
            for rank in sorted(at, reverse=True)
        ]

    def _compare(self, last: Circuit | None, at: Iterable[int]) -> None:
        """Measures the last checkpoint's circuit in the earlier ones."""
        if last and last["members"]:
            self._rounds.add(
                self._series.of_whole_model(CIRCUIT, rank, LAST_CIRCUIT, {"components": last["members"]})
                for rank in sorted(at, reverse=True)
                if rank < self._last
            )


def _first_choice(curve: Mapping[int, Accuracy], usable: list[int]) -> set[int]:
    """The first and the last, both sides of each change in the curve, and more where the gaps are widest."""
    chosen = {*usable[:1], *usable[-1:]}
    for gap in (*ranks.onset(curve), *ranks.changes(curve)) if curve else ():
        if len(further := chosen | (set(gap) & set(usable))) <= _AT_CHANGES:
            chosen = further
    return ranks.filled(chosen, usable, _FIRST_CIRCUITS, curve.keys())


def half_way_gaps(circuits: Mapping[int, Circuit], name: str) -> list[Gap]:
    """Where this component's effect last rises above half of its peak, and where it last falls below."""
    effects = _effects(circuits).get(name, {})
    if not (peak := max(effects.values(), key=abs, default=0)):
        return []
    return ranks.crossings({rank: effect / peak for rank, effect in effects.items()})[-2:]


def _handovers(circuits: Mapping[int, Circuit]) -> list[Gap]:
    """The `half_way_gaps` of the main components."""
    peaks = {name: max(map(abs, by_rank.values())) for name, by_rank in _effects(circuits).items()}
    least = max([LEAST_EFFECT, *(_MAIN_SHARE * (c["clean"] - c["empty"]) for c in circuits.values())])
    main = sorted((name for name in peaks if peaks[name] >= least), key=lambda name: (-peaks[name], name))
    return [gap for name in main[:_MAIN_COMPONENTS] for gap in half_way_gaps(circuits, name)]


def _effects(circuits: Mapping[int, Circuit]) -> dict[str, dict[int, float]]:
    """Each component's effect by rank, where it was measured."""
    effects: dict[str, dict[int, float]] = {}
    for rank, circuit in circuits.items():
        for component in circuit["components"]:
            if component["effect"] is not None:
                effects.setdefault(component["name"], {})[rank] = component["effect"]
    return effects
