"""Checkpoints from the Hugging Face hub, in a folder of cdtrack's own that has a size limit and that workers can share.

Each commit has a subfolder, with a marker file named `size` that holds its number of bytes. A worker that is using
a commit holds a shared lock on that file. To keep within the limit, commits that nobody has locked are deleted,
least recently used first. The user's own Hugging Face cache is only read.
"""

import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub.utils.tqdm import tqdm

from cdtrack.domain.errors import first_line
from cdtrack.domain.home import folder

log = logging.getLogger(__name__)

DEFAULT_DISK = 50 * 10**9
_STALL_SECONDS = 120


class NoRoom(Exception):
    """A download in the background would exceed the disk limit."""


class _NoBar(tqdm):
    """Hides huggingface_hub's progress bar, which would be drawn over the worker's own."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


class Downloads:
    def __init__(self, limit: int = DEFAULT_DISK) -> None:
        self._limit = limit
        # The commit that is being fetched in the background, and the event that releases its files.
        self._ahead: tuple[str, threading.Event] | None = None
        self._thread: threading.Thread | None = None

    @contextmanager
    def fetched(
        self, repo: str, commit: str, names: Collection[str], may_exceed: bool = True
    ) -> Iterator[dict[str, Path]]:
        """The files' paths by name, downloaded if need be. No worker deletes them within the block.

        With `may_exceed`, the folder may be over its limit until the block ends. Without, a download that does not
        fit raises `NoRoom`.
        """
        cached = {name: huggingface_hub.try_to_load_from_cache(repo, name, revision=commit) for name in names}
        paths = {name: Path(path) for name, path in cached.items() if isinstance(path, str)}
        uncached = [name for name in names if name not in paths]
        if not uncached:
            yield paths
            return
        subfolder = folder("checkpoints") / commit
        try:
            with self._kept(subfolder):
                with _sole_download(subfolder):
                    self._download(repo, subfolder, uncached, may_exceed)
                yield paths | {name: subfolder / "files" / name for name in uncached}
        finally:
            with _folder_lock():
                self._trim(self._limit)

    def fetch_ahead(self, repo: str, commit: str, names: Collection[str]) -> None:
        """Downloads in the background if the limit allows, and keeps the files until the next call."""
        if self._ahead and self._ahead[0] == commit:
            return
        self.let_go()
        unwanted = threading.Event()
        self._ahead, previous_thread = (commit, unwanted), self._thread

        def fetch() -> None:
            # The previous checkpoint cannot be deleted to make room until its thread has ended.
            if previous_thread:
                previous_thread.join()
            try:
                with self.fetched(repo, commit, names, may_exceed=False):
                    unwanted.wait()
            except Exception as error:
                # The download is tried again when cells need it, and an error is reported for those.
                log.debug("%s was not downloaded ahead: %s", repo, first_line(error))

        self._thread = threading.Thread(target=fetch, name="download", daemon=True)
        self._thread.start()

    def let_go(self) -> None:
        """Releases the files of `fetch_ahead`, so that they may be deleted."""
        if self._ahead:
            self._ahead[1].set()
            self._ahead = None

    def _download(self, repo: str, subfolder: Path, names: list[str], may_exceed: bool) -> None:
        files = subfolder / "files"
        if not (absent := [name for name in names if not (files / name).exists()]):
            return
        # Removes any files that a killed worker left half downloaded.
        shutil.rmtree(files / ".cache", ignore_errors=True)
        needed = _bytes_in(files)
        for name in absent:
            url = huggingface_hub.hf_hub_url(repo, name, revision=subfolder.name)
            needed += huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True).size or 0
        with _folder_lock():
            growth = needed - _size(subfolder / "size")
            if not may_exceed and needed > self._limit:
                raise NoRoom("it is larger than the disk limit")
            if not self._trim(self._limit - growth) and not may_exceed:
                raise NoRoom("the disk limit is taken")
            (subfolder / "size").write_text(str(needed))
        log.info("Downloading %s at %s (%.2g GB).", repo, subfolder.name[:12], needed / 1e9)
        for name in absent:
            huggingface_hub.hf_hub_download(
                repo, name, revision=subfolder.name, local_dir=files, tqdm_class=_NoBar
            )
        with _folder_lock():
            # The size is counted again, since a mirror of the hub may not report sizes before a download.
            (subfolder / "size").write_text(str(_bytes_in(files)))

    @contextmanager
    def _kept(self, subfolder: Path) -> Iterator[None]:
        """Within the block, no worker deletes this commit's subfolder."""
        with ExitStack() as stack:
            with _folder_lock():
                subfolder.mkdir(exist_ok=True)
                size = stack.enter_context((subfolder / "size").open("a+"))
                fcntl.flock(size, fcntl.LOCK_SH)
            yield
            # The marker's time records when the commit was last used. It is set explicitly, since the file system's
            # own clock is too coarse to keep the order.
            os.utime(size.fileno(), ns=(time.time_ns(),) * 2)

    def _trim(self, room: int) -> bool:
        """Deletes commits that nobody uses, oldest first. Returns whether the rest fits in `room` bytes."""
        markers = sorted(folder("checkpoints").glob("*/size"), key=lambda marker: marker.stat().st_mtime_ns)
        sizes = {marker: _size(marker) for marker in markers}
        taken = sum(sizes.values())
        for marker in markers:
            if taken <= room:
                break
            with marker.open("a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
            # The files go before their marker, so that an interruption leaves none uncounted.
            shutil.rmtree(marker.parent / "files", ignore_errors=True)
            shutil.rmtree(marker.parent, ignore_errors=True)
            taken -= sizes[marker]
        return taken <= room


def _sole_download(subfolder: Path) -> AbstractContextManager:
    """Takes the lock that lets one worker at a time download this commit.

    It waits only for as long as the other worker's download grows, since a frozen worker never releases its lock.
    """
    lock, seen = FileLock(subfolder / "download.lock", timeout=_STALL_SECONDS), None
    while True:
        with suppress(Timeout):
            return lock.acquire()
        before, seen = seen, sum(path.stat().st_blocks for path in subfolder.rglob("*"))
        if seen == before:
            raise TimeoutError("another worker on this disk has stalled while downloading it")


def _bytes_in(files: Path) -> int:
    return sum(path.stat().st_size for path in files.glob("*") if path.is_file())


def _size(marker: Path) -> int:
    return int(marker.read_text() or 0)


def _folder_lock() -> FileLock:
    """A worker holds this lock while it makes a subfolder, counts sizes or deletes."""
    return FileLock(folder("checkpoints") / "folder.lock", timeout=_STALL_SECONDS)
