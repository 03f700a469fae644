"""A study's cells, and the identity of each: everything that decides its result, and no name."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from cdtrack.domain.catalogue import TRANSFER
from cdtrack.domain.identity import digest, hashed_keys
from cdtrack.domain.plan import (
    Axes,
    Budget,
    EarlierModel,
    Input,
    Model,
    PlannedCell,
    PlannedSeries,
    Sample,
)
from cdtrack.study.models.checkpoints import Warn
from cdtrack.study.spec import Study


def plan_series(
    study: Study,
    model: Model,
    axes: Axes,
    sample: Sample,
    earlier: EarlierModel | None,
    wrong_inputs: Collection[str],
    warn: Warn,
) -> PlannedSeries:
    """`earlier` is None for a new model, and after a change of data."""
    # Checkpoints may differ in their tokenizer's files. The study stays with the one that it has.
    tokenizer = next(
        (t for t in model.tokenizers if earlier and t.id == earlier.tokenizer_id), model.tokenizers[0]
    )
    if earlier and earlier.origin == model.origin and earlier.tokenizer_id != tokenizer.id:
        warn(f"{model.name} has other tokenizer files than before, so its cells are other cells.")
    inputs = {
        seed: Input(dataset.id, tokenizer.id, model.shape.kind, study.data.tokens, seed, study.generation)
        for seed, dataset in sample.datasets.items()
    }
    for seed in inputs:
        while inputs[seed].id in wrong_inputs:
            inputs[seed] = replace(inputs[seed], correction=inputs[seed].correction + 1)
    first = inputs[study.seeds[0]]
    if model.concepts:
        budget = Budget(k=model.concepts)
    elif earlier and earlier.budget.input_id not in wrong_inputs and _keeps_budget(model, first, earlier):
        budget = earlier.budget
    else:
        last = next(one for one in reversed(model.checkpoints) if one.files)
        budget = Budget(first.id, last.id, model.layers)
    return PlannedSeries(model, tokenizer, inputs, budget, settings_of(study) | axes.settings, axes)


def cells(study: Study, planned: PlannedSeries) -> Iterator[PlannedCell]:
    """In the order that repeats the least work.

    The last checkpoint is first, since it gives K. Transfer is last, since it needs every dictionary.
    """
    model, budget_id, settings = planned.model, planned.budget.id, planned.settings
    ranked = list(enumerate(model.checkpoints))
    own = [objective for objective in study.objectives if objective != TRANSFER]
    stages = [(checkpoint, [(rank, checkpoint)], own) for rank, checkpoint in reversed(ranked)]
    stages += [(model.checkpoints[-1], ranked, [TRANSFER])] if TRANSFER in study.objectives else []
    for (target, sources, objectives), (seed, given) in product(stages, planned.inputs.items()):
        shared: dict[str, Any] = {
            "input": given.id,
            "budget": budget_id,
            "target": target.id,
            "settings": settings,
        }
        group = digest(**shared, transfer=objectives == [TRANSFER])
        for (layer_rank, layer), objective, (rank, source), method, penalty in product(
            enumerate(model.layers), objectives, sources, study.methods, study.penalties
        ):
            identity = digest(
                **shared, source=source.id, layer=layer, method=method, objective=objective, penalty=penalty
            )
            decided = (shared["input"], budget_id, source.id, target.id, layer, method, objective, penalty)
            named = (model.name, source.label, seed, rank, layer_rank, source.step, planned.axes)
            yield PlannedCell(identity, group, *decided, *named)


def settings_of(study: Study) -> dict[str, Any]:
    return hashed_keys("mask", study.mask.model_dump(), type(study.mask)().model_dump())


def _keeps_budget(model: Model, first: Input, earlier: EarlierModel) -> bool:
    """K survives a change of grid, but not a change of model, tokenizer or generation."""
    pinned, now = earlier.budget_input, {checkpoint.id for checkpoint in model.checkpoints}
    if (
        pinned is None
        or replace(pinned, dataset_id=first.dataset_id, seed=first.seed, correction=first.correction) != first
    ):
        return False
    if any(one.id == earlier.budget.checkpoint_id and one.files for one in model.checkpoints):
        return True
    # The pinned checkpoint has left the grid or was deleted, so it may no longer be there to be measured.
    same_repository = model.repo is not None and model.repo == earlier.origin
    return earlier.budget_is_known and (same_repository or any(old.id in now for old in earlier.checkpoints))
