"""Checkpoints that a training run has deleted since they were enqueued, and what is left of them."""

from collections.abc import Callable
from dataclasses import replace

from cdtrack.domain.catalogue import TRANSFER
from cdtrack.domain.plan import Checkpoint, EarlierModel, Model, PlannedCell, PlannedSeries, Remains
from cdtrack.study import grid
from cdtrack.study.models.checkpoints import TRAINER_FOLDER, Warn
from cdtrack.study.spec import Study


def restore(model: Model, earlier: EarlierModel | None, warn: Warn) -> Model:
    """With the checkpoints that its folder held before, as far as they are from the same training run."""
    if not (earlier and model.scanned and earlier.origin == model.origin):
        return model
    known = {old.label: old for old in earlier.checkpoints if TRAINER_FOLDER.fullmatch(old.label)}
    present = {one.label for one in model.checkpoints}
    gone = [old for old in known.values() if old.label not in present]
    same = [one for one in model.checkpoints if one.label in known and known[one.label].id == one.id]
    newest = max(map(_step, known.values()), default=-1)
    if early := [one for one in model.checkpoints if one not in same and _step(one) <= newest]:
        # Training went back, or began anew. Only a checkpoint that is unchanged vouches for those before it.
        gone = [old for old in gone if _step(old) < max(map(_step, same), default=-1)]
        warn(
            f"{early[0].location} was written after the study had reached step {newest}. Check that the folder "
            f"holds one training run: {model.name} now has its checkpoints, and {len(gone)} deleted ones."
        )
    elif earlier.size != (model.shape.blocks, model.shape.width):
        gone = []
    return replace(model, checkpoints=sorted([*gone, *model.checkpoints], key=_step))


def _step(checkpoint: Checkpoint) -> int:
    return int(checkpoint.label.removeprefix("checkpoint-"))


def settle(
    study: Study, planned: PlannedSeries, remains: Callable[[set[str]], Remains], warn: Warn
) -> tuple[PlannedSeries, list[PlannedCell]]:
    """The cells that are done or can still be computed. A checkpoint that has none is missed."""
    checkpoints = planned.model.checkpoints
    gone = {one.id for one in checkpoints} - {one.id for one in checkpoints if one.files}
    if not gone:
        return planned, list(grid.cells(study, planned))
    left = remains(gone)
    planned = replace(planned, in_use=frozenset(left.in_use))
    gone -= left.in_use

    def is_possible(cell: PlannedCell) -> bool:
        if cell.target_id in gone:
            return cell.identity in left.done
        needed = (cell.input_id, cell.checkpoint_id, cell.layer, cell.method)
        return cell.checkpoint_id not in gone or needed in left.dictionaries

    while True:
        cells = list(filter(is_possible, grid.cells(study, planned)))
        checkpoints, with_cells = planned.model.checkpoints, {cell.checkpoint for cell in cells}
        if not (empty := [one for one in checkpoints if one.label not in with_cells]):
            break
        # Without the last, transfer has another target, and the others may have cells again.
        missed = empty[-1:] if empty[-1] == checkpoints[-1] else empty
        model = replace(planned.model, checkpoints=[one for one in checkpoints if one not in missed])
        planned = replace(planned, model=model, missed=(*planned.missed, *missed))

    name, last = planned.model.name, checkpoints[-1]
    own = [cell for cell in cells if cell.objective != TRANSFER]
    if last.id in gone and TRANSFER in study.objectives and len(own) == len(cells):
        warn(f"{name} has no transfer cells, since its last checkpoint, {last.label}, has been deleted.")
    return planned, cells
