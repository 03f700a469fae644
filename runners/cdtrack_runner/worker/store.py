"""The pipeline's `ResultStore` for a worker: rows in PostgreSQL, and tensors in MLflow.

`pipeline/store.py` says what the methods do. This store also waits while either service is down, and makes a
dictionary again if its file is lost.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from functools import lru_cache
from typing import TypeVar

import sqlalchemy as sa
from torch import Tensor

from cdtrack.db import effects, lost, profiles, saved, shared, tables
from cdtrack.domain import methods
from cdtrack.domain.catalogue import ALL
from cdtrack.domain.cells import DictionaryKey, SiteKey, Where
from cdtrack.domain.plan import Budget
from cdtrack.domain.store import Artifact
from cdtrack.tracking.errors import Damaged, Lost
from cdtrack_runner.engine.dictionaries import dictionary, registry
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.progress import Progress
from cdtrack_runner.pipeline.errors import CannotRunHere
from cdtrack_runner.pipeline.inputs import Inputs
from cdtrack_runner.pipeline.model_cache import ModelCache
from cdtrack_runner.pipeline.store import FittedDictionary, MeasuredSite, StoredDictionary, TableRows
from cdtrack_runner.worker import weights
from cdtrack_runner.worker.files import Files
from cdtrack_runner.worker.inputs import DatabaseInputs

log = logging.getLogger(__name__)

T = TypeVar("T")


class DatabaseStore:
    def __init__(
        self, database: sa.Engine, files: Files, model_cache: ModelCache, progress: Progress
    ) -> None:
        """`database` must come from `retry.patient`, so that its statements wait out an outage."""
        self.database, self.files, self.model_cache = database, files, model_cache
        self.inputs = Inputs(DatabaseInputs(database, files), progress)
        self._recent_weights = lru_cache(8)(self._download_saved_weights)

    def forget_deleted_inputs(self, input_id: str) -> None:
        """Empties the cache of inputs if the database no longer has this input's token ids, so that they are stored again.

        That happens if `db gc` has deleted the input, and a study has then enqueued it anew.
        """
        text_input_id = shared.row(self.database, tables.inputs, input_id).fit_input_id
        needed = {input_id, text_input_id or input_id}
        if not all(shared.token_ids(self.database, needed_id) for needed_id in needed):
            self.inputs.forget()

    def budget(self, budget_id: str) -> Budget:
        return Budget.of(shared.row(self.database, tables.budgets, budget_id)._mapping)

    def settle_budget(self, budget_id: str, k: int, low: int, high: int) -> int:
        return shared.settle_budget(self.database, budget_id, k, low, high)

    def site(self, key: SiteKey, measure: Callable[[], MeasuredSite]) -> MeasuredSite:
        while (row := shared.site(self.database, key)) is None:
            shared.add_site(self.database, key, **asdict(measure()))
        return _from_row(MeasuredSite, row)

    def saved_autoencoder(self, method: str) -> Autoencoder | None:
        tensors = self._saved_weights(method)
        return Autoencoder.unpack(tensors) if tensors else None

    def fits_somewhere(self, key: DictionaryKey) -> bool:
        return saved.fits_somewhere(self.database, key)

    def checkpoints_served(self, key: DictionaryKey) -> list[str]:
        return saved.checkpoints_served(self.database, key)

    def has_dictionary(self, key: DictionaryKey) -> bool:
        return shared.dictionary(self.database, key) is not None

    def dictionary(self, key: DictionaryKey, fit: Callable[[], FittedDictionary]) -> StoredDictionary:
        """Downloads the stored dictionary. If there is none, or its file is lost, it calls `fit` and stores the result.

        A new fit that equals the lost file byte for byte restores it. Any other replaces it, and the cells that
        used the lost dictionary are computed again.
        """
        # Raises now if a saved autoencoder's weights are lost, since no fit could bring those back.
        self._saved_weights(key.method)
        # Each round ends by reading what is stored, since another worker's dictionary may have been stored first.
        while True:
            if row := shared.dictionary(self.database, key):
                with suppress(Lost):
                    return self._download_dictionary(row)
            fitted = fit()
            file = self._upload_dictionary(key, fitted)
            if row and self.files.recover(_file_of(row), file):
                lost.match_again(self.database, row.id)
                continue
            if row:
                self._discard_dictionary(row)
            shared.add_dictionary(
                self.database, key, asdict(fitted.quality), file, fitted.strongest, fitted.text_id
            )

    def dictionary_by_id(self, dictionary_id: int) -> StoredDictionary:
        """Unlike `dictionary`, it fits nothing, and raises `Lost` if the file is lost."""
        return self._download_dictionary(shared.dictionary_by_id(self.database, dictionary_id))

    def key_of(self, dictionary_id: int) -> DictionaryKey:
        return _key_of(shared.dictionary_by_id(self.database, dictionary_id))

    def add_profiles(self, dictionary_id: int, rows: TableRows) -> None:
        profiles.add(self.database, tables.concept_profiles, dictionary_id, rows)

    def has_tokens(self, dictionary_id: int) -> bool:
        return profiles.exist(self.database, tables.concept_tokens, dictionary_id)

    def add_tokens(self, dictionary_id: int, rows: TableRows) -> None:
        profiles.add(self.database, tables.concept_tokens, dictionary_id, rows)

    def wants_effects(self, cell_ids: Sequence[int]) -> bool:
        return effects.are_asked_for(self.database, cell_ids)

    def has_effects(self, dictionary_id: int) -> bool:
        return effects.exist(self.database, dictionary_id)

    def add_effects(self, dictionary_id: int, rows: TableRows, prompts: TableRows) -> None:
        effects.add(self.database, dictionary_id, rows, prompts)

    def supersede(self, artifact_id: int) -> None:
        """Sends the cells whose results depend on a lost file back to the queue, to be computed again.

        Their old results should not be withdrawn unless new ones can replace them. So this first loads every input
        and checkpoint that those cells need, and raises if one cannot be loaded.
        """
        used = lost.dictionaries_used(self.database, artifact_id)
        for input_id in {row.input_id for row in used}:
            self.inputs.token_ids(input_id)
        to_load = set()
        for row in used:
            self._saved_weights(row.method)
            # Transfer needs its source checkpoint only if that checkpoint's dictionary is lost too.
            if row.is_target or not self.files.is_intact(_file_of(row)):
                to_load.add((row.checkpoint_id, row.input_id))
        for checkpoint_id, input_id in sorted(to_load):
            self.model_cache.load(checkpoint_id, self.inputs.get(input_id))
        if run_ids := lost.supersede(self.database, artifact_id):
            self.files.end_runs(dict.fromkeys(run_ids, "KILLED"))
            log.warning(
                "A lost file cannot be made again bit for bit. The %d cells that rest on it are computed again.",
                len(run_ids),
            )

    def _discard_dictionary(self, row: sa.Row) -> None:
        """Deletes a lost dictionary that the new fit does not equal. Its cells are computed again, so the two never mix."""
        cause = "A dictionary is lost, and the results that rest on it cannot be computed again."
        try:
            self.supersede(row.artifact_id)
        except CannotRunHere as error:
            # The worker must avoid the dictionary's own checkpoint, or it would claim the same cells again at once.
            raise CannotRunHere(row.checkpoint_id, f"{cause} {error}") from error
        except weights.Changed as error:
            raise EngineError(f"{cause} {error}") from error

    def _upload_dictionary(self, key: DictionaryKey, fitted: FittedDictionary) -> Artifact:
        # A saved autoencoder's weights have a file of their own, so only its codes are written.
        is_saved = methods.saved_digests(key.method)
        tensors = fitted.dictionary.pack_codes() if is_saved else fitted.dictionary.pack()
        tensors |= self.inputs.get(key.input_id, key.where.positions).changed_positions()
        return self.files.upload(f"dictionary-{registry.name_of(key.method)}-layer{key.where.layer}", tensors)

    def _download_dictionary(self, row: sa.Row) -> StoredDictionary:
        saved_weights = self._saved_weights(row.method)
        tensors = saved_weights | self.files.download(_file_of(row), mapped=row.positions == ALL)
        return StoredDictionary(
            row.id, _key_of(row), dictionary.unpack(tensors), _from_row(dictionary.Quality, row)
        )

    def _saved_weights(self, method: str) -> dict[str, Tensor]:
        """Empty unless `method` names a saved autoencoder."""
        return self._recent_weights(method) if methods.saved_digests(method) else {}

    def _download_saved_weights(self, method: str) -> dict[str, Tensor]:
        (digest,) = methods.saved_digests(method)
        file = saved.file(self.database, digest)
        assert file, "Enqueue uploads it before it adds a cell."
        try:
            return self.files.download(file)
        except Lost:
            raise Damaged(
                "A saved autoencoder's file is lost. Enqueue its study again, which uploads it, and run `cdtrack retry`."
            ) from None


def _from_row(value_type: Callable[..., T], row: sa.Row) -> T:
    """A dataclass, from the columns that have its fields' names."""
    return value_type(**{part.name: getattr(row, part.name) for part in fields(value_type)})  # type: ignore[arg-type]


def _key_of(row: sa.Row) -> DictionaryKey:
    return DictionaryKey(row.input_id, row.checkpoint_id, Where.of(row._mapping), row.method, row.k)


def _file_of(row: sa.Row) -> Artifact:
    return Artifact(row.run_id, row.path, row.sha256)
