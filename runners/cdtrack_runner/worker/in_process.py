"""Computing in a user's own process, as `Database.work` and `analyze` do."""

import gc
import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import sqlalchemy as sa
import torch

from cdtrack.db.status import status
from cdtrack.domain.errors import CdtrackError
from cdtrack_runner.worker import loop
from cdtrack_runner.worker.display import CellBar

log = logging.getLogger(__name__)


@contextmanager
def default_settings() -> Iterator[None]:
    """Gives torch its defaults within the block, so that the user's settings reach no result, and then restores them."""
    with ExitStack() as stack:
        # The garbage collector runs at each change of checkpoint. Frozen, the objects that exist now are not searched.
        gc.freeze()
        stack.callback(gc.unfreeze)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # torch has two settings for the precision of products: each backend's `fp32_precision`, and an older one for all.
        # Writing the older one overwrites the backends', and reading it raises if they disagree with it.
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def work(database: sa.Engine, options: loop.Options, progress: bool) -> int:
    """Runs a worker here, and returns how many cells it finished. Raises if cells have failed, or cannot run here."""
    cells = sum(
        row["pending"] + row["running"] for row in status(database, options.study, of_results=False).studies
    )
    with default_settings():
        worked = loop.work(database, options, CellBar(cells, progress))
    if worked.signal:
        # The worker caught the signal to hand its cells back. Now the user's own handler gets it.
        signal.raise_signal(worked.signal)
        return worked.done
    left = status(database, options.study)
    for warning in left.warnings:
        log.warning("%s", warning)
    causes = [f"{row['cells']:,} failed: {row['cause']}" for row in left.failures]
    if causes := causes + [f"{row['cells']:,} are waiting: {row['reason']}" for row in left.waiting]:
        raise CdtrackError(
            "\n  ".join(
                [f"Some cells of {options.study} are not done. The others' results are kept.", *causes[:5]]
            )
        )
    return worked.done
