"""The one checkpoint that a worker has in memory."""

import gc
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import sqlalchemy as sa
import torch

from cdtrack.db import queue, shared, status, tables
from cdtrack_runner.engine.intervention.activations import Activations, Progress
from cdtrack_runner.engine.intervention.memory import is_out_of_memory
from cdtrack_runner.worker import retry, weights
from cdtrack_runner.worker.inputs import Input
from cdtrack_runner.worker.timings import spent_on

log = logging.getLogger(__name__)

T = TypeVar("T")


class ModelCache:
    def __init__(
        self,
        database: sa.Engine,
        device: torch.device,
        allowance: weights.Allowance,
        progress: Progress,
        on_load: Callable[[str], None],
    ) -> None:
        self._database, self.device, self._allowance = database, device, allowance
        self._progress, self._on_load = progress, on_load
        self._model: Any = None
        self._loaded_as: tuple[str, ...] = ()
        self._reading = "", "", ""
        self._subject: Activations | None = None
        self.loaded: str | None = None
        self.kl_rounding: float | None = None

    def run(
        self, checkpoint_id: str, given: Input, layers: Iterable[int], work: Callable[[Activations], T]
    ) -> T:
        """Out of memory, `work` is called again with smaller chunks."""
        layers = set(layers)
        while True:
            try:
                return work(self._place(checkpoint_id, given, layers))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds on to the tensors.
            if self._subject is None or not self._subject.shrink():
                self.clear()
                raise weights.CannotRunHere(
                    checkpoint_id, f"The model does not fit in the memory of {self.device}."
                )
            log.warning("Out of memory. Trying again with smaller chunks.")
            self._free()

    def load(self, checkpoint_id: str, given: Input) -> None:
        # A rounded model is compared with the saved one, on each input.
        wanted = checkpoint_id, given.kind, *[given.id] * (given.dtype != "float32")
        if not self.loaded or self._loaded_as != wanted:
            self._progress("loading the checkpoint", 0, 1)
            with spent_on("loading"):
                if self.loaded:
                    self.clear()
                self._load(checkpoint_id, given)
                self._loaded_as = wanted

    def clear(self) -> None:
        self._model = self._subject = self.loaded = None
        self._free()

    def _free(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _place(self, checkpoint_id: str, given: Input, layers: set[int]) -> Activations:
        reading = given.id, given.site, given.positions
        if (
            self._subject
            and (self.loaded, self._reading) == (checkpoint_id, reading)
            and layers <= self._subject.layers
        ):
            return self._subject
        self._subject = None
        self.load(checkpoint_id, given)
        layers = layers | retry.database(queue.waiting_layers, self._database, given.id, checkpoint_id)
        self._progress("checking replay", 0, 1)
        self._subject = Activations(
            self._model,
            given.kind,
            given.examples,
            sorted(layers),
            self._allowance.memory,
            self._progress,
            given.site,
        )
        self._reading = reading
        return self._subject

    def _load(self, checkpoint_id: str, given: Input) -> None:
        stored = retry.database(shared.row, self._database, tables.checkpoints, checkpoint_id)
        model, self.kl_rounding, fingerprint = weights.load(
            self._database,
            checkpoint_id,
            given.kind,
            self.device,
            self._allowance,
            given.dtype,
            given.examples["test"],
            with_fingerprint=stored.fingerprint is None,
        )
        self._on_load(checkpoint_id)
        if fingerprint:
            retry.database(shared.note_fingerprint, self._database, checkpoint_id, fingerprint)
            for warning in retry.database(
                status.repeated_weights, self._database, checkpoint_id=checkpoint_id
            ):
                log.warning("%s", warning)
        self._model, self.loaded = model, checkpoint_id
