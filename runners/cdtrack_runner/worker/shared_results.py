"""Token ids, budgets, dictionaries and effects: read if stored, else computed here. No cell waits for another."""

import logging
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack.audit import token_ids
from cdtrack.db import audits, effects, shared, tables
from cdtrack.db.shared import DictionaryKey
from cdtrack.domain.catalogue import SPLITS
from cdtrack.domain.store import Artifact
from cdtrack.tracking import artifacts
from cdtrack_runner.engine import examples
from cdtrack_runner.engine.dictionaries import budget, dictionary
from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.evaluation import concept_effects, concepts
from cdtrack_runner.engine.intervention.activations import Activations, Progress
from cdtrack_runner.engine.model import loading
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.model_cache import Input, ModelCache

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
        self.input = lru_cache(4)(self._input)

    def stored_k(self, budget_id: str) -> int | None:
        return retry.database(shared.row, self._database, tables.budgets, budget_id).k

    def k(self, budget_id: str, layers: Collection[int]) -> int:
        """`layers` are read in the same pass, in case the pinned checkpoint is the next to be run."""
        pinned = retry.database(shared.row, self._database, tables.budgets, budget_id)

        def measure(activations: Activations) -> budget.Budget:
            found = [
                self._site(activations, pinned.input_id, pinned.checkpoint_id, layer).twonn
                for layer in pinned.layers
            ]
            train_size, width = activations.activation("train", pinned.layers[0]).shape
            return budget.choose(found, width, train_size)

        if pinned.k is not None:
            return pinned.k
        given = self.input(pinned.input_id)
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
            self._site(activations, key.input_id, key.checkpoint_id, key.layer)
            by_split = {split: activations.activation(split, key.layer) for split in SPLITS}
            activations.progress(f"fitting {key.method} at layer {key.layer}", 0, 1)
            if of_text is None:
                fitted, quality = dictionary.fit(key.method, by_split, key.k, given.seed)
            else:
                fitted, error = dictionary.applied(
                    key.method, of_text.dictionary.to(activations.device), by_split
                )
                row = retry.database(shared.row, self._database, tables.dictionaries, of_text.id)
                quality = dictionary.Quality(row.rank, row.iterations, row.converged, error)
            if quality.rank < key.k and of_text is None:
                log.warning(
                    "At layer %d, %s finds only %d live concepts of %d. The others' gates close at no cost.",
                    *(key.layer, key.method, quality.rank, key.k),
                )
            file = self._upload(f"dictionary-{key.method}-layer{key.layer}", fitted.pack())
            strongest = _placed(concepts.strongest(fitted, activations.examples["train"]), given)
            retry.database(shared.add_dictionary, self._database, key, asdict(quality), file, strongest)

        while (found := retry.database(shared.dictionary, self._database, key)) is None:
            given = self.input(key.input_id)
            of_text = (
                self.dictionary(replace(key, input_id=given.fit_input_id), layers)
                if given.fit_input_id
                else None
            )
            self.model_cache.run(key.checkpoint_id, given, layers, partial(fit, given=given, of_text=of_text))
        return StoredDictionary(found[0], Dictionary.unpack(self._download(found[1])))

    def fit_on_text(self, key: DictionaryKey, layers: Collection[int]) -> None:
        """For a task that is fitted on the text. Done for all its dictionaries first, the text is read only once."""
        of_text = self.input(key.input_id).fit_input_id
        if of_text and retry.database(shared.dictionary, self._database, key) is None:
            self.dictionary(replace(key, input_id=of_text), layers)

    def measure_effects(self, dictionary_id: int, layers: Collection[int]) -> None:
        """Unless they are stored."""
        if retry.database(effects.exist, self._database, dictionary_id):
            return
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        given, fitted = self.input(row.input_id), self.dictionary_by_id(dictionary_id)

        def measure(activations: Activations) -> list[concept_effects.ConceptEffect]:
            activations.progress("measuring effects", 0, 1)
            return concept_effects.measure(activations, row.layer, fitted.to(activations.device), given.seed)

        found = self.model_cache.run(row.checkpoint_id, given, layers, measure)
        shown = [one.concept for one in found if one.effect is not None and given.examples["train"].is_task]
        prompts = _placed(concepts.extremes(fitted, shown), given)
        retry.database(effects.add, self._database, dictionary_id, [one._asdict() for one in found], prompts)

    def dictionary_by_id(self, dictionary_id: int) -> Dictionary:
        artifact_id = retry.database(
            shared.row, self._database, tables.dictionaries, dictionary_id
        ).artifact_id
        return Dictionary.unpack(self._download(retry.database(shared.artifact, self._database, artifact_id)))

    def _site(self, activations: Activations, input_id: str, checkpoint_id: str, layer: int) -> sa.Row:
        while (site := retry.database(shared.site, self._database, input_id, checkpoint_id, layer)) is None:
            train = activations.activation("train", layer)
            self._progress("estimating the dimension", 0, 1)
            dimension = budget.twonn(train)
            module = activations.network.anatomy.site_path(layer)
            retry.database(shared.add_site, self._database, input_id, checkpoint_id, layer, module, dimension)
        return site

    def _input(self, input_id: str) -> Input:
        given = retry.database(shared.row, self._database, tables.inputs, input_id)
        while (file := retry.database(shared.token_ids, self._database, input_id)) is None:
            made = self._upload("token-ids", examples.pack(self._tokenize(given)))
            retry.database(shared.add_token_ids, self._database, input_id, made)
        tensors = self._download(file)
        while (check := retry.database(audits.input_check, self._database, input_id)) is None:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            right = retry.database(token_ids.are_right, self._database, given, arrays)
            retry.database(
                audits.record_input, self._database, input_id, right, token_ids.count_repeats(arrays)
            )
        if not check.right_ids:
            raise EngineError(audits.WRONG_IDS)
        if check.leaked_test or check.leaked_calibration:
            log.warning(
                "%d test and %d calibration examples have the very token ids of an example in an earlier split.",
                check.leaked_test,
                check.leaked_calibration,
            )
        positions = [row.position for row in self._task_examples(given, "train")] if given.reading else None
        return Input(
            input_id, given.kind, given.seed, examples.unpack(tensors), given.fit_input_id, positions
        )

    def _task_examples(self, given: sa.Row, split: str) -> Sequence[Any]:
        return retry.database(shared.task_examples, self._database, given.id, split)

    def _tokenize(self, given: sa.Row) -> examples.Examples:
        if given.reading:
            return {
                split: examples.of_task(self._task_examples(given, split), given.tokens) for split in SPLITS
            }
        self._progress("tokenizing", 0, 1)
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in retry.database(
                shared.tokenizer_files, self._database, given.tokenizer_id
            ).items():
                Path(scratch, Path(name).name).write_bytes(content)
            tokenizer = loading.load_tokenizer(Path(scratch))
            made = {}
            for split in SPLITS:
                rows = retry.database(shared.passages, self._database, given.dataset_id, split)
                texts, documents = [row.text for row in rows], [row.document for row in rows]
                made[split] = examples.tokenize(
                    tokenizer, texts, documents, given.kind, given.tokens, given.seed
                )
        return made

    def _upload(self, name: str, tensors: Mapping[str, Tensor]) -> Artifact:
        return retry.mlflow(self._store.put_shared, name, serialised(tensors))

    def _download(self, file: Artifact) -> dict[str, Tensor]:
        return safetensors.torch.load(retry.mlflow(self._archive.get, file))
