"""The interface through which the pipeline reads and stores the results that cells share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cdtrack.domain.cells import DictionaryKey, SiteKey
from cdtrack.domain.plan import Budget
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary, Quality
from cdtrack_runner.pipeline.inputs import Inputs

# Rows of a table, each by its columns' names.
TableRows = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class MeasuredSite:
    module: str  # the dotted path of the site's module in the model
    twonn: float | None  # the intrinsic dimension of its train activations


@dataclass(frozen=True)
class FittedDictionary:
    dictionary: AnyDictionary
    quality: Quality
    strongest: TableRows  # each concept's train passages with the largest codes
    text_id: int | None  # the id of the plain text's dictionary, if a task borrows its atoms


@dataclass(frozen=True, eq=False)
class StoredDictionary:
    id: int
    key: DictionaryKey
    dictionary: AnyDictionary
    quality: Quality


class ResultStore(Protocol):
    """Keeps K, dictionaries and the descriptions of their concepts.

    Several workers may compute the same thing at once. The first to store it wins, and all go on with the winner's
    copy. So a method that is given a function calls it only if nothing is stored, and always returns what is
    stored.
    """

    inputs: Inputs

    def budget(self, budget_id: str) -> Budget:
        """The rule for K. Its `k` is None until K has been measured."""

    def settle_budget(self, budget_id: str, k: int, low: int, high: int) -> int:
        """Stores K and the bounds to which the dimension was clamped, unless a K is stored. Returns the stored K."""

    def site(self, key: SiteKey, measure: Callable[[], MeasuredSite]) -> MeasuredSite: ...

    def saved_autoencoder(self, method: str) -> Autoencoder | None:
        """The autoencoder that a study brought along, if `method` names one."""

    def fits_somewhere(self, key: DictionaryKey) -> bool:
        """Whether this saved autoencoder has a `train_nmse` of at most 1 at this input and site, in any checkpoint."""

    def checkpoints_served(self, key: DictionaryKey) -> list[str]:
        """The checkpoints at which the study uses this autoencoder, in training order."""

    def has_dictionary(self, key: DictionaryKey) -> bool: ...

    def dictionary(self, key: DictionaryKey, fit: Callable[[], FittedDictionary]) -> StoredDictionary: ...

    def add_profiles(self, dictionary_id: int, rows: TableRows) -> None: ...

    def has_tokens(self, dictionary_id: int) -> bool: ...

    def add_tokens(self, dictionary_id: int, rows: TableRows) -> None: ...

    def wants_effects(self, cell_ids: Sequence[int]) -> bool:
        """Whether a study that has one of these cells sets `effects = true`."""

    def has_effects(self, dictionary_id: int) -> bool: ...

    def add_effects(self, dictionary_id: int, rows: TableRows, prompts: TableRows) -> None: ...
