"""What cells share: K, dictionaries, and their concepts' profiles, tokens and effects.

Each is read from the store if it is there, and is otherwise computed and stored. So no cell waits for another.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TypeVar

import torch

from cdtrack.domain import methods
from cdtrack.domain.cells import DictionaryKey, SiteKey, Where
from cdtrack_runner.engine.decompose import Given, decompose, train_tokens
from cdtrack_runner.engine.dictionaries import budget, registry
from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.evaluation import concept_effects, concepts, logit_lens
from cdtrack_runner.engine.subject import Subject
from cdtrack_runner.pipeline.inputs import TokenizedInput
from cdtrack_runner.pipeline.model_cache import ModelCache, site_of
from cdtrack_runner.pipeline.store import (
    FittedDictionary,
    MeasuredSite,
    ResultStore,
    StoredDictionary,
    TableRows,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

# A saved autoencoder is checked on this many tokens. Its squared error over their variance may be at most WORST_FIT.
_FIT_TOKENS, WORST_FIT = 4096, 1.0


class SharedResults:
    def __init__(self, store: ResultStore, model_cache: ModelCache, layers: Collection[int]) -> None:
        """`layers` are all the layers that will be asked for, so that one pass over a checkpoint reads them together."""
        self._store, self._model_cache, self._layers = store, model_cache, layers

    def input(self, key: SiteKey) -> TokenizedInput:
        return self._store.inputs.get(key.input_id, key.where.positions)

    def with_subject(
        self, key: SiteKey, work: Callable[[Subject], T], more_layers: Collection[int] = ()
    ) -> T:
        """Calls `work` with the engine's `Subject` for the key's checkpoint and input.

        Loads the checkpoint if need be.
        """
        return self._model_cache.run(key, self.input(key), {*self._layers, *more_layers}, work)

    def k(self, budget_id: str) -> int:
        """The number of concepts: the study's own choice, or else from the intrinsic dimension at the budget's layers."""
        rule = self._store.budget(budget_id)
        if rule.k is not None:
            return rule.k
        assert rule.input_id and rule.checkpoint_id and rule.layers  # noqa: PT018
        keys = [
            SiteKey(rule.input_id, rule.checkpoint_id, Where(layer, **rule.place)) for layer in rule.layers
        ]

        def measure(subject: Subject) -> dict[str, int]:
            dimensions = [self._site(subject, key).twonn for key in keys]
            site = site_of(keys[0].where)
            width, train_size = subject.network.anatomy.rank(site), len(subject.clean.at(site, "train"))
            return asdict(budget.choose(dimensions, width, train_size))

        # The input is read outside the `try`, so that an error in the text is not blamed on the checkpoint.
        self.input(keys[0])
        try:
            chosen = self.with_subject(keys[0], measure, rule.layers)
        except EngineError as error:
            raise EngineError(
                f"The model's last checkpoint, which gives K, cannot be used. {error}"
            ) from error
        return self._store.settle_budget(budget_id, **chosen)

    def dictionary(self, key: DictionaryKey) -> StoredDictionary:
        """The stored dictionary. If there is none, it is fitted and stored first."""
        return self._store.dictionary(key, partial(self._fit, key))

    def prepare_text_dictionary(self, key: DictionaryKey) -> None:
        """For a task that borrows its atoms from plain text: fits the plain text's dictionary, if it will be needed."""
        if (text_key := self._text_key(key)) and not self._store.has_dictionary(key):
            self.dictionary(text_key)

    def require_fit(self, key: DictionaryKey) -> None:
        """Raises if a saved autoencoder does not seem to belong to this site.

        It passes if it reconstructs the activations better than their mean does: in this checkpoint, or in the last
        or the first at which the study uses it. One that was trained on a run's last checkpoint may rightly fit the
        early ones badly. It is judged on all tokens, since at a task's target alone the activations may hardly
        vary.
        """
        autoencoder = self._store.saved_autoencoder(key.method)
        if autoencoder is None or self._store.fits_somewhere(key):
            return

        def error_in(subject: Subject) -> float:
            activations = torch.cat([*train_tokens(subject, site_of(key.where), _FIT_TOKENS)])
            return autoencoder.to(subject.device, activations.dtype).relative_error(activations)

        served, errors = self._store.checkpoints_served(key), []
        for checkpoint_id in dict.fromkeys([key.checkpoint_id, *served[-1:], *served[:1]]):
            errors.append(self.with_subject(replace(key, checkpoint_id=checkpoint_id), error_in))
            if errors[-1] <= WORST_FIT:
                return
        raise EngineError(
            f"The saved autoencoder does not fit layer {key.where.layer}: its error is {min(errors):.3g} times the "
            "activations' variance. Check its model, site, layer and `centred`, and that the study begins or ends "
            "with the checkpoint that it was trained on."
        )

    def describe(self, stored: StoredDictionary) -> None:
        """Stores each concept's profile, and then the tokens that it promotes. Only the tokens need the checkpoint."""
        if self._store.has_tokens(stored.id):
            return
        tokenized = self.input(stored.key)
        profiles = concepts.profiles(stored.dictionary, tokenized.examples["train"], tokenized.train_spans)
        rows = [
            profile._asdict()
            | {"positions": [tokenized.train_passages[example] for example in profile.positions]}
            for profile in profiles
        ]
        self._store.add_profiles(stored.id, rows)

        firing = [profile.concept for profile in profiles]
        atoms, vocabulary = stored.dictionary.atoms[firing], self._store.inputs.token_texts(tokenized.id)
        tokens = self.with_subject(stored.key, lambda subject: logit_lens.tokens(subject, atoms, vocabulary))
        rows = [{"concept": concept, **top._asdict()} for concept, top in zip(firing, tokens, strict=True)]
        self._store.add_tokens(stored.id, rows)

    def measure_effects(self, stored: StoredDictionary) -> None:
        """Stores what ablating each concept alone does and, for a task, the prompts with its extreme codes."""
        if self._store.has_effects(stored.id):
            return
        tokenized = self.input(stored.key)
        train, seed = tokenized.examples["train"], tokenized.definition.seed

        def measure(subject: Subject) -> list[concept_effects.ConceptEffect]:
            subject.progress("measuring effects", 0, 1)
            on_device = stored.dictionary.to(subject.device, subject.all_positions)
            return concept_effects.measure(subject, site_of(stored.key.where), on_device, seed)

        effects = self.with_subject(stored.key, measure)
        measured = [row.concept for row in effects if row.effect is not None] if train.is_task else []
        prompts = _by_passage(concepts.extremes(stored.dictionary, train, measured), tokenized)
        self._store.add_effects(stored.id, [row._asdict() for row in effects], prompts)

    def _fit(self, key: DictionaryKey) -> FittedDictionary:
        tokenized, layer = self.input(key), key.where.layer
        # A saved autoencoder is not fitted here, and neither is a dictionary that a task borrows from plain text.
        # Both only encode this input.
        given: Given | None = self._store.saved_autoencoder(key.method)
        text_id = None
        if text_key := self._text_key(key):
            of_text = self.dictionary(text_key)
            given, text_id = (of_text.dictionary, of_text.quality), of_text.id

        def fit(subject: Subject) -> FittedDictionary:
            # The site's row must be stored before a dictionary of that site is.
            self._site(subject, key.site_key)
            seed = tokenized.definition.seed
            dictionary, quality = decompose(subject, site_of(key.where), key.method, key.k, seed, given)
            if quality.rank < key.k and given is None and isinstance(dictionary, Dictionary):
                log.warning(
                    "At layer %d, %s finds only %d live concepts of %d. The others' gates close at no cost.",
                    *(layer, registry.name_of(key.method), quality.rank, key.k),
                )
            strongest = concepts.strongest(dictionary, tokenized.examples["train"], tokenized.train_spans)
            return FittedDictionary(dictionary, quality, _by_passage(strongest, tokenized), text_id)

        return self.with_subject(key, fit)

    def _text_key(self, key: DictionaryKey) -> DictionaryKey | None:
        """For a task with `fit_on = "data"`: the plain text's dictionary, whose atoms it borrows."""
        text_input_id = self.input(key).definition.fit_input_id
        if text_input_id is None or methods.saved_digests(key.method):
            return None
        return replace(key, input_id=text_input_id)

    def _site(self, subject: Subject, key: SiteKey) -> MeasuredSite:
        """The site's stored module path and intrinsic dimension.

        If there are none, they are measured and stored first.
        """

        def measure() -> MeasuredSite:
            train = subject.clean.at(site_of(key.where), "train")
            subject.progress("estimating the dimension", 0, 1)
            dimension = budget.dimension(train, subject.all_positions)
            return MeasuredSite(subject.network.anatomy.site_path(site_of(key.where)), dimension)

        return self._store.site(key, measure)


def _by_passage(rows: Sequence[concepts.Strong | concepts.Extreme], tokenized: TokenizedInput) -> TableRows:
    """The rows for the database. Their `position` changes from an index of train examples to one of train passages."""
    return [row._asdict() | {"position": tokenized.train_passages[row.position]} for row in rows]
