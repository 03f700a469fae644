"""The study file.

`study.py` and `tables.py` have its keys, `values.py` their types, and `reading.py` turns a file or a dict into a `Study`.
"""

from cdtrack.domain.errors import suggestion
from cdtrack.study.spec.limits import (
    MOST_BUILTIN_ROWS,
    MOST_CELLS,
    MOST_CONCEPTS,
    MOST_ROWS,
    MOST_SPARSE_CONCEPTS,
    MOST_TASKS,
    MOST_TOKENS_IN_ALL,
)
from cdtrack.study.spec.reading import UNSAVED, checked_name, load, of_keys, read
from cdtrack.study.spec.study import Study
from cdtrack.study.spec.tables import (
    CheckpointEntry,
    Data,
    MaskOptions,
    ModelEntry,
    Origin,
    SavedDictionary,
    Source,
    Task,
    TopK,
)
from cdtrack.study.spec.values import beside

__all__ = [
    "MOST_BUILTIN_ROWS",
    "MOST_CELLS",
    "MOST_CONCEPTS",
    "MOST_ROWS",
    "MOST_SPARSE_CONCEPTS",
    "MOST_TASKS",
    "MOST_TOKENS_IN_ALL",
    "UNSAVED",
    "CheckpointEntry",
    "Data",
    "MaskOptions",
    "ModelEntry",
    "Origin",
    "SavedDictionary",
    "Source",
    "Study",
    "Task",
    "TopK",
    "beside",
    "checked_name",
    "load",
    "of_keys",
    "read",
    "suggestion",
]
