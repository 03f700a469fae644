"""The whole search, from its start to where the finished cells take it."""

from cdtrack.study.search import concepts
from cdtrack.study.search.circuits import Circuits
from cdtrack.study.search.curves import Curves
from cdtrack.study.search.plan import SearchPlan
from cdtrack.study.search.rounds import Results, Rounds, Waiting


def replay(plan: SearchPlan, results: Results, is_live: bool = False) -> Rounds:
    """A run that `is_live` is scored at every checkpoint. All choices wait for its last one."""
    rounds = Rounds(results, {plan.checkpoints[rank].id for rank in plan.deleted})
    curves, last = Curves(plan, rounds), len(plan.checkpoints) - 1
    searches = {task.name: Circuits(plan, task, rounds) for task in plan.tasks if task.circuit_input}
    if is_live:
        curves.add(range(last + 1))
        for search in searches.values():
            search.begin(is_live)
        return rounds
    try:
        by_task = curves.search()
    except Waiting:
        by_task = None
    # After the curves' cells, which then come first in the queue.
    for search in searches.values():
        search.begin()
    if by_task is None:
        return rounds

    for task in plan.tasks:
        if task.name not in searches:
            continue
        with rounds.branch():
            curve = by_task.get(task.name, {})
            circuits = searches[task.name].search(curve, curves.add)
            if not (task.concept_inputs and last in circuits):
                continue
            for component in concepts.main_components(circuits[last], task.has_foil):
                with rounds.branch():
                    at = set(range(last + 1))
                    if plan.chooses_checkpoints:
                        at = concepts.first_checkpoints(component, circuits, curve)
                    concepts.Concepts(plan, task, component, rounds).search(at, circuits.keys(), curves.add)
    return rounds
