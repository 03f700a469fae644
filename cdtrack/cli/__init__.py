"""The `cdtrack` command. Each command imports what it needs when it runs, so that all start quickly."""

import importlib
import pkgutil

from cdtrack.cli.group import main

__all__ = ["main"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
