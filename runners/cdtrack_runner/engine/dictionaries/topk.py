"""Training a TopK sparse autoencoder (Gao et al., 2024).

Gradients are computed without autograd, to keep them sparse.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.codes import SparseCodes
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.kernels import linear

# Changing any of these changes results.
BATCH_SIZE = 512
_AUXILIARY_WEIGHT = 1 / 32
_WARM_UP, _DECAY = 0.02, 0.2  # shares of the steps
# A concept is dead once it has not fired for this share of the steps or, as in Gao et al., for this many tokens.
_SILENT_SHARE, _SILENT_TOKENS = 0.1, 10_000_000
_SAMPLE = 4096


@dataclass(frozen=True)
class Settings:
    active: int
    tokens: int
    learning_rate: float | None = None


@dataclass(frozen=True)
class Trained:
    autoencoder: Autoencoder
    steps: int
    dead_share: float


@torch.no_grad()
def train(
    pool: Tensor,
    k: int,
    settings: Settings,
    generator: torch.Generator,
    device: torch.device,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Trained:
    """Trains on the activations `pool` (n, d), which may be mapped from a file.

    The pool is shuffled and read again as often as it takes to see `settings.tokens` rows.
    """
    sample = pool[torch.randperm(len(pool), generator=generator)[:_SAMPLE]].to(device)
    mean = sample.mean(0)
    # Training runs on centred and scaled activations. Adam's steps have a fixed size, so the result would otherwise
    # depend on the activations' scale.
    scale = (sample - mean).square().sum(1).mean().sqrt()
    scale = torch.where(scale > 1e-6 * mean.norm(), scale, 1)
    weights = _Weights(normalize(torch.randn(k, len(mean), generator=generator)).to(sample), settings.active)
    weights.scale_encoder((sample - mean) / scale)

    steps = math.ceil(settings.tokens / BATCH_SIZE)
    rate = settings.learning_rate or 2e-4 / math.sqrt(k / 2**14)
    optimizer = torch.optim.Adam(weights.all, lr=rate, eps=1e-12, fused=device.type in ("cpu", "cuda"))
    patience = math.ceil(min(_SILENT_SHARE * steps, _SILENT_TOKENS / BATCH_SIZE))
    silent_for = torch.zeros(k, dtype=torch.long, device=device)
    for step, rows in zip(range(steps), _batches(len(pool), generator), strict=False):
        progress(step, steps)
        # The batch is read first, while a GPU is still busy with the last step. Listing the dead concepts waits for
        # the GPU.
        batch = (tables.sent(pool[rows], device) - mean) / scale
        dead = (silent_for >= patience).nonzero()[:, 0]
        fired = weights.set_gradients(batch, dead)
        silent_for = torch.where(fired, 0, silent_for + 1)
        optimizer.param_groups[0]["lr"] = rate * min(
            1, (step + 1) / (_WARM_UP * steps), (steps - step) / (_DECAY * steps)
        )
        optimizer.step()
        weights.atoms /= weights.atoms.norm(dim=1, keepdim=True)

    atoms, offset, encoder, bias = (require_finite(weight, "the topk dictionary") for weight in weights.all)
    offset = offset * scale + mean
    autoencoder = Autoencoder(
        atoms.clone(), offset, encoder.clone(), bias * scale, offset, active=settings.active
    )
    return Trained(autoencoder, steps, float((silent_for >= patience).double().mean()))


def _batches(count: int, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        order = torch.randperm(count, generator=generator)
        yield from (order[rows] for rows in tables.pieces(count - count % min(count, BATCH_SIZE), BATCH_SIZE))


class _Weights:
    def __init__(self, atoms: Tensor, active: int) -> None:
        self.atoms, self.offset = atoms, torch.zeros_like(atoms[0])
        self.encoder, self.bias = atoms.clone(), torch.zeros_like(atoms[:, 0])
        self.all, self._active = [self.atoms, self.offset, self.encoder, self.bias], active

    def scale_encoder(self, sample: Tensor) -> None:
        """Scales the encoder so that the first reconstructions are as long as the activations."""
        length = self._largest(linear(sample, self.encoder)).product(self.atoms).norm()
        self.encoder *= torch.where(length > 0, sample.norm() / length, 1)

    def set_gradients(self, batch: Tensor, dead: Tensor) -> Tensor:
        """Sets the gradients of half the mean squared error plus the auxiliary loss. Gives the concepts that fired (K,)."""
        inputs = batch - self.offset
        preactivations = linear(inputs, self.encoder, self.bias)
        codes = self._largest(preactivations)
        error = codes.product(self.atoms) - inputs
        by_output = error / len(batch)
        by_code = codes.dots(by_output, self.atoms) * (codes.values > 0)

        concepts, order = codes.concepts.sort(stable=True)
        starts = torch.searchsorted(concepts, torch.arange(len(self.atoms), device=batch.device))
        rows = order // self._active

        def by_concept(values: Tensor, table: Tensor) -> Tensor:
            return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=values[order])

        ones = torch.ones_like(batch[:, :1])
        atoms, encoder, bias = (
            by_concept(codes.values, by_output),
            by_concept(by_code, inputs),
            by_concept(by_code, ones)[:, 0],
        )
        if len(dead):
            for whole, part in zip(
                (atoms, encoder, bias),
                self._auxiliary(inputs, preactivations[:, dead], error, dead),
                strict=True,
            ):
                whole[dead] += part
        # The part of a gradient along its own atom is dropped, since normalising the atom would undo it.
        self.atoms.grad = atoms.addcmul_(self.atoms, (atoms * self.atoms).sum(1, keepdim=True), value=-1)
        self.encoder.grad, self.bias.grad, self.offset.grad = (
            encoder,
            bias,
            by_output.sum(0) - bias @ self.encoder,
        )
        return by_concept(codes.values, ones)[:, 0] > 0

    def _auxiliary(
        self, inputs: Tensor, preactivations: Tensor, error: Tensor, dead: Tensor
    ) -> tuple[Tensor, ...]:
        """The auxiliary loss's gradients for the dead concepts' atoms, encoder rows and biases.

        That loss revives dead concepts: those with the largest preactivations, d / 2 at most, must reconstruct what
        the live concepts missed.
        """
        most, codes, atoms = max(1, inputs.shape[1] // 2), preactivations.relu(), self.atoms[dead]
        if len(dead) > most:
            largest, chosen = codes.topk(most, sorted=False)
            codes = torch.zeros_like(codes).scatter_(1, chosen, largest)
        by_output = (codes @ atoms + error) * (_AUXILIARY_WEIGHT / len(inputs))
        by_code = by_output @ atoms.T * (codes > 0)
        return codes.T @ by_output, by_code.T @ inputs, by_code.sum(0)

    def _largest(self, preactivations: Tensor) -> SparseCodes:
        values, concepts = preactivations.topk(self._active, sorted=False)
        starts = torch.arange(len(preactivations) + 1, device=preactivations.device) * self._active
        ones = torch.ones_like(preactivations[:, 0])
        return SparseCodes(
            len(self.atoms), starts, concepts.flatten(), values.relu().flatten(), ones, ones * 0
        )
