"""Loading exactly the checkpoint that was enqueued.

`_Finder` gets the files, from the hub or from a folder whose hashes it checks, and `_Loader` makes a model of them.
If the files have changed, `Changed` fails the cells. If only this machine cannot get or run them, `CannotRunHere`
leaves the cells to other workers.
"""

import importlib.util
import logging
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import psutil
import sqlalchemy as sa
import torch

from cdtrack.db import shared, tables
from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.domain.identity import file_digest
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import network
from cdtrack_runner.engine.model import adapters, loading, placement, tensors
from cdtrack_runner.pipeline.errors import CannotRunHere
from cdtrack_runner.worker.downloads import Downloads

log = logging.getLogger(__name__)

# To tell whether a missing checkpoint's disk is mounted here, at most this many checkpoints in the same parent
# folder are hashed. Hashing one reads all its weights.
_MOST_NEIGHBOURS_HASHED = 3


class Changed(CdtrackError):
    """A folder no longer holds the checkpoint that it held when the study was enqueued."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"{path} {what} after it was enqueued. Put it back and run `cdtrack retry`, or enqueue the study again."
        )


@dataclass(frozen=True)
class Allowance:
    """What the worker's options allow a checkpoint: which code it may run, and how much disk and memory it may take."""

    trust: loading.Trust = field(default_factory=loading.Trust)
    downloads: Downloads = field(default_factory=Downloads)
    memory: int = sys.maxsize  # bytes
    # Other devices that may hold weights, each with its bytes of memory.
    further: Mapping[torch.device, int] = field(default_factory=dict)


class Loaded(NamedTuple):
    model: Any
    kl_rounding: float | None  # the KL that rounding the weights causes; None if that was not measured
    fingerprint: str | None  # a hash of the weights before any rounding, if it was asked for


def load(
    database: sa.Engine,
    checkpoint_id: str,
    kind: str,
    device: torch.device,
    allowance: Allowance | None = None,
    dtype: str = "float32",
    probe: Batch | None = None,
    with_fingerprint: bool = False,
) -> Loaded:
    """Loads the checkpoint. A LoRA adapter is merged into its base model.

    If `dtype` rounds the weights, the KL that this causes is measured on the examples `probe`.
    """
    allowance = allowance or Allowance()
    where = placement.Placement(device, dtype, allowance.further)
    stored = shared.row(database, tables.checkpoints, checkpoint_id)
    loader = _Loader(checkpoint_id, kind, where, allowance, probe, with_fingerprint, stored.untrained_seed)
    finder = _Finder(database, checkpoint_id, allowance)
    if (base_id := stored.base_id) is None:
        return finder.with_files(checkpoint_id, loader.load)
    return finder.with_files(
        checkpoint_id, lambda adapter: finder.with_files(base_id, partial(loader.load, adapter=adapter))
    )


def fetch_ahead(database: sa.Engine, checkpoint_id: str, downloads: Downloads) -> None:
    """Starts to download or read the next checkpoint in the background.

    For an adapter it fetches the far larger base.
    """
    stored = shared.row(database, tables.checkpoints, checkpoint_id)
    if stored.base_id:
        stored = shared.row(database, tables.checkpoints, stored.base_id)
    place = shared.locations(database, stored.id)[0]
    # A location without a host is a repository on the hub. Any other is a folder on that host.
    if not place.host:
        downloads.fetch_ahead(place.location, _commit(stored.id), list(stored.files))
    else:
        threading.Thread(target=_read_ahead, args=(Path(place.location), stored.files), daemon=True).start()


def _read_ahead(folder: Path, names: Iterable[str]) -> None:
    """Fills the system's file cache, since the folder may be on a slow disk. Loading reports any fault later."""
    with suppress(OSError):
        paths = [folder / name for name in names]
        if 2 * sum(path.stat().st_size for path in paths) < psutil.virtual_memory().available:
            for path in paths:
                with path.open("rb", buffering=0) as file:
                    while file.read(2**24):
                        pass


def _commit(checkpoint_id: str) -> str:
    """A hub checkpoint's id is its commit, which a colon and further details may follow."""
    return checkpoint_id.partition(":")[0]


_Paths = Mapping[str, Path]  # by file name
_Load = Callable[[_Paths], Loaded]


@dataclass(frozen=True)
class _Finder:
    """Finds the files of a checkpoint, or of an adapter's base, in the locations that the database knows."""

    database: sa.Engine
    wanted_id: str  # the cells' own checkpoint, which is declined even if it is the base that is missing
    allowance: Allowance

    def with_files(self, checkpoint_id: str, load_from: _Load) -> Loaded:
        """Calls `load_from` with the files in the first known place that has them unchanged."""
        files = shared.row(self.database, tables.checkpoints, checkpoint_id).files
        errors: list[Exception] = []
        for place in shared.locations(self.database, checkpoint_id):
            try:
                if place.host:
                    loaded = self._from_folder(Path(place.location), place.host, files, load_from)
                else:
                    loaded = self._from_hub(place.location, _commit(checkpoint_id), list(files), load_from)
            except (Changed, CannotRunHere) as error:
                errors.append(error)
                continue
            log.info(
                "Loaded %s.", place.location if place.host else f"{place.location} at {checkpoint_id[:12]}"
            )
            return loaded
        # `Changed` fails the cells, so it is raised only if every location gave it. After a `CannotRunHere`,
        # another machine may still have the files.
        raise max(errors, key=lambda error: isinstance(error, CannotRunHere))

    def _from_hub(self, repo: str, commit: str, names: list[str], load_from: _Load) -> Loaded:
        downloads = self.allowance.downloads
        with ExitStack() as stack:
            try:
                paths = stack.enter_context(downloads.fetched(repo, commit, names))
                may_run_code = self.allowance.trust.remote_code and "config.json" in paths
                if may_run_code and loading.needs_own_code(paths["config.json"]):
                    paths = stack.enter_context(
                        downloads.fetched(repo, commit, names + _python_files(repo, commit))
                    )
            except Exception as error:
                # Any error declines the cells: a worker with no network or a full disk must not fail them for the team.
                raise CannotRunHere(
                    self.wanted_id,
                    f"{repo} at {commit[:12]} cannot be fetched here: {first_line(error)}. "
                    "Check the network, the disk, HF_TOKEN and HF_HUB_OFFLINE.",
                ) from error
            return load_from(paths)

    def _from_folder(self, folder: Path, host: str, files: Mapping[str, str], load_from: _Load) -> Loaded:
        """Checks the files' hashes, loads from them, and then checks that they were not written to meanwhile."""
        paths = {name: folder / name for name in files}

        def stamps() -> list[tuple[int, int]]:
            return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths.values())]

        def changed(path: Path, what: str) -> Exception:
            if host == socket.gethostname() or self._is_shared_disk(folder, host):
                return Changed(path, what)
            return CannotRunHere(
                self.wanted_id, f"{folder} was enqueued on {host}, and is missing or different here."
            )

        try:
            before = stamps()
            for name, path in paths.items():
                if file_digest(path) != files[name]:
                    raise changed(path, "changed")
            try:
                return load_from(paths)
            finally:
                if stamps() != before:
                    raise changed(folder, "changed")
        except (FileNotFoundError, NotADirectoryError):
            raise changed(folder, "vanished") from None
        except OSError as error:
            reason = f"This worker cannot read {folder}: {error.strerror or first_line(error)}."
            raise CannotRunHere(self.wanted_id, reason) from error

    def _is_shared_disk(self, folder: Path, host: str) -> bool:
        """Whether this machine sees the same folder as `host` does.

        An intact checkpoint in the same parent folder shows that.
        """
        beside = shared.neighbours(self.database, host, str(folder.parent))
        present = [
            (Path(location), files)
            for location, files in beside
            if Path(location) != folder
            and Path(location).parent == folder.parent
            and all(os.access(Path(location, name), os.R_OK) for name in files)
        ]
        return any(
            all(file_digest(place / name) == digest for name, digest in files.items())
            for place, files in present[:_MOST_NEIGHBOURS_HASHED]
        )


@dataclass(frozen=True)
class _Loader:
    """Turns a checkpoint's files into a model on its devices."""

    checkpoint_id: str
    kind: str
    where: placement.Placement
    allowance: Allowance
    probe: Batch | None
    with_fingerprint: bool
    untrained_seed: int | None

    def load(self, paths: _Paths, adapter: _Paths | None = None) -> Loaded:
        where, memory, kl = self.where, self.allowance.memory, None
        with loading.linked(paths) as folder:
            saved = sum(map(_saved_numbers, folder.iterdir()), Counter())
            # Checked before loading as well as after, since on a CPU a model that is too large gets the process killed.
            self._require_room(
                saved.total() * getattr(torch, where.dtype).itemsize, memory + sum(where.further.values())
            )
            # Weights that are to be rounded are read in their saved dtype, so that they stay memory-mapped until
            # then. A base is read in float32 if it has an adapter, whose changes may be too small for half
            # precision.
            stays_mapped = len(saved) == 1 and where.dtype != "float32" and not adapter
            dtype = next(iter(saved)) if stays_mapped else torch.float32
            try:
                if self.untrained_seed is None:
                    model = loading.read_model(folder, self.kind, dtype, self.allowance.trust)
                else:
                    dtype = getattr(torch, where.dtype)
                    model = loading.untrained(
                        folder, self.kind, dtype, self.allowance.trust, self.untrained_seed
                    )
            except loading.Untrusted as error:
                flag = "--trust-" + error.needs.replace("_", "-")
                reason = f"{error} If you trust its author, run with {flag}."
                raise CannotRunHere(self.checkpoint_id, reason) from error
            if adapter:
                model = self._merged(model, adapter)
            fingerprint = loading.fingerprint(model) if self.with_fingerprint else None
            if self.probe is None or where.dtype == "float32":
                placement.place(model, where)
            else:
                kl = network.place_rounded(model, where, self.probe)
        self._require_room(placement.bytes_on_first_device(model), memory)
        return Loaded(model, kl, fingerprint)

    def _merged(self, base: Any, adapter: _Paths) -> Any:
        if not importlib.util.find_spec("peft"):
            reason = (
                "The checkpoint is an adapter, and peft is not installed here. Install cdtrack[worker] again."
            )
            raise CannotRunHere(self.checkpoint_id, reason)
        with loading.linked(adapter) as folder:
            return adapters.merge_saved(base, folder)

    def _require_room(self, needed: int, memory: int) -> None:
        if needed > memory:
            raise CannotRunHere(
                self.checkpoint_id,
                f"The weights take at least {needed / 1e9:.2g} GB, and this worker may use {memory / 1e9:.2g} (--memory).",
            )


def _saved_numbers(path: Path) -> Counter[torch.dtype]:
    """How many weights the file has of each dtype.

    For a file that cannot be read this is estimated from its size. Loading it will then say what is wrong.
    """
    with suppress(Exception):
        return tensors.saved_numbers(path)
    return Counter({torch.float32: path.stat().st_size // 4})


def _python_files(repo: str, commit: str) -> list[str]:
    if huggingface_hub.is_offline_mode():
        config = Path(huggingface_hub.hf_hub_download(repo, "config.json", revision=commit))
        return [path.name for path in config.parent.glob("*.py")]
    names = huggingface_hub.HfApi().list_repo_files(repo, revision=commit)
    return [name for name in names if name.endswith(".py") and "/" not in name]
