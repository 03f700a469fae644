"""Keep the last checkpoint's prediction, from an earlier checkpoint's concepts aligned to the last one's."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.cells import CellRequest
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.activations import BATCH_SIZE, Activations, Chunk
from cdtrack_runner.engine.masks.batches import batch
from cdtrack_runner.engine.masks.objectives.downstream import loss

__all__ = ["decoders", "loss"]

ALIGNMENT_EXAMPLES = 512
_RIDGE = 0.001
_STEPS = 128
_RATE = 0.001


class Alignment:
    """An affine map from the source's codes to the target's, learned between standardised codes.

    For sparse dictionaries that would be K x K, so there it maps one's reconstruction to the other's.
    """

    def __init__(self, source: Tensor, target: Tensor, ridge: float = _RIDGE) -> None:
        """The first stage: ridge regression on train codes (n, K)."""
        self._source, self._source_mean, self._source_scale = _standardised(source)
        wanted, self._target_mean, self._target_scale = _standardised(target)
        x = self._source.double()
        gram = x.T @ x + ridge * len(x) * torch.eye(x.shape[1]).to(x)
        self.weight = torch.linalg.solve(gram, x.T @ wanted.double()).to(source).contiguous().requires_grad_()
        self.bias = torch.zeros_like(self._target_mean, requires_grad=True)

    def on_train(self, rows: slice) -> Tensor:
        return (self._source[rows] @ self.weight + self.bias) * self._target_scale + self._target_mean

    @torch.no_grad()
    def in_raw_units(self) -> tuple[Tensor, Tensor]:
        weight = self.weight * self._target_scale / self._source_scale[:, None]
        return weight, self.bias * self._target_scale + self._target_mean - self._source_mean @ weight


def decoders(activations: Activations, cells: Sequence[CellRequest], precision: str) -> list[Decoder]:
    """Penalties share an alignment."""
    pairs = list({(cell.layer, id(cell.source), id(cell.target)): cell for cell in cells}.items())
    pairs.sort(key=lambda pair: pair[1].layer)
    aligned = [(cell, Alignment(_on_train(cell.source), _on_train(cell.target))) for _, cell in pairs]
    with kernels.precision(precision):
        _refine(activations, aligned)
    made = {key: _decoder(*pair) for (key, _), pair in zip(pairs, aligned, strict=True)}
    return [made[cell.layer, id(cell.source), id(cell.target)] for cell in cells]


def _refine(activations: Activations, aligned: list[tuple[CellRequest, Alignment]]) -> None:
    """The second stage: Adam on KL(q ‖ p), the reverse of the mask's direction."""
    optimizer = torch.optim.Adam([part for _, a in aligned for part in (a.weight, a.bias)], lr=_RATE)
    chunks = activations.chunks("train", among=min(ALIGNMENT_EXAMPLES, activations.size("train")))

    @lru_cache(1)
    def log_p(start: int, stop: int) -> Tensor:
        return activations.head.log_probabilities(activations.final("train")[start:stop])

    def reverse_kl(rows: slice, final: Tensor) -> Tensor:
        return activations.head.reverse_kl(log_p(rows.start, rows.stop), final)

    for step in range(_STEPS):
        activations.progress("fitting alignments", step, _STEPS)
        optimizer.zero_grad()
        for chunk, weights in batch(activations, chunks, BATCH_SIZE, step):
            for portion in activations.portions(aligned, chunk):
                losses = activations.loss(chunk, reverse_kl, _final(activations, chunk, portion))
                (weights.to(losses) @ losses).sum().backward()
        optimizer.step()


def _final(
    activations: Activations, chunk: Chunk, aligned: Sequence[tuple[CellRequest, Alignment]]
) -> Tensor:
    rows = activations.changed_rows(chunk)
    variants = {
        layer: torch.stack([_activations(cell.target, a.on_train(rows)) for cell, a in pairs], 1)
        for layer, pairs in groupby(aligned, lambda pair: pair[0].layer)
    }
    return activations.resume_together(chunk, variants)


def _decoder(cell: CellRequest, alignment: Alignment) -> Decoder:
    weight, bias = alignment.in_raw_units()
    require_finite(weight, "the alignment")
    name = "activation_alignment" if isinstance(cell.source, SparseDictionary) else "alignment"
    return Decoder.aligned(cell.layer, cell.source, cell.target, {name: weight, f"{name}_bias": bias})


def _on_train(dictionary: AnyDictionary) -> Tensor:
    return (
        dictionary.reconstruction("train")
        if isinstance(dictionary, SparseDictionary)
        else dictionary.codes["train"]
    )


def _activations(target: AnyDictionary, aligned: Tensor) -> Tensor:
    return aligned if isinstance(target, SparseDictionary) else aligned @ target.atoms + target.offset


def _standardised(codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, scale = codes.mean(0), codes.std(0, correction=0)
    # Constant to within rounding.
    scale = torch.where(scale > 1e-6 * mean.abs(), scale, 1)
    return (codes - mean) / scale, mean, scale
