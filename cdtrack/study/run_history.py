"""Joining a folder's checkpoints to those that the study knows, and that the training run has deleted since.

A checkpoint with the same name and weights as before shows that the folder holds the same run, wherever the folder
now is and whatever the model is now called. It also vouches for the deleted checkpoints that came before it.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Checkpoint, EarlierModel, Model
from cdtrack.study import spec
from cdtrack.study.models.checkpoints import Warn
from cdtrack.study.models.runs import step_of


@dataclass(frozen=True)
class History:
    model: Model  # with its deleted checkpoints, and without an abandoned branch
    earlier: EarlierModel | None  # what it continues, or else the model that had its name
    # The ids of the earlier checkpoints that the run itself has given up: by a rollback, or by saving them anew.
    abandoned: frozenset[str] = frozenset()
    superseded: frozenset[str] = frozenset()


def of_model(model: Model, known: Sequence[EarlierModel], watched: Collection[str], warn: Warn) -> History:
    """`known` has the study's models first, and then its former ones. `watched` are the ids that a follower last saw."""
    if model.scanned:
        model = _without_abandoned(model, known)
    earlier = _predecessor(model, known)
    if earlier is None:
        return History(model, None)
    before = {old.label: old for old in earlier.checkpoints if old.id not in earlier.abandoned}
    unchanged = _unchanged(model, earlier)
    resaved = {before[now.label].id for now in unchanged if now.label in before} - {
        now.id for now in unchanged
    }
    if any(
        now.base and now.label in before and now.base.id == before[now.label].id for now in model.checkpoints
    ):
        # Release 0.3.0 measured the base of these adapters, so the results of the deleted ones are wrong too.
        return History(model, earlier, superseded=frozenset(old.id for old in before.values()))
    is_same_folder = earlier.origin == model.origin and earlier.size == (
        model.shape.blocks,
        model.shape.width,
    )
    if not (model.scanned and (unchanged or is_same_folder)):
        return History(model, earlier, superseded=frozenset(resaved))

    numbered = [old for old in before.values() if step_of(old.label) is not None]
    present = {now.label for now in model.checkpoints} | set(model.abandoned)
    deleted = [
        old
        for old in numbered
        if old.label not in present and (is_same_folder or not os.access(old.location, os.F_OK))
    ]
    abandoned: list[Checkpoint] = []
    fork = _fork(model, numbered, unchanged, watched)
    if fork is not None:
        vouching = [
            c for c in (*unchanged, *(old for old in numbered if old.id in watched)) if _step(c) < fork
        ]
        deleted = [old for old in deleted if _step(old) <= max(map(_step, vouching), default=-1)]
        if vouching:
            abandoned = [old for old in numbered if _step(old) >= fork]
            ids = {old.id for old in abandoned} | {now.id for now in unchanged if _step(now) >= fork}
            model = replace(model, checkpoints=[now for now in model.checkpoints if now.id not in ids])
        if abandoned:
            warn(
                f"{model.name} was rolled back to before step {fork}. {_listed(abandoned)} leave its curve, "
                "and their results stay in the view set_aside_results."
            )
    elif not is_same_folder and len(unchanged) < len(model.checkpoints):
        # In another folder, the new checkpoints may be those of a run that branched off at the last unchanged one.
        deleted = [old for old in deleted if _step(old) < max(map(_step, unchanged))]
    whole = replace(model, checkpoints=sorted([*deleted, *model.checkpoints], key=_step))
    return History(whole, earlier, frozenset(old.id for old in abandoned), frozenset(resaved))


def _fork(
    model: Model, known: Sequence[Checkpoint], unchanged: Sequence[Checkpoint], watched: Collection[str]
) -> int | None:
    """The step from which the known checkpoints are not the run's any more, if the training went back or began anew."""
    newest = max(map(_step, known), default=-1)
    late = [now for now in model.checkpoints if now not in unchanged and _step(now) <= newest]
    steps = [_step(old) for old in known if old.label in model.abandoned]
    for new in late:
        later = [now for now in unchanged if _step(now) > _step(new)]
        if later and (model.logs_agree or _step(new) == 0 or _written_at(new) <= _written_at(later[0])):
            continue  # It fills a gap in the past.
        # Training can have resumed only from a checkpoint that is still there. Otherwise this one may have been put back.
        if later and not any(now.id in watched and _step(now) < _step(new) for now in unchanged):
            raise CdtrackError(
                f"{new.location} was written after {later[0].label}, so the folder may hold two branches of a run, "
                f"or two runs. List the checkpoints of one under {model.name}'s `checkpoints`, or move the others away."
            )
        steps.append(_step(new))
    return min(steps, default=None)


def _predecessor(model: Model, known: Sequence[EarlierModel]) -> EarlierModel | None:
    def likeness(earlier: EarlierModel) -> tuple[int, bool, bool]:
        unchanged = [now for now in _unchanged(model, earlier) if now.id not in earlier.abandoned]
        reached = max(map(_step, unchanged), default=-1)
        return (
            reached,
            model.origin is not None and earlier.origin == model.origin,
            earlier.name == model.name,
        )

    # Of equals, `max` takes the first, which is the more recent.
    best = max(known, key=likeness, default=None)
    return best if best and likeness(best) != (-1, False, False) else None


def abandoned_ids(known: Sequence[EarlierModel]) -> set[str]:
    listed_again = {c.id for earlier in known if earlier.is_current for c in earlier.checkpoints}
    return {id_ for earlier in known for id_ in earlier.abandoned} - listed_again


def _without_abandoned(model: Model, known: Sequence[EarlierModel]) -> Model:
    """The folders of an abandoned branch may stay on the disk, long after what showed the rollback is deleted."""
    abandoned = abandoned_ids(known)
    living = [now for now in model.checkpoints if now.id not in abandoned]
    return replace(model, checkpoints=living) if living else model


def _unchanged(model: Model, earlier: EarlierModel) -> list[Checkpoint]:
    """Those that the study had under the same name, with the same weights. Their config may have been saved anew."""
    before = {old.label: old.id for old in earlier.checkpoints}
    return [
        now
        for now in model.checkpoints
        if (old_id := before.get(now.label))
        and (now.id == old_id or _weights(now.id, now.files) == _weights(old_id, earlier.files[old_id]))
    ]


def _weights(checkpoint_id: str, files: Mapping[str, str | None] | None) -> set[str | None]:
    """The hashes of the weight files or, where those are not known, the id."""
    hashes = {sha256 for name, sha256 in (files or {}).items() if name.endswith((".safetensors", ".bin"))}
    return hashes if hashes and None not in hashes else {checkpoint_id}


def _written_at(checkpoint: Checkpoint) -> int:
    paths = [Path(checkpoint.location, name) for name in checkpoint.files or ()]
    return max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)


def _step(checkpoint: Checkpoint) -> int:
    return step_of(checkpoint.label) or 0


def _listed(checkpoints: Sequence[Checkpoint]) -> str:
    return ", ".join(checkpoint.label for checkpoint in sorted(checkpoints, key=_step))


def deleted_from_list(entry: spec.ModelEntry, known: Sequence[EarlierModel]) -> dict[str, Checkpoint]:
    """Of the subfolders that a model lists, those that are gone and that the study had. Not if all are gone."""
    labels = [label for label in entry.checkpoints or () if isinstance(label, str) and entry.path]
    gone = {label for label in labels if not Path(str(entry.path), label).exists()}
    ours = [earlier for earlier in known if earlier.name == entry.name or earlier.origin == entry.path]
    deleted = {
        old.label: old for earlier in reversed(ours) for old in earlier.checkpoints if old.label in gone
    }
    return deleted if len(deleted) < len(entry.checkpoints or ()) else {}


def with_deleted(model: Model, entry: spec.ModelEntry, deleted: Mapping[str, Checkpoint]) -> Model:
    """Puts what `deleted_from_list` gave back in its place in the list."""
    if not deleted:
        return model
    present = iter(model.checkpoints)
    listed = [deleted.get(given) if isinstance(given, str) else None for given in entry.checkpoints or ()]
    return replace(model, checkpoints=[checkpoint or next(present) for checkpoint in listed])
