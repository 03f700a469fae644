"""Budgets, dictionaries and effects: read if stored, else computed here. No cell waits for another."""

import logging
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import safetensors.torch
import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack.db import effects, shared, tables
from cdtrack.db.shared import DictionaryKey, SiteKey
from cdtrack.domain.catalogue import ALL, SPLITS
from cdtrack.domain.store import Artifact
from cdtrack.tracking import artifacts
from cdtrack_runner.engine.dictionaries import budget, dictionary
from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.evaluation import concept_effects, concepts
from cdtrack_runner.engine.intervention.activations import Activations, Progress
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.inputs import Input, Inputs
from cdtrack_runner.worker.model_cache import ModelCache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredDictionary:
    id: int
    dictionary: Dictionary


def serialised(tensors: Mapping[str, Tensor]) -> bytes:
    # Copied, since safetensors refuses views and shared memory.
    return safetensors.torch.save(
        {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
    )


def _placed(rows: Sequence[concepts.Strong | concepts.Extreme], given: Input) -> list[dict[str, Any]]:
    return [row._asdict() | {"position": given.position(row.position)} for row in rows]


class SharedResults:
    def __init__(
        self,
        database: sa.Engine,
        store: artifacts.Store,
        archive: artifacts.Archive,
        model_cache: ModelCache,
        progress: Progress,
    ) -> None:
        self._database, self._store, self._archive, self._progress = database, store, archive, progress
        self.model_cache = model_cache
        self.input = Inputs(database, self._upload, self._download, progress).get

    def stored_k(self, budget_id: str) -> int | None:
        return retry.database(shared.row, self._database, tables.budgets, budget_id).k

    def k(self, budget_id: str, layers: Collection[int]) -> int:
        """`layers` are read in the same pass, in case the pinned checkpoint is the next to be run."""
        pinned = retry.database(shared.row, self._database, tables.budgets, budget_id)

        def measure(activations: Activations) -> budget.Budget:
            found = [
                self._site(
                    activations,
                    SiteKey(pinned.input_id, pinned.checkpoint_id, layer, pinned.site, pinned.positions),
                ).twonn
                for layer in pinned.layers
            ]
            train_size, width = activations.activation("train", pinned.layers[0]).shape
            return budget.choose(found, width, train_size)

        if pinned.k is not None:
            return pinned.k
        given = self.input(pinned.input_id, pinned.site, pinned.positions)
        try:
            chosen = self.model_cache.run(pinned.checkpoint_id, given, {*pinned.layers, *layers}, measure)
        except EngineError as error:
            raise EngineError(
                f"The model's last checkpoint, which gives K, cannot be used. {error}"
            ) from error
        return retry.database(shared.settle_budget, self._database, budget_id, **asdict(chosen))

    def dictionary(self, key: DictionaryKey, layers: Collection[int]) -> StoredDictionary:
        """Always the stored one, so that all objectives of a site use the very same, whoever runs them."""

        def fit(activations: Activations, given: Input, of_text: StoredDictionary | None) -> None:
            self._site(activations, key.of_site)
            by_split = {split: activations.activation(split, key.layer) for split in SPLITS}
            activations.progress(f"fitting {key.method} at layer {key.layer}", 0, 1)
            if of_text is None:
                fitted, quality = dictionary.fit(
                    key.method, by_split, key.k, given.seed, activations.all_positions
                )
            else:
                fitted, error = dictionary.applied(
                    key.method, of_text.dictionary.to(activations.device, activations.all_positions), by_split
                )
                row = retry.database(shared.row, self._database, tables.dictionaries, of_text.id)
                quality = dictionary.Quality(row.rank, row.iterations, row.converged, error)
            if quality.rank < key.k and of_text is None:
                log.warning(
                    "At layer %d, %s finds only %d live concepts of %d. The others' gates close at no cost.",
                    *(key.layer, key.method, quality.rank, key.k),
                )
            changed = {
                f"changed.{split}": one.changed
                for split, one in given.examples.items()
                if one.changed is not None
            }
            file = self._upload(f"dictionary-{key.method}-layer{key.layer}", fitted.pack() | changed)
            strongest = _placed(concepts.strongest(fitted, given.examples["train"], given.train_spans), given)
            retry.database(shared.add_dictionary, self._database, key, asdict(quality), file, strongest)

        while (found := retry.database(shared.dictionary, self._database, key)) is None:
            given = self.input(key.input_id, key.site, key.positions)
            of_text = (
                self.dictionary(replace(key, input_id=given.fit_input_id), layers)
                if given.fit_input_id
                else None
            )
            self.model_cache.run(key.checkpoint_id, given, layers, partial(fit, given=given, of_text=of_text))
        return StoredDictionary(found[0], self._stored_dictionary(found[1], key.positions))

    def fit_on_text(self, key: DictionaryKey, layers: Collection[int]) -> None:
        """For a task that is fitted on the text. Done for all its dictionaries first, the text is read only once."""
        of_text = self.input(key.input_id, key.site, key.positions).fit_input_id
        if of_text and retry.database(shared.dictionary, self._database, key) is None:
            self.dictionary(replace(key, input_id=of_text), layers)

    def measure_effects(self, dictionary_id: int, layers: Collection[int]) -> None:
        """Unless they are stored."""
        if retry.database(effects.exist, self._database, dictionary_id):
            return
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        given, fitted = (
            self.input(row.input_id, row.site, row.positions),
            self.dictionary_by_id(dictionary_id),
        )

        def measure(activations: Activations) -> list[concept_effects.ConceptEffect]:
            activations.progress("measuring effects", 0, 1)
            placed = fitted.to(activations.device, activations.all_positions)
            return concept_effects.measure(activations, row.layer, placed, given.seed)

        found = self.model_cache.run(row.checkpoint_id, given, layers, measure)
        shown = [one.concept for one in found if one.effect is not None and given.examples["train"].is_task]
        prompts = _placed(concepts.extremes(fitted, given.examples["train"], shown), given)
        retry.database(effects.add, self._database, dictionary_id, [one._asdict() for one in found], prompts)

    def dictionary_by_id(self, dictionary_id: int) -> Dictionary:
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        return self._stored_dictionary(
            retry.database(shared.artifact, self._database, row.artifact_id), row.positions
        )

    def _site(self, activations: Activations, key: SiteKey) -> sa.Row:
        while (site := retry.database(shared.site, self._database, key)) is None:
            train = activations.activation("train", key.layer)
            self._progress("estimating the dimension", 0, 1)
            dimension = budget.twonn_of_tokens(train) if key.positions == ALL else budget.twonn(train)
            module = activations.network.anatomy.site_path(key.layer)
            retry.database(shared.add_site, self._database, key, module, dimension)
        return site

    def _upload(self, name: str, tensors: Mapping[str, Tensor]) -> Artifact:
        return retry.mlflow(self._store.put_shared, name, serialised(tensors))

    def _download(self, file: Artifact) -> dict[str, Tensor]:
        return safetensors.torch.load(retry.mlflow(self._archive.get, file))

    def _stored_dictionary(self, file: Artifact, positions: str) -> Dictionary:
        if positions != ALL:
            return Dictionary.unpack(self._download(file))
        # Mapped from a file, since a claim's codes together may be larger than memory.
        with tempfile.NamedTemporaryFile(prefix="cdtrack-") as copy:
            copy.write(retry.mlflow(self._archive.get, file))
            copy.flush()
            return Dictionary.unpack(safetensors.torch.load_file(copy.name))
