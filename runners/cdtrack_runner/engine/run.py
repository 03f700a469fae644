"""From cells to outcomes: make each cell's decoder, fit its mask, and measure it."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from types import ModuleType

from cdtrack_runner.engine import ablations, kernels
from cdtrack_runner.engine.cells import CellRequest, MaskSettings, Outcome
from cdtrack_runner.engine.circuits import whole_model
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.evaluation.measures import FittedCell, measure
from cdtrack_runner.engine.examples import ZERO
from cdtrack_runner.engine.intervention import rounding
from cdtrack_runner.engine.masks import fitting
from cdtrack_runner.engine.masks.fitting import FittedMask, MaskProblem
from cdtrack_runner.engine.subject import Subject

# With fewer examples x masks than this, a product with a large unembedding spends its time reading the weights.
_BUSY_ROWS = 384
_LARGE_HEAD = 2**20


def run(
    subject: Subject, cells: Sequence[CellRequest], settings: MaskSettings, seed: int
) -> Iterator[list[Outcome]]:
    """Fits and measures the cells, and yields their outcomes in waves, so that the first results can be saved early.

    A wave is all the cells of one or more sites. Its masks are fitted together.
    """
    settings = replace(settings, precision=_usable_precision(subject, settings.precision))
    ordered = sorted(cells, key=lambda cell: (cell.site, cell.objective))
    decoders = _decoders(subject, ordered, settings)
    for wave in _waves(subject, ordered, settings.batch_size):
        masks = _masks(subject, {cell: decoders[cell] for cell in wave}, settings)
        outcomes = measure(subject, [FittedCell(cell, decoders[cell], masks[cell]) for cell in wave], seed)
        yield [whole_model.added_to(outcome, subject, seed) for outcome in outcomes]


def _usable_precision(subject: Subject, wanted: str) -> str:
    train = subject.splits["train"].examples
    return subject.once(
        ("precision", wanted), lambda: rounding.usable_precision(subject.network, train, wanted)
    )


def _decoders(
    subject: Subject, cells: Sequence[CellRequest], settings: MaskSettings
) -> dict[CellRequest, Decoder]:
    """Each cell's decoder.

    Cells with the same dictionary get the same object, and so share the work that depends on it.
    """
    of_dictionary = {(cell.site, id(cell.source)): Decoder.of(cell.site, cell.source) for cell in cells}
    decoders = {cell: of_dictionary[cell.site, id(cell.source)] for cell in cells}
    for objective, its_cells in _by_objective(cells):
        if hasattr(objective, "decoders"):
            decoders.update(
                zip(its_cells, objective.decoders(subject, its_cells, settings.precision), strict=True)
            )
    if subject.ablation != ZERO:
        ablation = ablations.baseline(subject, *{cell.site for cell in cells})
        under_ablation = {
            decoder: decoder.under(subject.ablation, partial(ablation.values, decoder.site))
            for decoder in decoders.values()
        }
        decoders = {cell: under_ablation[decoder] for cell, decoder in decoders.items()}
    if not settings.keep_error:
        return decoders
    with_error = {
        decoder: decoder.keeping_error(
            {split: subject.clean.at(cell.site, split) for split in ("calibration", "test")}, cell.target
        )
        for cell, decoder in decoders.items()
    }
    return {cell: with_error[decoder] for cell, decoder in decoders.items()}


def _waves(subject: Subject, cells: Sequence[CellRequest], batch_size: int) -> Iterator[list[CellRequest]]:
    """Groups the cells, which are sorted by site, into the smallest waves that still use the device well."""
    is_one_token = subject.network.is_one_token
    if is_one_token and subject.device.type != "cpu":
        # On a GPU, token replay's time depends on the number of operations and hardly on their size. So one wave is
        # fastest.
        fewest_cells = len(cells)
    elif is_one_token and subject.head.size >= _LARGE_HEAD:
        fewest_cells = _BUSY_ROWS // batch_size
    else:
        fewest_cells = 1
    wave: list[CellRequest] = []
    for _, of_site in groupby(cells, lambda cell: cell.site):
        wave += of_site
        # If the recordings of the clean passes do not fit in memory, each wave would repeat them. Then there is one
        # wave.
        if wave[-1] is cells[-1] or (subject.keeps_recordings and len(wave) >= fewest_cells):
            yield wave
            wave = []


def _masks(
    subject: Subject, decoders: Mapping[CellRequest, Decoder], settings: MaskSettings
) -> dict[CellRequest, FittedMask]:
    """Fits all these cells' masks together, and then lets each objective that has a `refine` check its own."""
    distinct = dict.fromkeys((cell.objective, decoder) for cell, decoder in decoders.items())
    losses = {(name, decoder): _objective(name).loss(subject, decoder) for name, decoder in distinct}
    problems = {
        cell: MaskProblem(decoder, losses[cell.objective, decoder], cell.penalty)
        for cell, decoder in decoders.items()
    }
    with kernels.precision(settings.precision):
        masks = dict(zip(problems, fitting.fit(subject, list(problems.values()), settings), strict=True))
    for objective, its_cells in _by_objective(list(decoders)):
        if hasattr(objective, "refine"):
            refined = objective.refine(
                subject, [problems[cell] for cell in its_cells], [masks[cell] for cell in its_cells], settings
            )
            masks.update(zip(its_cells, refined, strict=True))
    return masks


def _by_objective(cells: Sequence[CellRequest]) -> Iterator[tuple[ModuleType, list[CellRequest]]]:
    for name in sorted({cell.objective for cell in cells}):
        yield _objective(name), [cell for cell in cells if cell.objective == name]


def _objective(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.masks.objectives.{name}")
