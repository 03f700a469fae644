"""Modules that a release had under another path, which users' programs and Slurm's pickles may still name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

PATHS = {
    "cdtrack.catalogue": "cdtrack.domain.catalogue",
    "cdtrack.errors": "cdtrack.domain.errors",
    "cdtrack.slurm": "cdtrack.launch.slurm",
    "cdtrack.thresholds": "cdtrack.domain.thresholds",
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(PATHS[module.__name__])


def install() -> None:
    sys.meta_path.append(_Aliases())
