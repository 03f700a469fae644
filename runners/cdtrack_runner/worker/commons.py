"""Token ids, budgets and dictionaries: read if stored, else computed here. No cell waits for another."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import safetensors.torch
import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack import artifacts
from cdtrack.catalogue import SPLITS
from cdtrack.db import shared, tables
from cdtrack.db.shared import DictionaryKey
from cdtrack_runner.engine import budget, concepts, dictionary, examples, loading
from cdtrack_runner.engine.dictionary import Dictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.subject import Progress, Subject
from cdtrack_runner.worker.bench import Bench, Input
from cdtrack_runner.worker.services import database, mlflow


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


class Commons:
    def __init__(
        self,
        engine: sa.Engine,
        store: artifacts.Store,
        archive: artifacts.Archive,
        bench: Bench,
        progress: Progress,
    ) -> None:
        self._engine, self._store, self._archive, self._progress = engine, store, archive, progress
        self.bench = bench
        self.input = lru_cache(4)(self._input)

    def stored_k(self, budget_id: str) -> int | None:
        return database(shared.row, self._engine, tables.budgets, budget_id).k

    def k(self, budget_id: str, layers: Collection[int]) -> int:
        """`layers` are read in the same pass, in case the pinned checkpoint is the next to be run."""
        pinned = database(shared.row, self._engine, tables.budgets, budget_id)

        def measure(subject: Subject) -> budget.Budget:
            found = [
                self._site(subject, pinned.input_id, pinned.checkpoint_id, layer).twonn
                for layer in pinned.layers
            ]
            train_size, width = subject.activation("train", pinned.layers[0]).shape
            return budget.choose(found, width, train_size)

        if pinned.k is not None:
            return pinned.k
        given = self.input(pinned.input_id)
        try:
            chosen = self.bench.run(pinned.checkpoint_id, given, {*pinned.layers, *layers}, measure)
        except EngineError as error:
            raise EngineError(
                f"The model's last checkpoint, which gives K, cannot be used. {error}"
            ) from error
        return database(shared.settle_budget, self._engine, budget_id, **asdict(chosen))

    def dictionary(self, key: DictionaryKey, layers: Collection[int]) -> StoredDictionary:
        """Always the stored one, so that all objectives of a site use the very same, whoever runs them."""

        def fit(subject: Subject) -> None:
            self._site(subject, key.input_id, key.checkpoint_id, key.layer)
            activations = {split: subject.activation(split, key.layer) for split in SPLITS}
            subject.progress(f"fitting {key.method} at layer {key.layer}", 0, 1)
            fitted, quality = dictionary.fit(key.method, activations, key.k, self.input(key.input_id).seed)
            file = self._upload(f"dictionary-{key.method}-layer{key.layer}", fitted.pack())
            strongest = [row._asdict() for row in concepts.strongest(fitted, subject.examples["train"])]
            database(shared.add_dictionary, self._engine, key, asdict(quality), file, strongest)

        while (found := database(shared.dictionary, self._engine, key)) is None:
            self.bench.run(key.checkpoint_id, self.input(key.input_id), layers, fit)
        return StoredDictionary(found[0], Dictionary.unpack(self._download(found[1])))

    def dictionary_by_id(self, dictionary_id: int) -> Dictionary:
        artifact_id = database(shared.row, self._engine, tables.dictionaries, dictionary_id).artifact_id
        return Dictionary.unpack(self._download(database(shared.artifact, self._engine, artifact_id)))

    def _site(self, subject: Subject, input_id: str, checkpoint_id: str, layer: int) -> sa.Row:
        while (site := database(shared.site, self._engine, input_id, checkpoint_id, layer)) is None:
            train = subject.activation("train", layer)
            self._progress("estimating the dimension", 0, 1)
            dimension = budget.twonn(train)
            module = subject.network.anatomy.site_path(layer)
            database(shared.add_site, self._engine, input_id, checkpoint_id, layer, module, dimension)
        return site

    def _input(self, input_id: str) -> Input:
        given = database(shared.row, self._engine, tables.inputs, input_id)
        while (file := database(shared.token_ids, self._engine, input_id)) is None:
            made = examples.pack(self._tokenize(given))
            database(shared.add_token_ids, self._engine, input_id, self._upload("token-ids", made))
        return Input(input_id, given.kind, given.seed, examples.unpack(self._download(file)))

    def _tokenize(self, given: sa.Row) -> examples.Examples:
        self._progress("tokenizing", 0, 1)
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in database(shared.tokenizer_files, self._engine, given.tokenizer_id).items():
                Path(scratch, Path(name).name).write_bytes(content)
            tokenizer = loading.load_tokenizer(Path(scratch))
            made = {}
            for split in SPLITS:
                rows = database(shared.passages, self._engine, given.dataset_id, split)
                texts, documents = [row.text for row in rows], [row.document for row in rows]
                made[split] = examples.tokenize(
                    tokenizer, texts, documents, given.kind, given.tokens, given.seed
                )
        return made

    def _upload(self, name: str, tensors: Mapping[str, Tensor]) -> artifacts.Artifact:
        return mlflow(self._store.put_shared, name, serialised(tensors))

    def _download(self, file: artifacts.Artifact) -> dict[str, Tensor]:
        return safetensors.torch.load(mlflow(self._archive.get, file))
