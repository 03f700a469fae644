"""Writing a file whole, or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cdtrack.domain.errors import CdtrackError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An earlier file stays as it is until the new one is on the disk. A link is followed, and a pipe written to."""
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
        return
    if not (path := path.resolve()).parent.is_dir():
        raise CdtrackError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    # In a folder, so that the file is made with the user's own umask.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".cdtrack-") as aside:
        with (new := Path(aside, path.name)).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            new.chmod(path.stat().st_mode)
        new.replace(path)


def replace(path: Path, content: bytes, sync_folders: int = 0) -> None:
    """`sync_folders` says how many of the folders above it must outlast a power cut too."""
    with replacing(path) as stream:
        stream.write(content)
    for folder in path.parents[:sync_folders]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
