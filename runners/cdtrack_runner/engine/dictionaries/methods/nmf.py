"""NMF of the activation's positive part, by alternating non-negative least squares."""

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries import nnls
from cdtrack_runner.engine.dictionaries.dictionary import Fit
from cdtrack_runner.engine.dictionaries.linalg import extrapolated, iterate, principal
from cdtrack_runner.engine.kernels import linear

_INNER_STEPS = 4


def encoded_part(activations: Tensor) -> Tensor:
    return activations.clamp_min(0)


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    positive, offset = encoded_part(train), torch.zeros_like(train[0])
    start = _nndsvd(positive, k)
    if not len(start):
        return Fit(start, offset)
    data, atoms = (positive / positive.norm()).float(), start.float()
    columns = data.T.contiguous()
    codes = data.new_zeros(len(data), len(atoms))
    codes_dual, atoms_dual = torch.zeros_like(codes), torch.zeros_like(atoms.T)

    atoms_ahead = atoms

    def step() -> None:
        nonlocal codes, codes_dual, atoms, atoms_dual, atoms_ahead
        # Solves for the codes with the atoms fixed, and then the reverse. The fixed factor is scaled to unit length
        # for each concept, so that ADMM's single step size suits them all.
        codes, codes_dual = nnls.improve(
            atoms_ahead @ atoms_ahead.T, linear(data, atoms_ahead), codes, codes_dual, _INNER_STEPS
        )
        scale = codes.norm(dim=0).clamp_min(1e-12)
        unit = codes / scale
        scaled, atoms_dual = nnls.improve(
            unit.T @ unit, linear(columns, unit.T), atoms.T * scale, atoms_dual, _INNER_STEPS
        )
        lengths = scaled.norm(dim=0)
        # An atom that vanishes keeps its direction, and may be taken up again.
        before, atoms = atoms, torch.where(lengths > 0, scaled / lengths, atoms.T).T.contiguous()
        atoms_ahead = extrapolated(before, atoms)
        codes = unit * lengths

    iterations, converged = iterate(step, lambda: torch.addmm(data, codes, atoms, alpha=-1).square().sum())
    return Fit(atoms.double(), offset, None, iterations, converged)


def _nndsvd(positive: Tensor, k: int) -> Tensor:
    """Unit atoms from the larger one-signed part of each singular pair (Boutsidis and Gallopoulos, 2008)."""
    _, right = principal(positive, k)
    left = right @ positive.T

    def mass(sign: int) -> Tensor:
        return (sign * left).clamp_min(0).norm(dim=1) * (sign * right).clamp_min(0).norm(dim=1)

    atoms = torch.where((mass(1) >= mass(-1))[:, None], right, -right).clamp_min(0)
    return torch.nn.functional.normalize(atoms, dim=1)
