"""Measuring a finished cell again, by the slow and obvious way."""

from dataclasses import dataclass

import safetensors.torch
import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack.db.results import SCORES
from cdtrack.export import cell_files
from cdtrack_runner.engine import examples
from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.dictionaries import dictionary
from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.evaluation import remeasure
from cdtrack_runner.engine.model.loading import Trust
from cdtrack_runner.worker import device, weights

_RELATIVE = 2e-3


@dataclass(frozen=True)
class Check:
    name: str
    stored: float | None
    again: float | None
    tolerance: float

    @property
    def difference(self) -> float | None:
        return None if self.stored is None or self.again is None else abs(self.stored - self.again)

    @property
    def agrees(self) -> bool:
        return self.stored is self.again if self.difference is None else self.difference <= self.tolerance


def verify(
    database: sa.Engine, cell_id: int, device_name: str | None = None, trust: Trust | None = None
) -> list[Check]:
    """From the stored dictionary, alignment, gates and train mean; nothing is fitted again."""
    stored, where = cell_files.load(database, cell_id), device.choose(device_name)
    cell, files = stored.row, {name: safetensors.torch.load(data) for name, data in stored.files.items()}
    own = {name: tensor.to(where) for name, tensor in files["cell"].items()}
    source, target = (
        Dictionary.unpack(files[name]).to(where) for name in ("dictionary", "target_dictionary")
    )
    test = examples.unpack(files["token_ids"])["test"]

    model = weights.load(database, cell.target_id, cell.kind, where, weights.Allowance(trust or Trust()))
    activations = remeasure.activations(model, test, cell.layer)
    codes = dict(source.codes)
    if cell.checkpoint_id == cell.target_id:
        codes["test"] = dictionary.encode(cell.method, source, activations).float()
    matrix, offset = target.atoms, target.offset
    if "alignment" in own:
        matrix, offset = own["alignment"] @ matrix, own["alignment_bias"] @ matrix + offset
    decoder = Decoder(cell.layer, codes, matrix, offset)

    again, scores = remeasure.remeasure(model, test, decoder, own["gates"], own["train_mean"], cell.seed)
    again["nmse"] = dictionary.nmse(activations, decoder.decode(own["gates"] * codes["test"]))
    checks = [
        Check(name, getattr(cell, name), value, _tolerance(name, cell, len(test)))
        for name, value in again.items()
    ]
    scores["gate"] = own["gates"]
    # ω is a squared mean, whose rounding goes with the size of its terms.
    scales = {name: max(stored.scores["tau" if name == "omega" else name]) for name in SCORES}
    return checks + [_worst(name, stored.scores[name], scores[name], scales[name]) for name in SCORES]


def _tolerance(name: str, cell: sa.Row, examples: int) -> float:
    """Two float32 paths differ by rounding, which a KL feels in proportion to its square root."""
    value = abs(getattr(cell, name) or 0)
    if name.startswith("accuracy"):
        # A near tie may fall the other way for one example.
        return 100 / examples + 1e-9
    if name.startswith("kl_recovered"):
        return 2 * _tolerance("kl", cell, examples) / max(cell.kl_mean, 1e-9)
    if name.startswith("shuffle_gap"):
        return _tolerance("kl_shuffled", cell, examples) + _tolerance("kl_centred", cell, examples)
    if name == "delta_ce":
        return _RELATIVE * value + 2e-4
    return _RELATIVE * value + 1e-4 * value**0.5 + 1e-7


def _worst(name: str, stored: list[float], again: Tensor, scale: float) -> Check:
    concept = int((torch.tensor(stored, dtype=torch.float64) - again.cpu()).abs().argmax())
    return Check(f"{name}[{concept}]", stored[concept], float(again[concept]), 5 * _RELATIVE * scale + 1e-14)
