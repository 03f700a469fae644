"""Keep the last checkpoint's prediction, using only an earlier checkpoint's concepts.

The earlier checkpoint is the **source** and the last is the **target**. An `Alignment` maps the source's codes to
the target's. It is fitted on train in two stages: by ridge regression, and then through the target model. The mask
then gates the source's codes.

Under a task's ablation the task's score is kept instead, and the alignment maps c - c', the codes less the
ablation's.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby

import torch
from torch import Tensor

from cdtrack_runner.engine import ablations, kernels, metrics
from cdtrack_runner.engine.cells import CellRequest
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import ZERO
from cdtrack_runner.engine.intervention.chunks import BATCH_SIZE, Chunk
from cdtrack_runner.engine.masks.batches import batch
from cdtrack_runner.engine.masks.losses import Loss
from cdtrack_runner.engine.masks.objectives import downstream, task
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

ALIGNMENT_EXAMPLES = 512
_RIDGE = 0.001
_STEPS = 128
_RATE = 0.001


class Alignment:
    """An affine map from the source's codes to the target's, learned between standardised codes.

    For sparse dictionaries a K x K map would be too large, so it maps the source's reconstruction to the target's.
    """

    def __init__(self, source: Tensor, target: Tensor, ridge: float = _RIDGE, has_bias: bool = True) -> None:
        """The first stage: ridge regression on train codes (n, K)."""
        self._source, self._source_mean, self._source_scale = _standardised(source, has_bias)
        wanted, self._target_mean, self._target_scale = _standardised(target, has_bias)
        x = self._source.double()
        gram = x.T @ x + ridge * len(x) * torch.eye(x.shape[1]).to(x)
        self.weight = torch.linalg.solve(gram, x.T @ wanted.double()).to(source).contiguous().requires_grad_()
        self.bias = torch.zeros_like(self._target_mean, requires_grad=has_bias)

    def on_train(self, rows: slice) -> Tensor:
        """The target's codes as the map predicts them, at these rows of train."""
        return (self._source[rows] @ self.weight + self.bias) * self._target_scale + self._target_mean

    @torch.no_grad()
    def in_raw_units(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the same map, between codes that are not standardised."""
        weight = self.weight * self._target_scale / self._source_scale[:, None]
        return weight, self.bias * self._target_scale + self._target_mean - self._source_mean @ weight


def loss(subject: Subject, decoder: Decoder) -> Loss:
    return (downstream if subject.ablation == ZERO else task).loss(subject, decoder)


def decoders(subject: Subject, cells: Sequence[CellRequest], precision: str) -> list[Decoder]:
    """Fits an alignment for each pair of dictionaries. Cells that differ only in their penalty share it."""

    def pair_of(cell: CellRequest) -> Hashable:
        return cell.site, id(cell.source), id(cell.target)

    distinct = sorted({pair_of(cell): cell for cell in cells}.values(), key=lambda cell: cell.site)
    alignments = {
        cell: Alignment(
            _aligned_values(subject, cell.site, cell.source),
            _aligned_values(subject, cell.site, cell.target),
            has_bias=subject.ablation == ZERO,
        )
        for cell in distinct
    }
    with kernels.precision(precision):
        _fit_to_predictions(subject, alignments)
    of_pair = {pair_of(cell): _decoder(cell, alignment) for cell, alignment in alignments.items()}
    return [of_pair[pair_of(cell)] for cell in cells]


def _fit_to_predictions(subject: Subject, alignments: Mapping[CellRequest, Alignment]) -> None:
    """The second stage: Adam on the change in a task's score or, under the paper's rule, on the reverse KL, KL(q ‖ p)."""
    parameters = [part for alignment in alignments.values() for part in (alignment.weight, alignment.bias)]
    optimizer = torch.optim.Adam(parameters, lr=_RATE)
    chunks = subject.chunker.chunks(subject.splits["train"], first=ALIGNMENT_EXAMPLES)

    @lru_cache(1)
    def log_p(start: int, stop: int) -> Tensor:
        return subject.head.log_probabilities(subject.clean.final("train")[start:stop])

    def reverse_kl(rows: slice, final: Tensor) -> Tensor:
        return subject.head.reverse_kl(log_p(rows.start, rows.stop), final)

    metric: metrics.Metric = partial(metrics.mean_over_positions, subject, reverse_kl)
    ablation = None
    if subject.ablation != ZERO:
        metric = task.change_in_score(subject, "train")
        ablation = ablations.baseline(subject, *{cell.site for cell in alignments})

    def activations(cell: CellRequest, chunk: Chunk) -> Tensor:
        aligned = alignments[cell].on_train(chunk.changed_rows)
        is_sparse = isinstance(cell.target, SparseDictionary)
        decoded = aligned if is_sparse else aligned @ cell.target.atoms
        if ablation:
            return decoded + ablation.values(cell.site, "train", chunk.changed_rows)
        return decoded if is_sparse else decoded + cell.target.offset

    for step in range(_STEPS):
        subject.progress("fitting alignments", step, _STEPS)
        optimizer.zero_grad()
        for chunk, weights in batch(chunks, BATCH_SIZE, step):
            for portion in subject.chunker.portions(list(alignments), chunk):
                variants = {
                    site: torch.stack([activations(cell, chunk) for cell in of_site], 1)
                    for site, of_site in groupby(portion, lambda cell: cell.site)
                }
                losses = metric(subject.resume_apart(chunk, variants), chunk)
                (weights.to(losses) @ losses).sum().backward()
        optimizer.step()


def _decoder(cell: CellRequest, alignment: Alignment) -> Decoder:
    weight, bias = alignment.in_raw_units()
    require_finite(weight, "the alignment")
    name = "activation_alignment" if isinstance(cell.source, SparseDictionary) else "alignment"
    return Decoder.aligned(cell.site, cell.source, cell.target, {name: weight, f"{name}_bias": bias})


def _aligned_values(subject: Subject, site: Site, dictionary: AnyDictionary) -> Tensor:
    """What an alignment maps from or to, on train."""
    if subject.ablation != ZERO:
        codes = Decoder.of(site, dictionary).under(subject.ablation).codes_at("train", slice(None))
        return codes if isinstance(codes, Tensor) else codes.product(dictionary.atoms)
    if isinstance(dictionary, SparseDictionary):
        return dictionary.reconstruction("train")
    return dictionary.codes["train"]


def _standardised(codes: Tensor, centred: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not centred:
        size = codes.square().mean(0).sqrt()
        # A difference that is only rounding is not scaled up.
        scale = torch.where(size > 1e-5 * size.max(), size, 1)
        return codes / scale, torch.zeros_like(scale), scale
    mean, scale = codes.mean(0), codes.std(0, correction=0)
    # A code that is constant to within rounding is not scaled, which would blow up its rounding errors.
    scale = torch.where(scale > 1e-6 * mean.abs(), scale, 1)
    return (codes - mean) / scale, mean, scale
