"""A worker's progress, on standard error."""

import logging
import math
import time
from contextlib import suppress
from typing import Self

import sqlalchemy as sa
from rich import progress
from rich.console import Console
from tqdm.auto import tqdm

from cdtrack.db import status

log = logging.getLogger(__name__)

# In a log file, a line this often shows that the worker is alive.
_QUIET_SECONDS = 60
# How often `StageLines` asks the database for its counts.
_COUNT_SECONDS = 2
_LOADING_LOG = logging.getLogger("cdtrack_runner.worker.weights")


class Display:
    """Lines in the log and, on a terminal, a bar for the stage that is running."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
        )
        self._bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._live = console.is_terminal
        self._task = self._bar.add_task("starting", total=None)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def line(self, text: str) -> None:
        log.info("%s %s", time.strftime("%H:%M:%S"), text)
        self._last_line = time.monotonic()

    def finished(self, cells: int) -> None:
        """Called after each commit, with its number of cells. Only `CellBar` needs that."""

    def stage(self, name: str, done: int, total: int) -> None:
        """Shows the step that the engine is at, such as "fitting masks", and how much of it is done."""
        self._bar.update(self._task, description=name, completed=done, total=total)
        if not self._live and total and time.monotonic() - self._last_line > _QUIET_SECONDS:
            self.line(f"  {name}: {done} of {total}")


class StageLines(Display):
    """For a whole study: shows how many cells of each kind are done, in place of a line for each group of cells."""

    def __init__(self, database: sa.Engine, study: str) -> None:
        super().__init__()
        self._database, self._study, self._counts = database, study, ""
        self._counted_at = -math.inf

    def __enter__(self) -> Self:
        # Silences the line that `weights` logs for each checkpoint that it loads.
        self._level = _LOADING_LOG.level
        _LOADING_LOG.setLevel(logging.WARNING)
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        _LOADING_LOG.setLevel(self._level)

    def line(self, text: str) -> None:
        log.debug("%s", text)

    def stage(self, name: str, done: int, total: int) -> None:
        if time.monotonic() - self._counted_at > _COUNT_SECONDS:
            self._counted_at = time.monotonic()
            # If the database is down, the old counts stay. The worker's own statements wait for it.
            with suppress(sa.exc.OperationalError):
                stages = status.of_stages(self._database, self._study)
                self._counts = ", ".join(f"{row.kind} {row.done}/{row.cells}" for row in stages)
        self._bar.update(self._task, description=f"{self._counts}: {name}", completed=done, total=total)
        if not self._live and time.monotonic() - self._last_line > _QUIET_SECONDS / 4:
            super().line(f"Cells done so far: {self._counts}.")


class CellBar(Display):
    """For a call from Python: one bar over the cells, which a notebook can draw too."""

    def __init__(self, cells: int, is_shown: bool) -> None:
        self._cells, self._is_shown = cells, is_shown

    def __enter__(self) -> Self:
        self._tqdm = tqdm(
            total=self._cells,
            unit="cell",
            disable=not (self._is_shown and self._cells),
            miniters=0,
            mininterval=0.5,
            smoothing=0,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._tqdm.set_postfix_str("", refresh=False)
        self._tqdm.close()

    def line(self, text: str) -> None:
        log.debug("%s", text)

    def finished(self, cells: int) -> None:
        self._tqdm.update(cells)

    def stage(self, name: str, done: int, total: int) -> None:
        self._tqdm.set_postfix_str(name, refresh=False)
        self._tqdm.update(0)
