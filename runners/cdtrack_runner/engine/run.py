"""From cells to outcomes."""

import importlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from types import ModuleType

from cdtrack_runner.engine import masks, products
from cdtrack_runner.engine.cells import Cell, Decoder, MaskSettings, Outcome
from cdtrack_runner.engine.measures import measure
from cdtrack_runner.engine.subject import Subject


def run(
    subject: Subject, cells: Sequence[Cell], settings: MaskSettings, seed: int
) -> Iterator[list[Outcome]]:
    """The outcomes, in waves.

    Where the recordings can all be kept, each layer is a wave, so that results arrive early. Otherwise one
    wave holds every layer, since each wave would have to record again.
    """
    ordered = sorted(cells, key=lambda cell: (cell.layer, cell.objective))
    decoders = _decoders(subject, ordered, settings.precision)
    for _, wave in groupby(ordered, lambda cell: cell.layer if subject.keeps_recordings else None):
        yield _wave(subject, {cell: decoders[cell] for cell in wave}, settings, seed)


def _wave(
    subject: Subject, decoders: dict[Cell, Decoder], settings: MaskSettings, seed: int
) -> list[Outcome]:
    pairs = dict.fromkeys((cell.objective, decoder) for cell, decoder in decoders.items())
    losses = {(name, decoder): _objective(name).loss(subject, decoder) for name, decoder in pairs}
    problems = [
        masks.Problem(decoder, losses[cell.objective, decoder], cell.penalty)
        for cell, decoder in decoders.items()
    ]
    with products.precision(settings.precision):
        fitted = masks.fit(subject, problems, settings)
    return measure(subject, list(zip(decoders, decoders.values(), fitted, strict=True)), seed)


def _decoders(subject: Subject, cells: Sequence[Cell], precision: str) -> dict[Cell, Decoder]:
    plain = {(cell.layer, id(cell.source)): Decoder.of(cell.layer, cell.source) for cell in cells}
    decoders = {cell: plain[cell.layer, id(cell.source)] for cell in cells}
    for name in sorted({cell.objective for cell in cells}):
        if make := getattr(_objective(name), "decoders", None):
            own = [cell for cell in cells if cell.objective == name]
            decoders.update(zip(own, make(subject, own, precision), strict=True))
    return decoders


def _objective(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.objectives.{name}")
