"""SemiNMF (Ding, Li and Jordan, 2010): non-negative codes, and atoms of any sign."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from cdtrack_runner.engine.dictionaries import nnls
from cdtrack_runner.engine.dictionaries.dictionary import Fit
from cdtrack_runner.engine.dictionaries.linalg import extrapolated, iterate, principal
from cdtrack_runner.engine.kernels import linear

_INNER_STEPS = 4
_K_MEANS_STEPS = 10


def encoded_part(activations: Tensor) -> Tensor:
    return activations


def fit(train: Tensor, k: int, generator: torch.Generator) -> Fit:
    singular, directions = principal(train, k)
    offset = torch.zeros_like(train[0])
    if not len(singular):
        return Fit(directions, offset)
    data = (train / train.norm()).float()
    columns = data.T.contiguous()
    # The start that Ding et al. use: k-means cluster memberships, plus 0.2.
    codes = _memberships(data, len(singular), generator) + 0.2
    atoms, dual = directions.float(), torch.zeros_like(codes)

    def step() -> None:
        nonlocal codes, dual, atoms
        unit = normalize(codes, dim=0)
        gram = (unit.T @ unit).double()
        # Least squares for the atoms. A small ridge keeps the system solvable, and a small pull towards the old
        # atoms keeps the direction of one that no code uses.
        ridge = 1e-7 * torch.eye(len(gram)).to(gram)
        scaled = torch.linalg.solve(gram + ridge, linear(columns, unit.T).T.double() + 1e-12 * atoms).float()
        lengths = scaled.norm(dim=1)
        before, atoms = atoms, (scaled / lengths[:, None]).contiguous()
        atoms_ahead = extrapolated(before, atoms)
        codes, dual = nnls.improve(
            atoms_ahead @ atoms_ahead.T, linear(data, atoms_ahead), unit * lengths, dual, _INNER_STEPS
        )

    iterations, converged = iterate(step, lambda: torch.addmm(data, codes, atoms, alpha=-1).square().sum())
    return Fit(atoms.double(), offset, None, iterations, converged)


def _memberships(data: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """(n, K), one-hot, from k-means."""
    # Distinct starting points, even where many activations are equal.
    distinct = data.unique(dim=0)
    centres = distinct[torch.randperm(len(distinct), generator=generator)[:k].to(data.device)]
    for _ in range(_K_MEANS_STEPS):
        members = one_hot(torch.cdist(data, centres).argmin(1), k).to(data)
        sizes = members.sum(0)[:, None]
        centres = torch.where(sizes > 0, members.T @ data / sizes, centres)
    return members
