"""New keys and axes leave released hashes alone, and are never taken for the default."""

from dataclasses import dataclass, replace
from pathlib import Path

from cdtrack.db import queue, study_writing
from cdtrack.domain.capabilities import OWN
from cdtrack.domain.plan import (
    Axes,
    Budget,
    Checkpoint,
    Condition,
    Dataset,
    Input,
    Model,
    PlannedStudy,
    Sample,
    Shape,
    Tokenizer,
)
from cdtrack.study import grid, spec
from cdtrack.study.dictionaries.plan import Methods
from tests.support import queues, tiny

STUDY = spec.Study.model_validate(
    {
        "name": "s",
        "methods": "svd",
        "data": {"sources": "text.jsonl"},
        "models": {"name": "m", "repo": "lab/m"},
    }
)
SAMPLE = Sample({0: Dataset("text", [])}, ["source"])
CHECKPOINTS = [Checkpoint(f"step{n}", n, str(n) * 40, "lab/m", "", {"config.json": None}) for n in (1, 2)]
MODEL = Model(
    "m",
    "lab/m",
    None,
    None,
    None,
    None,
    Shape("gpt_neox", "causal", 6, 32, None),
    [2],
    CHECKPOINTS,
    [Tokenizer("words", {})],
    False,
)
# As 3c3d8f6 gives them.
INPUT = "184fadb89c0e30e69a3773e91fb55b3c01eb020d5591466d444c3c574e3bdd55"
BUDGET = "c6a4874f9166076feb6a5d1b6a486de4a7535c33cad07039936ecd59f7c05766"
FIRST_CELL = "b2890eec6ba958ac560ee60b587f80ca09de669a881c8415d1c8aae0882dbe92"
LAST_CELL = "f35611c1d24f4fcd497e35838c54b8d7f511f00d348914ae1a53aa03529fe637"


class LaterMask(spec.MaskOptions):
    keep_error: bool = False


def planned(study=STUDY, axes=None):
    return grid.ModelPlan(
        study, MODEL, MODEL.tokenizers[0], None, (), Methods(Path(), study, print)
    ).text_series(axes or Axes(), SAMPLE)


def hashes(study=STUDY, axes=None):
    return [cell.identity for cell in grid.cells(study, planned(study, axes))]


def test_a_hub_model_at_the_defaults_has_its_released_hashes():
    found = planned().inputs[0].id, planned().budget.id, hashes()[0], hashes()[-1]
    assert found == (INPUT, BUDGET, FIRST_CELL, LAST_CELL)


def test_a_new_mask_key_changes_a_hash_only_away_from_its_default():
    def with_mask(**keys):
        return hashes(STUDY.model_copy(update={"mask": LaterMask(**keys)}))

    assert with_mask() == with_mask(keep_error=False) == hashes()
    assert set(with_mask(keep_error=True)).isdisjoint(hashes())


def test_a_new_field_of_an_input_or_a_budget_does_likewise():
    for value, released in ((planned().inputs[0], INPUT), (planned().budget, BUDGET)):

        @dataclass(frozen=True)
        class Later(type(value)):
            head: int | None = None

        assert isinstance(value, Input | Budget)
        assert Later(**vars(value)).id == released != Later(**vars(value), head=3).id


def test_a_study_that_was_stored_without_a_key_has_not_changed(enqueue, sql, folder, cdtrack):
    enqueue()
    sql("UPDATE studies SET definition = definition #- '{mask,precision}'")
    assert "0 added" in enqueue().stdout
    changed = cdtrack("enqueue", tiny.write_study(folder, mask={"precision": "tf32"}), status=1)
    assert "mask.precision was float32, and is now tf32" in changed.stderr


def test_two_series_of_a_model_have_cells_of_their_own_which_keep_their_ids_and_wait_for_a_worker_that_knows_them(
    database, sql
):
    axes = [Axes(), Axes(Condition(site="residual")), Axes(Condition(positions="all"), "bfloat16")]

    def save(chosen):
        series = [planned(axes=one) for one in chosen]
        cells = [cell for one in series for cell in grid.cells(STUDY, one)]
        with database.begin() as connection:
            study_writing.save(connection, PlannedStudy("s", "owner", 0, {}, [], SAMPLE, series, cells))
        return sql(
            "SELECT series_id, site, positions, dtype, count(DISTINCT cell_id) FROM cell_status GROUP BY 1, 2, 3, 4 ORDER BY 1"
        )

    before = save(axes)
    assert [row[1:] for row in before] == [
        ("mlp", "target", "float32", 8),
        ("residual", "target", "float32", 8),
        ("mlp", "all", "bfloat16", 8),
    ]
    assert sql("SELECT count(*) FROM cells") == [24]
    worker, claimed = queues.register(database), []
    in_float32 = queue.Scope(capabilities={name: known for name, known in OWN.items() if name != "dtype"})
    while cells := queue.claim(database, worker, 60, in_float32):
        claimed += [cell.id for cell in cells]
    assert sorted(claimed) == sql("SELECT cell_id FROM cell_status WHERE dtype = 'float32' ORDER BY 1")
    assert len(claimed) == 16
    assert save(axes[:0:-1]) == before[1:]
    assert replace(axes[0], condition=Condition(task="a name", k=4)).settings == {}
