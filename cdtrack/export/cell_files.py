"""A finished cell with its files, and its export."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import sqlalchemy as sa

from cdtrack.db import cells, effects, shared, stores, warnings
from cdtrack.db.results import SCORES
from cdtrack.domain.errors import CdtrackError
from cdtrack.tracking.artifacts import Archive


@dataclass(frozen=True)
class Stored:
    row: sa.Row
    scores: dict[str, list[float]]
    files: dict[str, bytes]  # safetensors: cell, dictionary, target_dictionary and token_ids
    effects: Sequence[sa.Row]  # of each concept of its own dictionary, if they have been measured


@dataclass(frozen=True)
class Exported:
    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]


def load(database: sa.Engine, cell_id: int) -> Stored:
    """Every file is checked against its recorded SHA-256."""
    cells.coordinates(database, cell_id)
    if (row := cells.result(database, cell_id)) is None:
        state = cells.provenance(database, cell_id)["state"]
        raise CdtrackError(f"Cell {cell_id} has no result: it is {state}. See `cdtrack show {cell_id}`.")
    warnings.log_for_cell(database, cell_id)
    with database.connect() as connection:
        archive = Archive(stores.history(connection))
    ids = {
        "cell": row.artifact_id,
        "dictionary": row.dictionary_artifact_id,
        "target_dictionary": row.target_dictionary_artifact_id,
        "token_ids": row.token_ids_artifact_id,
    }
    data = {one: archive.get(shared.artifact(database, one)) for one in set(ids.values())}
    concepts = cells.scores(database, cell_id)
    scores = {name: [getattr(concept, name) for concept in concepts] for name in SCORES}
    return Stored(
        row, scores, {name: data[one] for name, one in ids.items()}, effects.read(database, row.dictionary_id)
    )


def export(database: sa.Engine, cell_id: int) -> Exported:
    stored = load(database, cell_id)
    files = {name: safetensors.numpy.load(data) for name, data in stored.files.items()}
    own, source, target = files["cell"], files["dictionary"], files["target_dictionary"]
    names = ("input_ids", "attention_mask", "position", "gold", "document")
    tensors = {name: files["token_ids"][f"test.{name}"] for name in names}
    tensors |= {name: source[name] for name in ("atoms", "offset", "encoder", "basis") if name in source}
    tensors |= {"gates": own["gates"], "codes": source["codes.test"], "kl": own["kl"]}
    tensors |= {"train_mean": own["train_mean"], "code_means": source["codes.train"].mean(0)}
    if "changed.test" in source:
        tensors["changed"] = source["changed.test"]
    if "test.foil" in files["token_ids"]:
        tensors["foil"] = files["token_ids"]["test.foil"]
        tensors |= {name: values for name, values in own.items() if name.startswith("logit_diff")}
    for name in ("effect", "attribution"):
        if any(row._mapping[name] is not None for row in stored.effects):
            tensors[name] = np.array([row._mapping[name] for row in stored.effects], dtype=float)
    if "alignment" in own:
        tensors |= {name: own[name] for name in ("alignment", "alignment_bias")}
        tensors |= {"target_atoms": target["atoms"], "target_offset": target["offset"]}
    described = cells.coordinates(database, cell_id) | cells.provenance(database, cell_id)
    described |= {name: stored.row._mapping[name] for name in ("site", "site_kind", "positions")}
    described["keep_error"] = stored.row.settings.get("keep_error", False)
    metadata = {
        name: str(value) for name, value in described.items() if value is not None and name != "state"
    }
    return Exported(tensors, metadata)
