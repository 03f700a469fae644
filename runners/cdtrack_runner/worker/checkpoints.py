"""The enqueued checkpoints, as a source for the pipeline's `ModelCache`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
import torch

from cdtrack.db import queue, shared, status, tables
from cdtrack_runner.pipeline.inputs import TokenizedInput
from cdtrack_runner.worker import weights
from cdtrack_runner.worker.timings import spent_on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnqueuedCheckpoints:
    database: sa.Engine
    device: torch.device
    allowance: weights.Allowance
    on_load: Callable[[str], None] = lambda _checkpoint_id: None

    @spent_on("loading")
    def load(self, checkpoint_id: str, tokenized: TokenizedInput) -> tuple[Any, float | None]:
        # The first worker to load a checkpoint stores a hash of its weights. That reveals checkpoints whose files
        # differ but whose weights are the same.
        needs_fingerprint = shared.row(self.database, tables.checkpoints, checkpoint_id).fingerprint is None
        loaded = weights.load(
            self.database,
            checkpoint_id,
            tokenized.definition.kind,
            self.device,
            self.allowance,
            tokenized.definition.dtype,
            tokenized.examples["test"],
            with_fingerprint=needs_fingerprint,
        )
        self.on_load(checkpoint_id)
        if loaded.fingerprint:
            shared.note_fingerprint(self.database, checkpoint_id, loaded.fingerprint)
            for warning in status.repeated_weights(self.database, checkpoint_id=checkpoint_id):
                log.warning("%s", warning)
        return loaded.model, loaded.kl_rounding

    def later_layers(self, checkpoint_id: str, input_id: str) -> set[int]:
        return queue.waiting_layers(self.database, input_id, checkpoint_id)
