"""Running one claim, so that a cell that fails takes no other with it."""

import logging
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property

import psycopg
import sqlalchemy as sa
import torch

from cdtrack.db import effects, queue, results, shared
from cdtrack.db.shared import DictionaryKey
from cdtrack.domain import methods
from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.tracking.artifacts import Damaged
from cdtrack_runner.engine import cells as engine_cells
from cdtrack_runner.engine import run as engine_run
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.intervention.activations import Activations
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.inputs import Input
from cdtrack_runner.worker.publisher import Finished
from cdtrack_runner.worker.retry import REFUSALS
from cdtrack_runner.worker.shared_results import SharedResults, StoredDictionary
from cdtrack_runner.worker.signals import StopSignals
from cdtrack_runner.worker.weights import CannotRunHere, Changed

log = logging.getLogger(__name__)


class LeaseLost(BaseException):
    """No cell of the claim is still this worker's. It is no failure, so nothing on its way up may catch it."""


class Superseded(LeaseLost):
    """Something that the claim rests on has been deleted meanwhile, so the database refuses what it has made."""


class DeviceFailed(CdtrackError):
    """After a CUDA error every later call fails too, and this worker would use up each cell's attempts."""


class Claim:
    def __init__(
        self,
        database: sa.Engine,
        shared_results: SharedResults,
        cells: Sequence[queue.ClaimedCell],
        publish: Callable[[Sequence[Finished]], None],
        decline: Callable[[Sequence[queue.ClaimedCell], CannotRunHere], None],
        signals: StopSignals,
    ) -> None:
        self._database, self._shared_results, self._publish, self._decline = (
            database,
            shared_results,
            publish,
            decline,
        )
        self._signals, self._first = signals, cells[0]
        self._settings = dict(self._first.settings)
        self._site = self._settings.pop("site", "mlp"), self._settings.pop("positions", "target")
        # Its input has that too.
        self._settings.pop("dtype", None)
        self._layers = {cell.layer for cell in cells}
        self._dictionaries: dict[DictionaryKey, StoredDictionary] = {}
        self._k = 0
        self.open = list(cells)

    def run(self) -> None:
        try:
            self._shared_results.forget_collected(self._first.input_id)
            self._k = self._budget()
        except Exception as error:
            self._fail(self.open, error)
        # Each source in turn and the target last, so that no checkpoint is loaded twice.
        target = self._first.target_id
        for checkpoint_id in [
            *dict.fromkeys(c.checkpoint_id for c in self.open if c.checkpoint_id != target),
            target,
        ]:
            self._gather_dictionaries(checkpoint_id)
        self._compute(self.open)

    def _budget(self) -> int:
        first = self._first
        if first.checkpoint_id == first.target_id and self._shared_results.stored_k(first.budget_id) is None:
            # Our own reading comes first: by its end, whoever has the pinned checkpoint may have stored K.
            self._on_target(lambda activations: activations.read("train"))
        return self._shared_results.k(first.budget_id, self._layers)

    def _keys(self, cell: queue.ClaimedCell) -> list[DictionaryKey]:
        """Its source's, and its target's."""
        return [
            DictionaryKey(cell.input_id, checkpoint_id, cell.layer, method, self._k, *self._site)
            for checkpoint_id, method in zip(
                (cell.checkpoint_id, cell.target_id), methods.sides(cell.method), strict=True
            )
        ]

    def _gather_dictionaries(self, checkpoint_id: str) -> None:
        for step in (self._fit_on_text, self._gather, self._describe, self._measure_effects):
            keys = list(
                dict.fromkeys(
                    key
                    for cell in self.open
                    for key in self._keys(cell)
                    if key.checkpoint_id == checkpoint_id
                )
            )
            for place, key in enumerate(keys):
                try:
                    step(key)
                except Exception as error:
                    # If the checkpoint itself cannot be had, the remaining dictionaries would fail alike.
                    whole = self._shared_results.model_cache.loaded != checkpoint_id and not isinstance(
                        error, Damaged
                    )
                    lost = set(keys[place:] if whole else [key])
                    self._fail([cell for cell in self.open if lost.intersection(self._keys(cell))], error)
                    if whole:
                        break

    def _fit_on_text(self, key: DictionaryKey) -> None:
        self._shared_results.fit_on_text(key, self._layers)

    def _gather(self, key: DictionaryKey) -> None:
        self._dictionaries[key] = self._shared_results.dictionary(key, self._layers)

    def _describe(self, key: DictionaryKey) -> None:
        if self._is_at_hand(key):
            stored = self._dictionaries[key]
            try:
                self._shared_results.describe(stored.id, self._layers, stored.dictionary)
            except EngineError as error:
                # No measure depends on them.
                log.warning("The concepts of layer %d get no promoted tokens. %s", key.layer, error)

    def _measure_effects(self, key: DictionaryKey) -> None:
        if self._is_at_hand(key) and self._wants_effects:
            self._shared_results.measure_effects(self._dictionaries[key].id, self._layers)

    def _is_at_hand(self, key: DictionaryKey) -> bool:
        """Whether this claim loads its checkpoint anyway. Another may be gone, and no cell needs more than its codes."""
        return key.checkpoint_id in (self._first.target_id, self._shared_results.model_cache.loaded)

    @cached_property
    def _wants_effects(self) -> bool:
        is_task = self._input.examples["test"].is_task
        return is_task or retry.database(
            effects.are_asked_for, self._database, [cell.id for cell in self.open]
        )

    def _compute(self, cells: Sequence[queue.ClaimedCell]) -> None:
        """After an error, each half is tried apart, down to the cell that causes it."""
        if not self._still_open(cells):
            return
        try:
            self._on_target(lambda activations: self._run_engine(activations, self._still_open(cells)))
            return
        except Exception as error:
            cells = self._still_open(cells)
            if (
                len(cells) <= 1
                or self._shared_results.model_cache.loaded != self._first.target_id
                or _is_fatal(error)
            ):
                self._fail(cells, error)
                return
        self._compute(cells[: len(cells) // 2])
        self._compute(cells[len(cells) // 2 :])

    def _run_engine(self, activations: Activations, cells: Sequence[queue.ClaimedCell]) -> None:
        stored = {cell: [self._dictionaries[key] for key in self._keys(cell)] for cell in cells}
        placed = {
            one.id: one.dictionary.to(activations.device, activations.all_positions)
            for pair in stored.values()
            for one in pair
        }
        asked = {
            engine_cells.CellRequest(
                cell.layer, cell.objective, cell.penalty, placed[source.id], placed[target.id]
            ): cell
            for cell, (source, target) in stored.items()
        }
        settings = engine_cells.MaskSettings(**self._settings)
        parameters = sum(weight.numel() for weight in activations.network.anatomy.model.parameters())
        seed = self._input.seed
        for wave in engine_run.run(activations, list(asked), settings, seed):
            finished = []
            for outcome in wave:
                cell = asked[outcome.cell]
                if name := outcome.not_finite():
                    self._fail([cell], EngineError(f"The cell's {name} came out non-finite."))
                    continue
                source, target = stored[cell]
                outcome.measures["kl_rounding"] = self._shared_results.model_cache.kl_rounding
                kept = source.dictionary.stored
                scores = {name: values.cpu()[kept].tolist() for name, values in outcome.scores.items()}
                result = results.Result(
                    source.id,
                    target.id,
                    activations.network.intervention,
                    parameters,
                    outcome.measures,
                    scores,
                    (self._k, kept.tolist()) if isinstance(source.dictionary, SparseDictionary) else None,
                )
                finished.append(Finished(cell, outcome, result))
            if finished:
                self._publish(finished)
            self._close([one.cell for one in finished])

    def _on_target(self, work: Callable[[Activations], None]) -> None:
        self._shared_results.model_cache.run(self._first.target_id, self._input, self._layers, work)

    @property
    def _input(self) -> Input:
        return self._shared_results.input(self._first.input_id, *self._site)

    def _still_open(self, cells: Sequence[queue.ClaimedCell]) -> list[queue.ClaimedCell]:
        return [cell for cell in cells if cell in self.open]

    def _close(self, cells: Sequence[queue.ClaimedCell]) -> None:
        self.open = [cell for cell in self.open if cell not in cells]

    def _fail(self, cells: Sequence[queue.ClaimedCell], error: Exception) -> None:
        self._signals.check()
        if isinstance(error, REFUSALS):
            raise error
        if _lacks_a_row(error):
            raise Superseded from error
        cells = self._still_open(cells)
        self._close(cells)
        if isinstance(error, CannotRunHere):
            self._decline(cells, error)
            return
        permanent = isinstance(error, EngineError | Changed | Damaged)
        cause = told = str(error)
        if not permanent and not isinstance(error, CdtrackError):
            cause = f"{type(error).__name__}: {first_line(error)}"
            told = cause + "\n\n" + "".join(traceback.format_exception(error, limit=-6, chain=False))
        if isinstance(error, torch.AcceleratorError):
            retry.database(queue.crash, self._database, cells, told)
            raise DeviceFailed(f"The GPU has failed: {first_line(error)}. Start the worker again.") from error
        if retry.database(queue.fail, self._database, cells, told, permanent):
            which = f"Cell {cells[0].id}" if len(cells) == 1 else f"{len(cells)} cells"
            log.warning("%s failed: %s", which, cause)


def _is_fatal(error: Exception) -> bool:
    return isinstance(error, (*REFUSALS, torch.AcceleratorError)) or _lacks_a_row(error)


def _lacks_a_row(error: Exception) -> bool:
    return isinstance(error, shared.Gone) or isinstance(
        getattr(error, "orig", None), psycopg.errors.ForeignKeyViolation
    )
