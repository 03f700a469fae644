"""The one checkpoint that is in memory, with its activations on the latest input."""

import gc
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from cdtrack.domain.cells import SiteKey, Where
from cdtrack_runner.engine.behaviour import Behaviours
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.intervention.memory import is_out_of_memory
from cdtrack_runner.engine.progress import Progress
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject
from cdtrack_runner.pipeline.errors import CannotRunHere
from cdtrack_runner.pipeline.inputs import TokenizedInput

log = logging.getLogger(__name__)

T = TypeVar("T")


def site_of(where: Where) -> Site:
    return Site(where.site, where.layer)


class CheckpointSource(Protocol):
    def load(self, checkpoint_id: str, tokenized: TokenizedInput) -> tuple[Any, float | None]:
        """The model on its device, and the KL that rounding its weights causes on test examples.

        None if not rounded.
        """

    def later_layers(self, checkpoint_id: str, input_id: str) -> Collection[int]:
        """The layers that waiting cells will need, so that one pass over the input can read their activations too."""


class ModelCache:
    """Has a method for each kind of cell: `run` for concepts, `score` for behaviours, and `circuits`.

    Each loads the checkpoint unless it is in memory, prepares it for the engine, and calls the given `work`.
    """

    def __init__(
        self, source: CheckpointSource, device: torch.device, memory: int, progress: Progress
    ) -> None:
        """`memory` is the bytes that may be used on the device."""
        self._source, self._memory, self._progress = source, memory, progress
        self.device = device
        self.loaded: str | None = None  # the checkpoint's id
        self.not_loadable: str | None = None  # the checkpoint's id, if the latest attempt to load one failed
        self.kl_rounding: float | None = None
        self._model: Any = None
        self._subject: Subject | Behaviours | CircuitSubject | None = None
        # What the model and the subject were made for. Each is reused for as long as its key stays the same.
        self._model_key: tuple[str | None, ...] = ()
        self._subject_key: tuple[str, ...] = ()

    def run(
        self,
        key: SiteKey,
        tokenized: TokenizedInput,
        layers: Collection[int],
        work: Callable[[Subject], T],
    ) -> T:
        """Calls `work` with a subject that has the site of `key`, and the same kind of site at all these layers.

        If memory runs out, `work` is called again, with fewer examples in each pass.
        """
        return self._retrying(
            key.checkpoint_id, lambda: work(self._subject_of(key, tokenized, {key.where.layer, *layers}))
        )

    def score(self, checkpoint_id: str, probe: TokenizedInput, work: Callable[[Behaviours], T]) -> T:
        """Like `run`, with the checkpoint prepared to score tasks. `probe` has a few examples, which `load` needs."""

        def prepared() -> Behaviours:
            self.load(checkpoint_id, probe)
            self._progress("scoring", 0, 1)
            if not isinstance(self._subject, Behaviours):
                self._subject = None  # frees it before the next is made
                self._subject = Behaviours(self._model, probe.definition.kind)
            return self._subject

        return self._retrying(checkpoint_id, lambda: work(prepared()))

    def circuits(
        self, checkpoint_id: str, tokenized: TokenizedInput, work: Callable[[CircuitSubject], T]
    ) -> T:
        """Like `run`, with the checkpoint prepared for circuits of this task."""

        def prepared() -> CircuitSubject:
            if not isinstance(self._subject, CircuitSubject) or self._subject_key != (
                checkpoint_id,
                tokenized.id,
            ):
                self._subject = None  # frees it before the next is made
                self.load(checkpoint_id, tokenized)
                self._progress("checking replay", 0, 1)
                definition = tokenized.definition
                self._subject = CircuitSubject(
                    self._model,
                    definition.kind,
                    tokenized.examples,
                    definition.ablation,
                    self._memory,
                    self._progress,
                )
                self._subject_key = checkpoint_id, tokenized.id
            return self._subject

        return self._retrying(checkpoint_id, lambda: work(prepared()))

    def _retrying(self, checkpoint_id: str, compute: Callable[[], T]) -> T:
        """Calls `compute` until it does not run out of memory, with smaller chunks each time.

        If they cannot get smaller, the checkpoint is unloaded and `CannotRunHere` is raised.
        """
        while True:
            try:
                return compute()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the `except` block, since the error's traceback keeps the tensors alive.
            if self._subject is None or not self._subject.shrink():
                self._unload()
                self.not_loadable = checkpoint_id
                raise CannotRunHere(checkpoint_id, f"The model does not fit in the memory of {self.device}.")
            log.warning("Out of memory. Trying again with smaller chunks.")
            self._free_memory()

    def load(self, checkpoint_id: str, tokenized: TokenizedInput) -> None:
        """Loads the checkpoint in place of the one in memory, unless it is that one already."""
        # A rounded model is loaded anew for each input, since `kl_rounding` needs the weights before rounding.
        is_rounded = tokenized.definition.dtype != "float32"
        model_key = checkpoint_id, tokenized.definition.kind, tokenized.id if is_rounded else None
        if self.loaded and self._model_key == model_key:
            return
        self._progress("loading the checkpoint", 0, 1)
        if self.loaded:
            self._unload()
        self.not_loadable = checkpoint_id  # It stays so if the next line raises.
        self._model, self.kl_rounding = self._source.load(checkpoint_id, tokenized)
        self.loaded, self._model_key, self.not_loadable = checkpoint_id, model_key, None

    def _subject_of(self, key: SiteKey, tokenized: TokenizedInput, layers: set[int]) -> Subject:
        subject_key = key.checkpoint_id, key.input_id, *key.where.place.values()
        if (
            isinstance(self._subject, Subject)
            and self._subject_key == subject_key
            and layers <= {site.layer for site in self._subject.sites}
        ):
            return self._subject
        self._subject = None
        self.load(key.checkpoint_id, tokenized)
        layers = layers.union(self._source.later_layers(key.checkpoint_id, key.input_id))
        self._progress("checking replay", 0, 1)
        self._subject = Subject(
            self._model,
            tokenized.definition.kind,
            tokenized.examples,
            [site_of(replace(key.where, layer=layer)) for layer in layers],
            self._memory,
            self._progress,
            tokenized.definition.ablation,
        )
        self._subject_key = subject_key
        return self._subject

    def _unload(self) -> None:
        self._model = self._subject = self.loaded = None
        self._free_memory()

    def _free_memory(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
