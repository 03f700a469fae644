"""What a GPU machine runs."""

import os
from typing import Any

# Both are read as torch starts, and matter only on a CPU. Threads that spin for long while they wait make a worker
# ten times slower on shared cores; without huge pages, a fifth of a large pass goes on page faults.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    """What a plug-in's `fit` returns. Lazily, since torch must start after the lines above."""
    if name in ("Fit", "Autoencoder"):
        from cdtrack_runner.engine.dictionaries import dictionary

        return getattr(dictionary, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
