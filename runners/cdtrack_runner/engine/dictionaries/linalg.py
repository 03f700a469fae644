"""Linear algebra that several methods share."""

from collections.abc import Callable

import torch
from torch import Tensor

# Relative to the data's Frobenius norm, float32 rounding leaves singular values below this.
_ROUNDING = 16 * torch.finfo(torch.float32).eps
_MOST_ITERATIONS = 300
_CHECK_EVERY = 10
_TOLERANCE = 2e-4
_MOMENTUM = 0.7


def principal(values: Tensor, k: int, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The top singular values (r,) and right vectors (r, d) of `values - offset`; r is K or the rank if lower."""
    moved = values if offset is None else values - offset
    squares, vectors = torch.linalg.eigh(moved.T @ moved)
    singular, vectors = squares.flip(0).clamp_min(0).sqrt(), vectors.flip(1).T
    rank = min(k, int((singular > _ROUNDING * values.norm()).sum()))
    vectors = vectors[:rank]
    # Makes each vector's largest entry positive. CPU and GPU libraries pick different signs, and a fit that starts
    # from these vectors should be the same on any device.
    return singular[:rank], vectors * vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()


def extrapolated(before: Tensor, atoms: Tensor) -> Tensor:
    """Unit atoms a little further along their last move, which speeds up alternating fits (Ang and Gillis, 2019)."""
    return torch.nn.functional.normalize(torch.lerp(before, atoms, 1 + _MOMENTUM), dim=1)


def iterate(step: Callable[[], None], error: Callable[[], Tensor]) -> tuple[int, bool]:
    """Calls `step` until the squared error stops changing.

    Returns the number of iterations, and whether it converged.
    """
    before = torch.inf
    for iteration in range(1, _MOST_ITERATIONS + 1):
        step()
        if iteration % _CHECK_EVERY == 0:
            now = float(error())
            if abs(before - now) <= _TOLERANCE * now + 1e-9:
                return iteration, True
            before = now
    return _MOST_ITERATIONS, False
