"""Measuring a finished cell again, by the slow and obvious way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack.db import audits
from cdtrack.db.results import SCORES, TASK_MEASURES
from cdtrack.domain.catalogue import ALL
from cdtrack.domain.errors import CdtrackError
from cdtrack.export import cell_files
from cdtrack_runner.engine import examples, positions
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.dictionaries import dictionary
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.evaluation import remeasure
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention.network import fitted_to, freeze
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.loading import SurplusTensors, Trust
from cdtrack_runner.worker import device, weights

_RELATIVE = 2e-3
# In nats: float32's rounding of a mean logit difference.
_MARGIN = 1e-3
_EFFECTS = 3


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
        return self.difference is not None and self.difference <= self.tolerance


def verify(
    database: sa.Engine, cell_id: int, device_name: str | None = None, trust: Trust | None = None
) -> list[Check]:
    """From the stored dictionary, alignment, gates and train mean; nothing is fitted again."""
    stored, where = cell_files.load(database, cell_id), device.choose(device_name)
    cell = stored.row
    files = {
        name: {key: torch.from_numpy(one) for key, one in held.items()} for name, held in stored.files.items()
    }
    own, source_file, target_file = (
        {
            key: one.to(where, torch.float64) if one.is_floating_point() else one
            for key, one in files[name].items()
        }
        for name in ("cell", "dictionary", "target_dictionary")
    )
    source, target = dictionary.unpack(source_file), dictionary.unpack(target_file)
    splits = examples.unpack(files["token_ids"])
    if cell.positions == ALL:
        splits = {
            split: positions.changed_at(batch, cell.kind, files["dictionary"][f"changed.{split}"])
            for split, batch in splits.items()
        }

    anatomy = freeze(_in_float64(_load(database, cell, where, trust or Trust())), cell.site_kind)
    splits = {split: fitted_to(anatomy.model, batch) for split, batch in splits.items()}
    test = splits["test"]
    activations = remeasure.activations(anatomy, test, cell.layer)
    is_own = (cell.checkpoint_id, cell.method) == (cell.target_id, cell.target_method)
    if isinstance(source, SparseDictionary):
        source = (
            replace(source, codes={**source.codes, "test": source.autoencoder.encode(activations)})
            if is_own
            else source
        )
    elif is_own:
        source = replace(
            source, codes={**source.codes, "test": dictionary.encode(cell.method, source, activations)}
        )
    true = None
    if cell.settings.get("keep_error"):
        true = {
            "test": activations,
            "calibration": remeasure.activations(anatomy, splits["calibration"], cell.layer),
        }
    decoder, mask = replace(Decoder.of(cell.layer, source), true=true), (own["gates"], own["train_mean"])
    if any("alignment" in name for name in own):
        decoder = replace(
            Decoder.aligned(cell.layer, source, target, own), true=true, target=Decoder.of(cell.layer, target)
        )

    again, scores = remeasure.remeasure(anatomy, test, decoder, activations, *mask, cell.seed)
    again["nmse"] = dictionary.nmse(activations, decoder.gated("test", slice(None), own["gates"]))
    again |= remeasure.on_calibration(anatomy, splits["calibration"], decoder, *mask)
    # A NULL claims nothing. The worker may have lacked a derivative, or been on the other side of a threshold.
    again = {name: value for name, value in again.items() if getattr(cell, name) is not None}
    checks = [
        Check(name, getattr(cell, name), value, _tolerance(name, cell, len(test)))
        for name, value in again.items()
    ]
    scores["gate"] = own["gates"]
    # ω is a squared mean, whose rounding goes with the size of its terms.
    scales = {name: max(stored.scores["tau" if name == "omega" else name]) for name in SCORES}
    checks += [_worst(name, stored.scores[name], scores[name], scales[name]) for name in SCORES]
    # Effects are of the dictionary's own checkpoint, which for transfer is not the one that is loaded.
    if stored.effects and is_own:
        checks += _effects(stored.effects, anatomy, test, Decoder.of(cell.layer, source), activations)
    return checks


def _effects(
    stored: Sequence[sa.Row], anatomy: Anatomy, test: Batch, decoder: Decoder, true: Tensor
) -> list[Check]:
    largest = sorted((row for row in stored if row.effect is not None), key=lambda row: -abs(row.effect))[
        :_EFFECTS
    ]
    again, attributions = remeasure.effects(anatomy, test, decoder, true, [row.concept for row in largest])
    tolerance = _of_margin if test.is_task else _of_kl
    checks = [
        Check(f"effect[{row.concept}]", row.effect, value, tolerance(row.effect))
        for row, value in zip(largest, again, strict=True)
    ]
    if test.is_task:
        by_concept = {row.concept: row.attribution for row in stored}
        estimates = [by_concept.get(concept, 0) for concept in range(len(attributions))]
        checks.append(_worst("attribution", estimates, attributions, max(map(abs, estimates)) + _MARGIN))
    return checks


def _load(database: sa.Engine, cell: sa.Row, where: torch.device, trust: Trust) -> Any:
    try:
        model = weights.load(
            database, cell.target_id, cell.kind, where, weights.Allowance(trust), cell.dtype
        ).model
    except SurplusTensors as error:
        audits.record_loading(database, cell.target_id, str(error))
        raise CdtrackError(f"{error} Do not use cell {cell.cell_id}'s numbers.") from None
    audits.record_loading(database, cell.target_id, None)
    return model


def _in_float64(model: Any) -> Any:
    """In float32 the reference could be further from the truth than the cell: on Pythia-14M, by 9% of the largest τ."""
    # The grouped kernels of a mixture of experts have no float64.
    model.set_experts_implementation("eager")
    try:
        return model.double()
    except torch.OutOfMemoryError:
        raise CdtrackError("The model does not fit on this device in float64. Use --device cpu.") from None


def _tolerance(name: str, cell: sa.Row, examples: int) -> float:
    """The cell has float32's rounding, which a KL feels in proportion to its square root."""
    value = abs(getattr(cell, name) or 0)
    if name in TASK_MEASURES:
        return _task_tolerance(name, value, cell, examples)
    if name.startswith("accuracy"):
        # A near tie may fall the other way for one example.
        return 100 / examples + 1e-9
    if "kl_recovered" in name:
        return (
            2
            * _tolerance("kl", cell, examples)
            / max(cell.kl_mean if cell.kl_closed is None else cell.kl_closed, 1e-9)
        )
    if name.startswith("ce_recovered"):
        # Its denominator is not stored, and is at least 0.001 nats.
        return (1 + value) * (_RELATIVE + 2e-4 / max(cell.kl_zero / 4, 1e-3))
    if name == "l0":
        # A code of non-negative least squares may be zero on one side only.
        return 0.01 * value + 1 / examples
    if name.startswith("shuffle_gap"):
        return _tolerance("kl_shuffled", cell, examples) + _tolerance("kl_centred", cell, examples)
    if name == "delta_ce":
        return _RELATIVE * value + 2e-4
    return _of_kl(value)


def _of_kl(value: float) -> float:
    return _RELATIVE * value + 1e-4 * value**0.5 + 1e-7


def _of_margin(value: float) -> float:
    return _RELATIVE * abs(value) + _MARGIN


def _task_tolerance(name: str, value: float, cell: sa.Row, examples: int) -> float:
    if name.startswith("logit_diff"):
        return _of_margin(value)
    if name.startswith("task_accuracy"):
        # A near tie may fall the other way for one example, which moves an interval's end further.
        return (4 if name.endswith(("_low", "_high")) else 1) / examples + 1e-9
    baseline = cell.logit_diff_ablated if cell.logit_diff_closed is None else cell.logit_diff_closed
    denominator = cell.logit_diff_clean - (0 if name == "site_share" else baseline)
    return (1 + value) * (_RELATIVE + _MARGIN / max(abs(denominator), _MARGIN))


def _worst(name: str, stored: list[float], again: Tensor, scale: float) -> Check:
    concept = int((torch.tensor(stored, dtype=torch.float64) - again.cpu()).abs().argmax())
    return Check(f"{name}[{concept}]", stored[concept], float(again[concept]), 5 * _RELATIVE * scale + 1e-14)
