"""Loading exactly the checkpoint that was enqueued."""

import logging
import socket
import tempfile
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import torch

from cdtrack.db import shared, tables
from cdtrack.errors import CdtrackError, first_line
from cdtrack.study import snapshots
from cdtrack.study.identity import file_digest
from cdtrack_runner.engine import loading
from cdtrack_runner.worker.stopping import patiently

log = logging.getLogger(__name__)


class CannotRunHere(CdtrackError):
    """Another worker may well be able to run this checkpoint."""

    def __init__(self, checkpoint_id: str, reason: str) -> None:
        super().__init__(reason)
        self.checkpoint_id = checkpoint_id


class Changed(CdtrackError):
    """A folder no longer holds the checkpoint that it held."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"{path} {what} after it was enqueued. Put it back and run `cdtrack retry`, or enqueue the study again."
        )


def load(engine: sa.Engine, checkpoint_id: str, kind: str, device: torch.device) -> Any:
    """From the first of its known places that has it."""
    files = patiently(shared.row, engine, tables.checkpoints, checkpoint_id).files
    errors: list[Exception] = []
    for place in patiently(shared.locations, engine, checkpoint_id):
        log.debug("Loading %s", place.location)
        try:
            if place.host:
                return _from_folder(checkpoint_id, Path(place.location), place.host, files, kind, device)
            return _load(_downloaded(checkpoint_id, place.location, files), kind, device)
        except (Changed, CannotRunHere) as error:
            errors.append(error)
    # It has failed only if no other machine could have it.
    raise max(errors, key=lambda error: isinstance(error, CannotRunHere))


def _downloaded(commit: str, repo: str, files: dict[str, None]) -> dict[str, Path]:
    try:
        return {name: snapshots.download(repo, commit, name) for name in files}
    except Exception as error:
        if snapshots.is_out_of_reach(error):
            reason = f"{repo} at {commit[:12]} cannot be fetched here: {first_line(error)}. Check HF_TOKEN and HF_HUB_OFFLINE."
            raise CannotRunHere(commit, reason) from error
        raise


def _from_folder(
    checkpoint_id: str, folder: Path, host: str, files: dict[str, str], kind: str, device: torch.device
) -> Any:
    paths = {name: folder / name for name in files}

    def stamps() -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths.values())]

    def changed(path: Path, what: str) -> Exception:
        if host == socket.gethostname() or shared_disk:
            return Changed(path, what)
        return CannotRunHere(checkpoint_id, f"{folder} is on {host}, and cannot be seen from here.")

    # On another host, the same path may be something else altogether. Other checkpoints beside it say that it is not.
    shared_disk = folder.name.startswith("checkpoint-") and any(folder.parent.glob("checkpoint-*"))
    try:
        before = stamps()
        for name, path in paths.items():
            if file_digest(path) != files[name]:
                raise changed(path, "changed")
        try:
            return _load(paths, kind, device)
        finally:
            if stamps() != before:
                raise changed(folder, "changed")
    except (FileNotFoundError, NotADirectoryError):
        raise changed(folder, "vanished") from None
    except PermissionError:
        raise CannotRunHere(checkpoint_id, f"This worker's user may not read {folder}.") from None


def _load(paths: dict[str, Path], kind: str, device: torch.device) -> Any:
    """Through links, so that transformers sees no file but those that were enqueued."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in paths.items():
            Path(scratch, Path(name).name).symlink_to(path)
        return loading.load_model(Path(scratch), kind, device)
