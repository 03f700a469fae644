"""Non-negative least squares for many rows at once.

Each row x minimises ½ xᵀ G x − xᵀ t over x ≥ 0, with the `gram` matrix G shared and its own `target` t.
"""

import torch
from torch import Tensor

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.kernels import linear

# Makes the solution unique when atoms are linearly dependent. Otherwise it changes no more than rounding does.
_RIDGE = 1e-10
# The most bytes of linear systems that are solved at once.
_CPU_BYTES, _GPU_BYTES = 2**23, 2**27
_GUESS_STEPS = 40


def improve(gram: Tensor, target: Tensor, x: Tensor, dual: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Some steps of ADMM (Huang, Sidiropoulos and Liavas, 2016): matrix products only, so quick on a GPU.

    `gram` should have a diagonal near 1. Pass `x` and `dual` back in to continue.
    """
    inverse = torch.linalg.inv(gram + torch.eye(len(gram)).to(gram))
    start = target @ inverse
    for _ in range(steps):
        free = linear(x + dual, inverse).add_(start).sub_(dual)
        x = free.clamp_min(0)
        dual = x - free
    return x, dual


def solve(gram: Tensor, target: Tensor) -> Tensor:
    """The exact solution. Unlike with `improve`, a row's result does not depend on which rows are solved with it."""
    gram = gram + _RIDGE * torch.eye(len(gram)).to(gram)
    # ADMM first guesses which entries are positive, which saves costly rounds of pivoting. It converges soonest if
    # the Gram matrix is scaled so that its least eigenvalue is near 1.
    scale = torch.linalg.eigvalsh(gram)[0].clamp_min(1e-5) ** 0.8
    zeros = torch.zeros_like(target, dtype=torch.float32)
    guess, _ = improve((gram / scale).float(), (target / scale).float(), zeros, zeros, _GUESS_STEPS)
    rows = max(1, (_CPU_BYTES if gram.is_cpu else _GPU_BYTES) // gram.nbytes)
    return torch.cat(
        [_pivot(gram, *part) for part in zip(target.split(rows), (guess > 0).split(rows), strict=True)]
    )


def _pivot(gram: Tensor, target: Tensor, free: Tensor) -> Tensor:
    """Block principal pivoting (Júdice and Pires, 1994), from a guess of which entries are positive."""
    size = len(gram)
    solution = torch.zeros_like(target)
    unsolved = torch.arange(len(target), device=target.device)
    fewest_wrong = torch.full_like(unsolved, size + 1)
    chances = torch.zeros_like(unsolved)
    columns = torch.arange(size, device=target.device)
    for _ in range(100 * size + 100):
        system = torch.where(free[:, :, None] & free[:, None, :], gram, torch.eye(size).to(gram))
        x = torch.cholesky_solve((target * free)[..., None], torch.linalg.cholesky(system))[..., 0]
        slack = 1e-9 * target.abs().amax(1, keepdim=True)
        wrong = torch.where(free, x, x @ gram - target) < -slack
        solution[unsolved] = x.clamp_min(0)
        count = wrong.sum(1)
        if not count.any():
            return solution
        # Swapping all wrong entries between free and zero can cycle. So a row that has not improved for three
        # rounds swaps only its last wrong entry, which cannot cycle.
        chances = torch.where(count < fewest_wrong, 3, chances - 1)
        fewest_wrong = torch.minimum(fewest_wrong, count)
        last = columns == (wrong * columns).amax(1, keepdim=True)
        free = free ^ (wrong & (last | (chances > 0)[:, None]))
        unsolved, target, free, fewest_wrong, chances = (
            part[count > 0] for part in (unsolved, target, free, fewest_wrong, chances)
        )
    raise EngineError(
        "Non-negative least squares did not converge: the atoms are nearly dependent. Lower `concepts`."
    )
