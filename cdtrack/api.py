"""cdtrack from a notebook. Nothing here imports torch."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import sqlalchemy as sa

from cdtrack.db import connection, query, views, warnings
from cdtrack.domain.errors import CdtrackError

if TYPE_CHECKING:
    from cdtrack.study.enqueue import Summary


@dataclass(frozen=True, eq=False)
class Cell:
    """A finished cell's dictionary and mask."""

    metadata: dict[str, str]
    # Everything that `cdtrack export cell` writes.
    tensors: dict[str, np.ndarray] = field(repr=False)

    @property
    def atoms(self) -> np.ndarray:
        """(concepts, width)"""
        return self.tensors["atoms"]

    @property
    def offset(self) -> np.ndarray:
        """(width,)"""
        return self.tensors["offset"]

    @property
    def gates(self) -> np.ndarray:
        """(concepts,), from 0 to 1."""
        return self.tensors["gates"]

    @property
    def selected(self) -> np.ndarray:
        """(concepts,), true where the gate is above 0.5."""
        return self.gates > 0.5

    @property
    def encoder(self) -> np.ndarray | None:
        """(width, concepts), with `codes = (a - offset) @ encoder`. None if the method is not linear."""
        return self.tensors.get("encoder")

    def reconstruct(self, codes: np.ndarray | None = None, gates: np.ndarray | None = None) -> np.ndarray:
        """The masked activations (n, width), by default of the test split and with the cell's own gates.

        For transfer they are the last checkpoint's, from the source's codes (n, concepts) through the alignment.
        """
        held = self.tensors
        gated = (self.gates if gates is None else gates) * (held["codes"] if codes is None else codes)
        if "alignment" not in held:
            return gated @ self.atoms + self.offset
        return (gated @ held["alignment"] + held["alignment_bias"]) @ held["target_atoms"] + held[
            "target_offset"
        ]


@dataclass(frozen=True, repr=False)
class Database:
    """What `connect` returns."""

    engine: sa.Engine

    def enqueue(
        self, path: str | os.PathLike[str], *, dry_run: bool = False, replace: bool = False
    ) -> "Summary":
        """Check a study file and add its missing cells, as `cdtrack enqueue` does."""
        from cdtrack.study.enqueue import enqueue

        return enqueue(self.engine, Path(path).expanduser(), dry_run=dry_run, replace=replace)

    def views(self) -> pd.DataFrame:
        """What `view` can read: each name, the arguments that a function needs, and a description."""
        found = views.catalogue(self.engine).values()
        rows = [(view.name, view.arguments, view.comment) for view in found]
        return pd.DataFrame(rows, columns=["view", "arguments", "description"])

    def view(self, name: str, /, study: str | Sequence[str] | None = None, **filters: Any) -> pd.DataFrame:
        """A view's rows. A filter on a column is one value, None for NULL, or a list of values.

        A function such as `onset` is read the same way, with a value or a list for each of its arguments.
        """
        known = views.catalogue(self.engine)
        if name not in known:
            raise CdtrackError(f"There is no view named {name!r}. The views are: {', '.join(known)}.")
        if study is not None:
            filters["study"] = views.choices(study)
            for each in filters["study"]:
                views.require_study(self.engine, each)
        rows = query.run(self.engine, views.select(known[name], filters)).rows
        if "study" in known[name].schema.names and name != "study_warnings":
            warnings.log_serious(self.engine, filters.get("study"))
        return views.to_arrow(known[name].schema, rows).to_pandas()

    def query(self, sql: str, parameters: Mapping[str, Any] | Sequence[Any] | None = None) -> pd.DataFrame:
        """One read-only statement. Parameters are written `%s` or `%(name)s`."""
        table = query.run(self.engine, sql, parameters)
        given = parameters.values() if isinstance(parameters, Mapping) else parameters or ()
        warnings.log_for_query(self.engine, sql, given)
        return pd.DataFrame.from_records(table.rows, columns=table.columns, coerce_float=True)

    def cell(self, cell_id: int) -> Cell:
        """A finished cell's arrays, from the artifact store."""
        from cdtrack.export import cell_files

        exported = cell_files.export(self.engine, operator.index(cell_id))
        return Cell(exported.metadata, exported.tensors)

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        # Notebooks are shared with their outputs, and an engine's own repr shows a `?password=`.
        return f"Database({connection.shown(self.engine.url.difference_update_query(self.engine.url.query))})"


def connect(url: str | None = None) -> Database:
    """The database at `url`, else the one in CDTRACK_DATABASE_URL, else the private local one."""
    return Database(connection.connect(url))
