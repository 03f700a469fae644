"""Finding a method by the id that a cell has for it. `cdtrack.domain.methods` makes those ids."""

import importlib
import re
from importlib.metadata import entry_points
from typing import Any

from cdtrack_runner.engine.errors import EngineError

GROUP = "cdtrack.methods"


def name_of(method: str) -> str:
    """The name within a method's id, which is `name`, `name:details` or, for a plug-in, `name@version`."""
    return re.split("[:@]", method)[0]


def find(method: str) -> Any:
    """The method's code: a module of `methods` or, for a plug-in, the object that its entry point names."""
    name, is_plug_in, version = method.partition("@")
    if not is_plug_in:
        return importlib.import_module(f"{__package__}.methods.{name}")
    for entry in entry_points(group=GROUP, name=name):
        if entry.dist and entry.dist.version == version:
            return entry.load()
    raise EngineError(f"The method {name} needs version {version} of its package. Install that here.")
