"""Track when a language model's concepts become sufficient during training."""

from typing import TYPE_CHECKING, Any

from cdtrack import moved
from cdtrack.domain.errors import CdtrackError

if TYPE_CHECKING:
    from cdtrack.api import Cell, Database, connect

__all__ = ["CdtrackError", "Cell", "Database", "connect"]

moved.install()


def __getattr__(name: str) -> Any:
    # Lazily, or every command would wait for pandas.
    if name in __all__:
        from cdtrack import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
