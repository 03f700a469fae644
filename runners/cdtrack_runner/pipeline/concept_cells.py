"""Cells of the kind `concepts`: each fits a mask over a dictionary's concepts, and measures what the mask keeps."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property

from cdtrack.domain import methods
from cdtrack.domain.cells import UNTRAINED, CellDefinition, CellResult, DictionaryKey, SiteKey
from cdtrack.tracking.errors import Damaged
from cdtrack_runner.engine import run as engine_run
from cdtrack_runner.engine.cells import CellRequest, MaskSettings, Outcome
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder, SparseDictionary
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.subject import Subject
from cdtrack_runner.pipeline.group import Finished, Group
from cdtrack_runner.pipeline.model_cache import ModelCache, site_of
from cdtrack_runner.pipeline.shared_results import SharedResults
from cdtrack_runner.pipeline.store import ResultStore, StoredDictionary

log = logging.getLogger(__name__)


class ConceptCells:
    """Computes a group of these cells. They have the same input, target checkpoint, budget and settings."""

    def __init__(self, group: Group, store: ResultStore, model_cache: ModelCache) -> None:
        self._group, self._store, self._model_cache = group, store, model_cache
        self._shared = SharedResults(store, model_cache, {cell.layer for cell in group.open})
        self._target_id: str = group.first.target_id
        self._dictionaries: dict[DictionaryKey, StoredDictionary] = {}

    def run(self) -> None:
        """Chooses K, then gets each dictionary that the cells need, and then fits and measures the masks."""
        group = self._group
        try:
            self._k = self._choose_k()
        except Exception as error:
            group.fail(group.open, error)
            return
        # Only one checkpoint is in memory at a time, and the masks need the target. So the target's dictionaries
        # come last, after those of transfer's sources.
        sources = [cell.checkpoint_id for cell in group.open if cell.checkpoint_id != self._target_id]
        for checkpoint_id in dict.fromkeys([*sources, self._target_id]):
            # Each step is done for all dictionaries before the next step. The model cache holds only one input's
            # activations, and the first step reads the plain text where the others read the task.
            shared = self._shared
            for step in (
                shared.prepare_text_dictionary,
                self._fetch,
                shared.require_fit,
                self._describe,
                self._measure_effects,
            ):
                self._for_each_dictionary(checkpoint_id, step)
        group.attempt(self._compute_masks, group.open)

    def _choose_k(self) -> int:
        first = self._group.first
        if first.checkpoint_id == first.target_id and self._store.budget(first.budget_id).k is None:
            # K is measured on the model's last checkpoint, and is not stored yet. This worker first reads its own
            # checkpoint's activations, which it needs anyway. Meanwhile a worker that has the last checkpoint may
            # store K, and then this one need not load a second checkpoint.
            self._shared.with_subject(_target_site(first), lambda subject: subject.clean.read("train"))
        return self._shared.k(first.budget_id)

    def _keys(self, cell: CellDefinition) -> tuple[DictionaryKey, DictionaryKey]:
        """The keys of the cell's dictionaries in its source and in its target checkpoint.

        They differ only for transfer.
        """
        source_method, target_method = methods.sides(cell.method)
        return (
            DictionaryKey(cell.input_id, cell.checkpoint_id, cell.where, source_method, self._k),
            DictionaryKey(cell.input_id, cell.target_id, cell.where, target_method, self._k),
        )

    def _for_each_dictionary(self, checkpoint_id: str, step: Callable[[DictionaryKey], None]) -> None:
        """Calls `step` for each dictionary of this checkpoint that an open cell needs.

        An error fails the cells that need that dictionary, and the other cells go on.
        """
        needed = dict.fromkeys(key for cell in self._group.open for key in self._keys(cell))
        keys = [key for key in needed if key.checkpoint_id == checkpoint_id]
        for index, key in enumerate(keys):
            try:
                step(key)
            except Exception as error:
                if self._model_cache.not_loadable == checkpoint_id and not isinstance(error, Damaged):
                    # The checkpoint could not be loaded, so the remaining dictionaries would fail alike.
                    self._fail_cells_that_need(set(keys[index:]), error)
                    return
                self._fail_cells_that_need({key}, error)

    def _fail_cells_that_need(self, keys: set[DictionaryKey], error: Exception) -> None:
        self._group.fail([cell for cell in self._group.open if keys.intersection(self._keys(cell))], error)

    def _fetch(self, key: DictionaryKey) -> None:
        self._dictionaries[key] = self._shared.dictionary(key)

    def _describe(self, key: DictionaryKey) -> None:
        if self._is_worth_describing(key.checkpoint_id):
            try:
                self._shared.describe(self._dictionaries[key])
            except EngineError as error:
                # No measure depends on the promoted tokens, so the cells go on.
                log.warning("The concepts of layer %d get no promoted tokens. %s", key.where.layer, error)

    def _measure_effects(self, key: DictionaryKey) -> None:
        if self._is_worth_describing(key.checkpoint_id) and self._wants_effects:
            self._shared.measure_effects(self._dictionaries[key])

    def _is_worth_describing(self, checkpoint_id: str) -> bool:
        """Whether to store the profiles, tokens and effects of this checkpoint's concepts now.

        That needs the model. The target is loaded anyway, but a source of transfer is not loaded for this alone. An
        untrained control is never described.
        """
        controls = {cell.checkpoint_id for cell in self._group.open if UNTRAINED in cell.settings}
        return checkpoint_id in {self._target_id, self._model_cache.loaded} - controls

    @cached_property
    def _wants_effects(self) -> bool:
        """Whether to measure each concept's own effect: always for a task, and on plain text if a study asks for it."""
        is_task = self._shared.input(_target_site(self._group.first)).examples["test"].is_task
        return is_task or self._store.wants_effects([cell.id for cell in self._group.open])

    def _compute_masks(self, cells: Sequence[CellDefinition]) -> None:
        # If memory runs out, `in_portions` is called again. By then some of the cells may have finished.
        def in_portions(subject: Subject) -> None:
            for portion in self._portions(subject, self._group.still_open(cells)):
                self._run_engine(subject, portion)

        self._shared.with_subject(_target_site(cells[0]), in_portions)

    def _portions(self, subject: Subject, cells: Sequence[CellDefinition]) -> Iterator[list[CellDefinition]]:
        """Splits the cells into portions whose dictionaries fit on the GPU together. On a CPU there is one portion."""
        if subject.device.type == "cpu":
            yield from [list(cells)] if cells else ()
            return
        room = subject.chunker.limits.dictionaries
        portion: list[CellDefinition] = []
        sizes: dict[Hashable, int] = {}
        for cell in sorted(cells, key=lambda cell: (cell.layer, cell.method)):
            sizes_of_cell = {
                _weights_of(key): self._dictionaries[key].dictionary.bytes_moved(subject.all_positions)
                for key in self._keys(cell)
            }
            if (
                portion
                and sizes_of_cell.keys() - sizes.keys()
                and sum((sizes | sizes_of_cell).values()) > room
            ):
                yield portion
                portion, sizes = [], {}
            portion.append(cell)
            sizes |= sizes_of_cell
        if portion:
            yield portion

    def _on_device(
        self, subject: Subject, cells: Sequence[CellDefinition]
    ) -> dict[DictionaryKey, AnyDictionary]:
        """The cells' dictionaries on the device. An autoencoder that several of them share is copied there once."""
        autoencoders: dict[Hashable, Autoencoder] = {}
        moved = {}
        for key in {key for cell in cells for key in self._keys(cell)}:
            dictionary = self._dictionaries[key].dictionary
            if isinstance(dictionary, SparseDictionary):
                if _weights_of(key) not in autoencoders:
                    autoencoders[_weights_of(key)] = dictionary.autoencoder.to(subject.device)
                dictionary = replace(dictionary, autoencoder=autoencoders[_weights_of(key)])
            moved[key] = dictionary.to(subject.device, subject.all_positions)
        return moved

    def _run_engine(self, subject: Subject, cells: Sequence[CellDefinition]) -> None:
        on_device = self._on_device(subject, cells)
        cell_of_request = {
            CellRequest(
                site_of(cell.where),
                cell.objective,
                cell.penalty,
                *(on_device[key] for key in self._keys(cell)),
            ): cell
            for cell in cells
        }
        first = self._group.first
        seed = self._shared.input(_target_site(first)).definition.seed
        for wave in engine_run.run(subject, list(cell_of_request), _mask_settings(first), seed):
            finished = []
            for outcome in wave:
                cell = cell_of_request[outcome.cell]
                if name := outcome.not_finite():
                    cause = f"The cell's {name} came out non-finite, at layer {cell.layer}."
                    self._group.fail([cell], EngineError(cause))
                else:
                    finished.append(Finished(cell, self._result(cell, outcome, subject), outcome.artifacts))
            self._group.finish(finished)

    def _result(self, cell: CellDefinition, outcome: Outcome, subject: Subject) -> CellResult:
        source, target = (self._dictionaries[key] for key in self._keys(cell))
        scored = source.dictionary.stored
        return CellResult(
            source.id,
            target.id,
            subject.network.intervention,
            sum(weight.numel() for weight in subject.network.anatomy.model.parameters()),
            self._k,
            outcome.measures | {"kl_rounding": self._model_cache.kl_rounding},
            {name: values.cpu()[scored].tolist() for name, values in outcome.scores.items()},
            scored.tolist() if isinstance(source.dictionary, SparseDictionary) else None,
            outcome.resamples,
        )


def _weights_of(key: DictionaryKey) -> Hashable:
    """A key that is equal for dictionaries with the same weights, such as one saved autoencoder at several checkpoints."""
    return key.method if methods.saved_digests(key.method) else key


def _target_site(cell: CellDefinition) -> SiteKey:
    return SiteKey(cell.input_id, cell.target_id, cell.where)


def _mask_settings(cell: CellDefinition) -> MaskSettings:
    """The cell's settings that concern the fit. Its others name the site, the positions and the model's dtype."""
    names = {setting.name for setting in fields(MaskSettings)}
    return MaskSettings(**{name: value for name, value in cell.settings.items() if name in names})
