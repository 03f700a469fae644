"""FastICA (Hyvärinen, 1999): the symmetric algorithm with the log cosh contrast, on data whitened to K dimensions."""

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Fit
from cdtrack_runner.engine.dictionaries.linalg import principal

_MOST_ITERATIONS = 200
_TOLERANCE = 1e-4


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    mean = train.mean(0)
    singular, directions = principal(train, k, mean)
    if not len(singular):
        return Fit(directions, mean, directions.T)
    deviations = singular / len(train) ** 0.5
    whitening = directions.T / deviations
    white = (train - mean) @ whitening

    start = torch.randn(len(singular), len(singular), generator=generator, dtype=torch.float64)
    rotation, iterations, converged = _orthogonal(start.to(train)), 0, False
    while iterations < _MOST_ITERATIONS and not converged:
        # w <- E[x g(wᵀx)] - E[g'(wᵀx)] w, with g = tanh.
        g = (white @ rotation.T).tanh_()
        updated = _orthogonal(g.T @ white / len(white) - (1 - g.square().mean(0))[:, None] * rotation)
        converged = bool((1 - (updated * rotation).sum(1).abs()).max() < _TOLERANCE)
        rotation, iterations = updated, iterations + 1
    return Fit((rotation * deviations) @ directions, mean, whitening @ rotation.T, iterations, converged)


def _orthogonal(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix)
    return left @ right
