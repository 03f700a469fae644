"""A worker's progress, on standard error."""

import logging
import time
from typing import Self

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)

# In a log file, a line this often shows that the worker is alive.
_QUIET_SECONDS = 60


class Display:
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

    def stage(self, name: str, done: int, total: int) -> None:
        self._bar.update(self._task, description=name, completed=done, total=total)
        if not self._live and total and time.monotonic() - self._last_line > _QUIET_SECONDS:
            self.line(f"  {name}: {done} of {total}")
