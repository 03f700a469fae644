"""The one rule for what may leave a study's grid.

A result whose checkpoint still exists can be computed again, and leaves freely. Any other is **set aside**: the study
keeps it, and it returns when the change is undone. If the training run caused that, as by a rollback, nobody is
asked. If an edit of the study did, the user must agree.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from cdtrack.db import set_aside
from cdtrack.db.studies import Earlier
from cdtrack.domain.catalogue import TRANSFER
from cdtrack.domain.cells import CIRCUIT_OBJECTIVES
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Checkpoint, EarlierModel, LeavingResult, PlannedCell, PlannedSeries
from cdtrack.study.run_history import History

# The reasons for which a result is set aside.
ABANDONED, SUPERSEDED, DROPPED = "abandoned", "superseded", "dropped"
_MOST_NAMED = 6


@dataclass(frozen=True)
class Departures:
    study_id: int
    reasons: dict[LeavingResult, str]  # of the results that are set aside
    models: list[EarlierModel]  # those of which a checkpoint leaves

    def require_none_dropped(self, study: str) -> None:
        dropped = [result for result, reason in self.reasons.items() if reason == DROPPED]
        if not dropped:
            return
        labels: dict[str, dict[str, None]] = defaultdict(dict)
        for result in dropped:
            labels[result.model][result.checkpoint] = None
        listed = "".join(
            f"\n  - {model}: {', '.join([*names][:_MOST_NAMED])}{', ...' * (len(names) > _MOST_NAMED)}"
            for model, names in labels.items()
        )
        raise CdtrackError(
            f"{len(dropped):,} results would leave {study}, and cannot be computed again, since their checkpoints "
            f"are gone:{listed}\nNothing was changed. If they belong to the run in the folder, list them with its "
            "checkpoints under `checkpoints`. To go on without them, choose another name for the study, or pass "
            "--set-aside: the study keeps them out of its statistics, and they return if you undo the change."
        )

    def record(self, connection: sa.Connection) -> None:
        set_aside.keep_cells(
            connection, self.study_id, {r.cell_id: reason for r, reason in self.reasons.items()}
        )
        for model in self.models:
            set_aside.keep_checkpoints(connection, self.study_id, model)


def departures(
    connection: sa.Connection,
    earlier: Earlier,
    histories: Sequence[History],
    series: Sequence[PlannedSeries],
    cells: Sequence[PlannedCell],
    live: Collection[str],
) -> Departures:
    """What the new grid takes from the study. The models named in `live` are being trained."""
    leaving = set_aside.leaving(connection, earlier.id, cells)
    staying = [checkpoint for history in histories for checkpoint in history.model.checkpoints]
    staying_ids = {checkpoint.id for checkpoint in staying}
    abandoned = {id_ for history in histories for id_ in history.abandoned}
    superseded = {id_ for history in histories for id_ in history.superseded}
    needed = {id_ for result in leaving for id_ in (result.checkpoint_id, result.target_id)}
    existing = _existing(connection, needed, staying)
    # Transfer is measured in the last checkpoint, so it moves on when the run does.
    targets = {planned.model.checkpoints[-1].id for planned in series if planned.model.name not in live}
    rescored = {planned.model.name for planned in series if planned.is_rescored}

    def reason(result: LeavingResult) -> str | None:
        needs = {result.checkpoint_id, result.target_id}
        if needs & abandoned:
            return ABANDONED
        if needs <= existing:
            # The user did not ask for the new cells, and the run may delete a checkpoint before a worker gets to it.
            return SUPERSEDED if result.model in rescored else None
        has_moved_on = result.objective == TRANSFER and result.target_id in staying_ids - targets
        # So do the cells that compare circuits with the last checkpoint's, and those that follow from it.
        follows = result.objective in CIRCUIT_OBJECTIVES or result.is_derived
        has_moved_on |= follows and result.target_id in staying_ids
        return SUPERSEDED if needs & superseded or result.is_retracted or has_moved_on else DROPPED

    return Departures(
        earlier.id,
        {result: why for result in leaving if (why := reason(result))},
        [
            replace(model, abandoned=frozenset(abandoned & model.files.keys()))
            for model in earlier.models
            if model.is_current and model.files.keys() - staying_ids
        ],
    )


def _existing(
    connection: sa.Connection, checkpoint_ids: Collection[str], planned: Sequence[Checkpoint]
) -> set[str]:
    """Those that are on the hub, or in a folder whose files have not changed since they were hashed."""
    hashed_now = {checkpoint.location: checkpoint.id for checkpoint in planned if checkpoint.files}

    def is_there(seen: sa.Row) -> bool:
        if not seen.host:
            return True
        if seen.location in hashed_now:
            return hashed_now[seen.location] == seen.checkpoint_id
        try:
            changed_at = max(Path(seen.location, name).stat().st_mtime for name in seen.files)
        except OSError:
            return False
        return changed_at <= seen.created_at.timestamp()

    sightings = set_aside.sightings(connection, checkpoint_ids)
    return {checkpoint.id for checkpoint in planned if checkpoint.files} | {
        seen.checkpoint_id for seen in sightings if is_there(seen)
    }
