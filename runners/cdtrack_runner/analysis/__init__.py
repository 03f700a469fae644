"""`cdtrack.analyze`: enqueue's plan and the worker's engine, with memory in place of the database."""

from collections.abc import Iterable, Mapping
from typing import Any

from cdtrack.domain.errors import CdtrackError
from cdtrack_runner.analysis import models, plan
from cdtrack_runner.analysis.compute import Computation
from cdtrack_runner.analysis.tables import Tables
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.worker import device, in_process
from cdtrack_runner.worker.display import CellBar


def run(
    model: Any,
    tokenizer: Any,
    texts: Iterable[str] | None,
    task: Any,
    keys: Mapping[str, Any],
    device_name: str | None,
    memory: float | None,
    progress: bool,
) -> Tables:
    checkpoints = models.by_label(model)
    with in_process.default_settings():
        where = device.choose(str(device_name)) if device_name else list(checkpoints.values())[-1].device
        if where.type not in ("cpu", "cuda"):
            raise CdtrackError(
                f'The model is on {where}, and cdtrack computes on a CPU or with CUDA. Set device="cpu".'
            )
        planned = plan.make(checkpoints, tokenizer, texts, task, keys)
        # The engine's plan counts the weights, which a GPU may hold already.
        room = (
            int(memory * 1e9)
            if memory
            else device.default_memory(where) + models.shared_bytes(checkpoints, where)
        )
        try:
            with CellBar(len({cell.identity for cell in planned.cells}), progress) as bar:
                return Tables(planned, Computation(planned, checkpoints, where, room, bar).run())
        except EngineError as error:
            raise CdtrackError(str(error)) from None
