"""MLflow's client for a store that is no server, in this process or in a detached one.

SQLite has one lock for all. A worker that was frozen while it held that lock would hold up every other, so a
worker's calls run in a process that Ctrl-Z and SIGSTOP do not reach. That process ends when its input does.
"""

import gc
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock

from cdtrack.domain.store import sqlite_uri

_lock = threading.Lock()
_process: subprocess.Popen[bytes] | None = None


def connect(uri: str, folder: Path, file: Path | None) -> Any:
    """`file` is SQLite's, if the store is in one."""
    from cdtrack.tracking.batches import BatchingClient

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Workers would race to create a new store's tables.
    with FileLock(folder / "mlflow.lock"):
        if file and not file.exists():
            # Built aside, since MLflow cannot finish tables that an interrupted start left half made.
            with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
                BatchingClient(sqlite_uri(Path(scratch, file.name)))
                Path(scratch, file.name).rename(file)
        return BatchingClient(uri)


class Detached:
    """Has the methods of what `connect` gives for the same arguments. Their answers have the attributes, but no methods."""

    def __init__(self, *store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        global _process
        with _lock:
            # Taken out meanwhile: after an interrupt, its next answer would be to the wrong call.
            process, _process = _process or _start(), None
            assert process.stdin and process.stdout  # noqa: PT018
            try:
                pickle.dump((self._store, name, arguments), process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except BaseException:
                process.kill()
                with suppress(OSError):
                    process.communicate()
                raise
            _process = process
        if isinstance(answer, Exception):
            raise answer
        return answer


def start_ahead() -> None:
    """Lets the detached process import MLflow now, so that the first call need not wait seconds for that."""
    global _process
    with _lock:
        _process = _process or _start()


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


class _PlainPickler(pickle.Pickler):
    """Leaves out MLflow's classes, so that reading an answer does not import MLflow."""

    def reducer_override(self, value: Any) -> Any:
        if not type(value).__module__.startswith("mlflow.") or not isinstance(value, Iterable):
            return NotImplemented
        # MLflow's records iterate over their attributes' names and values.
        return (list, ([*value],)) if isinstance(value, list) else (SimpleNamespace, (), dict(value))


def _serve() -> None:
    answers, sys.stdout, client = sys.stdout.buffer, sys.stderr, lru_cache(4)(connect)
    # Before the first call arrives: see `start_ahead`.
    import_module("mlflow.store.tracking.sqlalchemy_store")
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            store, name, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(client(*store), name)(*arguments)
            except Exception as error:
                answer = error
            _PlainPickler(answers).dump(answer)
            answers.flush()


if __name__ == "__main__":
    # At the default of 700, searching for garbage is a sixth of the time that importing MLflow takes.
    gc.set_threshold(100_000)
    _serve()
