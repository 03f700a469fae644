"""Budgets, dictionaries, and their concepts' profiles and effects: read if stored, else computed here. No cell waits for another."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from torch import Tensor

from cdtrack.db import effects, lost, profiles, saved, shared, tables
from cdtrack.db.shared import DictionaryKey, SiteKey
from cdtrack.domain import methods
from cdtrack.domain.catalogue import ALL
from cdtrack.domain.store import Artifact
from cdtrack.tracking import artifacts
from cdtrack_runner.engine.decompose import Given, decompose
from cdtrack_runner.engine.dictionaries import budget, dictionary, registry
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary, Dictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.evaluation import concept_effects, concepts, logit_lens
from cdtrack_runner.engine.intervention.activations import Activations, Progress
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.inputs import Input, Inputs
from cdtrack_runner.worker.model_cache import ModelCache
from cdtrack_runner.worker.shared_files import SharedFiles
from cdtrack_runner.worker.weights import CannotRunHere, Changed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredDictionary:
    id: int
    dictionary: AnyDictionary


class _Made(NamedTuple):
    quality: dict[str, Any]
    file: Artifact
    strongest: list[dict[str, Any]]


def _key_of(row: sa.Row) -> DictionaryKey:
    return DictionaryKey(*(row._mapping[one.name] for one in fields(DictionaryKey)))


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
        self._database, self._progress = database, progress
        self.model_cache, self.files = model_cache, SharedFiles(database, store, archive)
        self._inputs = Inputs(database, self.files, progress)
        self.input, self._recent_weights = self._inputs.get, lru_cache(8)(self._read_saved_weights)
        self.forget_collected = self._inputs.forget_collected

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

        def fit(activations: Activations, given: Input, applied: Given | None) -> _Made:
            self._site(activations, key.of_site)
            fitted, quality = decompose(activations, key.layer, key.method, key.k, given.seed, applied)
            name = registry.name_of(key.method)
            if quality.rank < key.k and applied is None and isinstance(fitted, Dictionary):
                log.warning(
                    "At layer %d, %s finds only %d live concepts of %d. The others' gates close at no cost.",
                    *(key.layer, name, quality.rank, key.k),
                )
            changed = {
                f"changed.{split}": one.changed
                for split, one in given.examples.items()
                if one.changed is not None
            }
            # A saved autoencoder's weights have a file already.
            packed = fitted.pack_codes() if methods.saved_digests(key.method) else fitted.pack()
            file = self.files.upload(f"dictionary-{name}-layer{key.layer}", packed | changed)
            strongest = _placed(concepts.strongest(fitted, given.examples["train"], given.train_spans), given)
            return _Made(asdict(quality), file, strongest)

        # First, since its loss is none that fitting could mend.
        self._saved_weights(key.method)
        while True:
            if found := retry.database(shared.dictionary, self._database, key):
                with suppress(artifacts.Lost):
                    return StoredDictionary(
                        found.id, self._stored_dictionary(found.file, key.method, key.positions)
                    )
            given = self.input(key.input_id, key.site, key.positions)
            applied, text_id = self._applied(key, given, layers)
            made = self.model_cache.run(
                key.checkpoint_id, given, layers, partial(fit, given=given, applied=applied)
            )
            if found and self.files.is_back(found.file, made.file):
                retry.database(lost.match_again, self._database, found.id)
                continue
            if found:
                cause = "A dictionary is lost, and the results that rest on it cannot be computed again."
                try:
                    self.supersede(found.artifact_id)
                except CannotRunHere as error:
                    # It may name a checkpoint that this cell does not have, which would be claimed again at once.
                    raise CannotRunHere(key.checkpoint_id, f"{cause} {error}") from error
                except Changed as error:
                    raise EngineError(f"{cause} {error}") from error
            retry.database(shared.add_dictionary, self._database, key, *made, text_id)

    def supersede(self, artifact_id: int) -> None:
        """Only if this worker could compute those results again: an old number is better than none."""
        used, needed = retry.database(lost.dictionaries_used, self._database, artifact_id), set()
        for input_id in {row.input_id for row in used}:
            self._inputs.token_ids(input_id)
        for row in used:
            self._saved_weights(row.method)
            if row.is_target or not self.files.is_there(Artifact(row.run_id, row.path, row.sha256)):
                needed.add((row.checkpoint_id, row.input_id))
        for checkpoint_id, input_id in sorted(needed):
            self.model_cache.load(checkpoint_id, self.input(input_id, "mlp", "target"))
        if cells := self.files.supersede(artifact_id):
            log.warning(
                "A lost file cannot be made again bit for bit. The %d cells that rest on it are computed again.",
                cells,
            )

    def _applied(
        self, key: DictionaryKey, given: Input, layers: Collection[int]
    ) -> tuple[Given | None, int | None]:
        """With the id of the text's dictionary, if it is that."""
        if weights := self._saved_weights(key.method):
            return Autoencoder.unpack(weights), None
        if not given.fit_input_id:
            return None, None
        of_text = self.dictionary(replace(key, input_id=given.fit_input_id), layers)
        row = retry.database(shared.row, self._database, tables.dictionaries, of_text.id)
        quality = dictionary.Quality(*(row._mapping[one.name] for one in fields(dictionary.Quality)))
        return (of_text.dictionary, quality), of_text.id

    def _read_saved_weights(self, method: str) -> dict[str, Tensor]:
        """On the device, where all checkpoints' dictionaries then share them."""
        (digest,) = methods.saved_digests(method)
        file = retry.database(saved.file, self._database, digest)
        assert file, "Enqueue uploads it before it adds a cell."
        try:
            weights = self.files.download(file)
        except artifacts.Lost:
            raise artifacts.Damaged(
                "A saved autoencoder's file is lost. Enqueue its study again, which uploads it, and run `cdtrack retry`."
            ) from None
        return {name: one.to(self.model_cache.device) if one.ndim else one for name, one in weights.items()}

    def _saved_weights(self, method: str) -> dict[str, Tensor]:
        return self._recent_weights(method) if methods.saved_digests(method) else {}

    def fit_on_text(self, key: DictionaryKey, layers: Collection[int]) -> None:
        """For a task that is fitted on the text. Done for all its dictionaries first, the text is read only once."""
        of_text = self.input(key.input_id, key.site, key.positions).fit_input_id
        if (
            of_text
            and not methods.saved_digests(key.method)
            and retry.database(shared.dictionary, self._database, key) is None
        ):
            self.dictionary(replace(key, input_id=of_text), layers)

    def measure_effects(self, dictionary_id: int, layers: Collection[int]) -> None:
        """Unless they are stored."""
        if retry.database(effects.exist, self._database, dictionary_id):
            return
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        given, stored = (
            self.input(row.input_id, row.site, row.positions),
            self.dictionary(_key_of(row), layers),
        )
        if stored.id != dictionary_id:
            raise shared.Gone("The dictionary was lost, and has been replaced.")
        fitted = stored.dictionary

        def measure(activations: Activations) -> list[concept_effects.ConceptEffect]:
            activations.progress("measuring effects", 0, 1)
            placed = fitted.to(activations.device, activations.all_positions)
            return concept_effects.measure(activations, row.layer, placed, given.seed)

        found = self.model_cache.run(row.checkpoint_id, given, layers, measure)
        shown = [one.concept for one in found if one.effect is not None and given.examples["train"].is_task]
        prompts = _placed(concepts.extremes(fitted, given.examples["train"], shown), given)
        retry.database(effects.add, self._database, dictionary_id, [one._asdict() for one in found], prompts)

    def describe(
        self, dictionary_id: int, layers: Collection[int], known: AnyDictionary | None = None
    ) -> None:
        """Its concepts' profiles and then, from the checkpoint, their tokens; unless they are stored."""
        if retry.database(profiles.exist, self._database, tables.concept_tokens, dictionary_id):
            return
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        given, fitted = (
            self.input(row.input_id, row.site, row.positions),
            known or self.dictionary_by_id(dictionary_id),
        )
        found = concepts.profiles(fitted, given.examples["train"], given.train_spans)
        rows = [one._asdict() | {"positions": [*map(given.position, one.positions)]} for one in found]
        retry.database(profiles.add, self._database, tables.concept_profiles, dictionary_id, rows)

        shown, texts = [one.concept for one in found], self._inputs.token_texts(row.input_id)
        read = self.model_cache.run(
            row.checkpoint_id,
            given,
            layers,
            lambda activations: logit_lens.tokens(activations, fitted.atoms[shown], texts),
        )
        rows = [{"concept": concept, **one._asdict()} for concept, one in zip(shown, read, strict=True)]
        retry.database(profiles.add, self._database, tables.concept_tokens, dictionary_id, rows)

    def mend_token_ids(self, input_id: str) -> None:
        self._inputs.token_ids(input_id)

    def mend_dictionary(self, dictionary_id: int) -> None:
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        self.dictionary(_key_of(row), [row.layer])

    def dictionary_by_id(self, dictionary_id: int) -> AnyDictionary:
        row = retry.database(shared.row, self._database, tables.dictionaries, dictionary_id)
        return self._stored_dictionary(
            retry.database(shared.artifact, self._database, row.artifact_id), row.method, row.positions
        )

    def _site(self, activations: Activations, key: SiteKey) -> sa.Row:
        while (site := retry.database(shared.site, self._database, key)) is None:
            train = activations.activation("train", key.layer)
            self._progress("estimating the dimension", 0, 1)
            dimension = budget.dimension(train, key.positions == ALL)
            module = activations.network.anatomy.site_path(key.layer)
            retry.database(shared.add_site, self._database, key, module, dimension)
        return site

    def _stored_dictionary(self, file: Artifact, method: str, positions: str) -> AnyDictionary:
        return dictionary.unpack(
            self._saved_weights(method) | self.files.download(file, mapped=positions == ALL)
        )
