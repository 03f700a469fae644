"""Where cdtrack keeps its files on this machine."""

import os
from pathlib import Path

import platformdirs

from cdtrack.domain.errors import CdtrackError


def home() -> Path:
    chosen = os.environ.get("CDTRACK_HOME") or platformdirs.user_data_dir("cdtrack")
    return Path(chosen).expanduser().resolve()


def folder(name: str) -> Path:
    """A folder of the home that only its owner can enter, created on first use."""
    path = home() / name
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise CdtrackError(
            f"Cannot create {path}: {error.strerror}. Set CDTRACK_HOME to a folder that you can write."
        ) from error
    return path
