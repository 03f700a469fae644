"""The search's choices, with results that are made up from known curves and come in any order."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cdtrack.domain.plan import Checkpoint
from cdtrack.study.search import ranks
from cdtrack.study.search.plan import SearchedMethod, SearchedTask, SearchPlan
from cdtrack.study.search.replay import replay


def plan_of(count, **changes):
    keys = {
        "model": "m",
        "dtype": "float32",
        "checkpoints": [Checkpoint(f"c{rank}", 10 * rank, f"id{rank}", "") for rank in range(count)],
        "untrained": [Checkpoint(f"u{seed}", None, f"u{seed}", "", untrained_seed=seed) for seed in range(3)],
        "deleted": [],
        "scored": [],
        "chooses_checkpoints": True,
        "tasks": [SearchedTask("t", True, "curve", "masks", {0: "masks"}, None, 300)],
        "circuit_settings": {},
        "mask_settings": {},
        "methods": [SearchedMethod("svd", "svd", None)],
        "objectives": ["task", "transfer"],
        "k": None,
        "penalties": None,
        "width": 256,
        "head_width": 64,
    }
    return SearchPlan(**keys | changes)


class World:
    """Head 0.0 carries the behaviour from `onset` on, and head 1.1 from `handover` on. Transfer works from `readable` on."""

    def __init__(self, onset, handover, readable, needed_k=32, needed_penalty=0.003, empty=0.0):
        vars(self).update(locals())

    def result(self, cell):
        rank = cell.checkpoint_rank
        if cell.kind == "behaviour":
            value = 0.98 if rank >= self.onset else 0.5
            return {"curve": {"value": value, "low": value - 0.04, "high": value + 0.02, "chance": 0.5}}
        if cell.kind == "circuit":
            effects = {
                (0, 0): 3.0 * (self.onset <= rank < self.handover),
                (1, 1): 3.0 * (rank >= self.handover),
            }
            components = [
                {"name": f"{layer}.{head}", "site": "head", "layer": layer, "head": head, "in_circuit": effect > 0,
                 "effect": effect, "direct_effect": 0, "target_effect": effect * layer}
                for (layer, head), effect in effects.items()
            ]  # fmt: skip
            members = [component["name"] for component in components if component["in_circuit"]]
            whole = {"clean": 3.0 * bool(members), "empty": self.empty, "is_fitted": bool(members)}
            return {"circuit": whole | {"members": members or None, "components": components}}
        ceiling = min(1, cell.axes.condition.k / self.needed_k)
        works = not cell.own_settings and rank >= (
            self.readable if cell.objective == "transfer" else self.handover
        )
        faithfulness = ceiling * (1 if cell.penalty <= self.needed_penalty else 0.3)
        return {
            "mask": {"ceiling": ceiling, "faithfulness": faithfulness, "recovered": 3 * faithfulness * works}
        }

    def run(self, plan, rng=None, done=None):
        """Finishes the cells some at a time, and gives them all. None that was asked for is ever taken back."""
        done, asked = {} if done is None else done, set()
        while True:
            rounds = replay(plan, lambda identities: {key: done[key] for key in identities if key in done})
            assert asked <= rounds.cells.keys()
            asked = set(rounds.cells)
            if not (pending := [cell for cell in rounds.cells.values() if cell.identity not in done]):
                assert rounds.stage is None
                return list(rounds.cells.values())
            for cell in rng.sample(pending, rng.randint(1, len(pending))) if rng else pending:
                done[cell.identity] = self.result(cell)


def at(cells, kind, objective=None):
    return {cell.checkpoint_rank for cell in cells if (cell.kind, cell.objective) == (kind, objective)}


@settings(max_examples=8)
@given(st.lists(st.integers(2, 126), min_size=3, max_size=3, unique=True).map(sorted))
def test_every_change_is_narrowed_to_neighbours_with_a_quarter_of_the_checkpoints(changes):
    readable, onset, handover = changes
    cells = World(onset, handover, readable).run(plan_of(128))
    assert {onset - 1, onset} <= at(cells, "behaviour")
    assert {readable - 1, readable} <= at(cells, "concepts", "transfer") <= at(cells, "behaviour")
    assert {handover - 1, handover} <= at(cells, "concepts", "task")
    assert {0, onset - 1, onset, handover - 1, handover, 127} <= at(cells, "circuit")
    assert at(cells, "circuit", "last_circuit") == at(cells, "circuit") - {127}
    assert len(at(cells, "behaviour")) <= 32


@settings(max_examples=8)
@given(st.integers(0, 99))
def test_the_cells_are_the_same_in_whatever_order_they_finish(seed):
    world, plan = World(11, 30, 5), plan_of(40)
    assert sorted(cell.identity for cell in world.run(plan, random.Random(seed))) == sorted(
        c.identity for c in world.run(plan)
    )


def test_a_stored_plan_gives_the_same_cells():
    world, plan = World(11, 30, 5), plan_of(40)
    assert world.run(SearchPlan.of_json(plan.as_json())) == world.run(plan)


@pytest.mark.parametrize(
    ("needs", "tried", "chosen"),
    [
        ({}, {8, 16, 32}, (32, 0.003)),
        ({"needed_k": 8, "needed_penalty": 1}, {8}, (8, 0.03)),
        ({"needed_k": 100, "needed_penalty": 0.0003}, {8, 16, 32, 64}, (64, 0.0003)),
    ],
)
def test_k_doubles_up_to_the_sites_rank_and_the_largest_faithful_penalty_is_taken(needs, tried, chosen):
    masks = [cell for cell in World(2, 4, 1, **needs).run(plan_of(6)) if cell.kind == "concepts"]
    assert {(cell.axes.condition.site, cell.layer, cell.axes.condition.positions) for cell in masks} == {
        ("head 1", 1, "target")
    }
    assert {cell.axes.condition.k for cell in masks} == tried
    assert {(cell.axes.condition.k, cell.penalty) for cell in masks if cell.checkpoint_rank < 5} == {chosen}
    assert Counter(cell.checkpoint_id for cell in masks if cell.own_settings) == {"u0": 1, "u1": 1, "u2": 1}


def test_a_component_that_does_not_act_at_the_target_is_taken_at_all_positions():
    cells = World(2, 99, 1).run(plan_of(6))
    masks = [cell for cell in cells if cell.kind == "concepts"]
    assert {cell.axes.condition.positions for cell in masks} == {"all"}
    # Such masks are costly, so a K that proves too small gets only one.
    tried = {(cell.axes.condition.k, cell.penalty) for cell in masks}
    assert tried == {(8, 0.03), (16, 0.03), (32, 0.03), (32, 0.003)}


@pytest.mark.parametrize(
    "world", [World(99, 99, 99), World(2, 4, 1, empty=2.5)], ids=["no behaviour", "embeddings"]
)
def test_no_concepts_are_sought_where_no_component_carries_the_behaviour(world):
    assert {cell.kind for cell in world.run(plan_of(6))} == {"behaviour", "circuit"}


def test_without_choosing_every_stage_is_at_every_checkpoint():
    cells = World(11, 30, 5).run(plan_of(40, chooses_checkpoints=False))
    assert at(cells, "behaviour") == at(cells, "circuit") == at(cells, "concepts", "task") == set(range(40))


@settings(max_examples=8)
@given(st.sets(st.integers(0, 38), max_size=30))
def test_deleted_checkpoints_keep_their_finished_cells_and_get_no_others(deleted):
    world, done = World(11, 30, 5), {}
    before = world.run(plan_of(40), done=done)
    after = world.run(
        plan_of(40, deleted=sorted(deleted), scored=sorted(at(before, "behaviour"))), done=dict(done)
    )
    assert {cell.identity for cell in after} == {cell.identity for cell in before}
    assert not at(world.run(plan_of(40, deleted=sorted(deleted))), "behaviour") & deleted


def test_the_circuits_of_deleted_checkpoints_stay_while_the_search_waits_for_a_run_that_has_grown():
    done = {}
    before = World(11, 30, 5).run(plan_of(40), done=done)
    rounds = replay(
        plan_of(50, deleted=list(range(39))),
        lambda identities: {key: done[key] for key in done.keys() & identities},
    )
    assert rounds.stage == "behaviour"
    assert at(rounds.cells.values(), "circuit") == at(before, "circuit") - {39} | {49}


def test_steps_like_pythias_are_spread_by_their_logarithm():
    steps = [0, *(2**power for power in range(10)), *range(1000, 143_001, 1000)]
    chosen = [steps[rank] for rank in sorted(ranks.spread(steps, range(len(steps)), 12))]
    assert (len(chosen), chosen[0], chosen[-1]) == (12, 0, 143_000)
    assert sum(step < 1000 for step in chosen) in range(5, 8)
