"""Checking masks that were fitted to an approximation of the KL, and refining those for which it fails.

A **check** measures the real KL and its gradient at a mask's gates. It also gives a **corrected** mask, which is
fitted to the approximation once more: scaled to the real KL, and with the remaining error of its gradient added to
each gate's penalty. That fit needs no pass through the model. Every fit starts afresh, since a gate that has closed
has too small a gradient to open again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.masks import fitting
from cdtrack_runner.engine.masks.fitting import FittedMask, MaskProblem
from cdtrack_runner.engine.masks.objectives import downstream
from cdtrack_runner.engine.subject import Subject

# A check reads this many calibration examples, and so costs as much as four steps of `downstream`.
_CHECKED_EXAMPLES = 128
# The approximation fails if it misses the real KL by more than this factor, or the number of kept concepts by more
# than this share.
_KL_FACTOR, _KEPT_SHARE = 1.25, 0.1
# An error is ignored if it is below this many concepts, or the penalty for that many, or float32's rounding of a KL.
_NEGLIGIBLE_CONCEPTS, _NEGLIGIBLE_KL = 0.5, 1e-6
# Up to this factor between the two KLs, corrected masks are as close to `downstream`'s as those that pass unchanged.
_CORRECTABLE_FACTOR = 1.75
_MOST_CORRECTIONS = 3


@dataclass(frozen=True)
class _Check:
    """What the real KL says about one mask."""

    corrected: FittedMask
    corrected_penalties: Tensor  # (K,): those that `corrected` was fitted with
    penalty: float
    kept: float  # the sum of the mask's gates
    kl: float
    estimate: float  # of `kl`, by the approximation
    kept_if_corrected: float

    def is_within(self, factor: float) -> bool:
        """Whether the estimate is within this factor of the real KL."""
        smaller, larger = sorted((self.kl, self.estimate))
        negligible = _NEGLIGIBLE_CONCEPTS * self.penalty + _NEGLIGIBLE_KL
        return larger <= max(factor * smaller, smaller + negligible)

    @property
    def has_settled(self) -> bool:
        """Whether the correction keeps about as many concepts.

        Comparing the KLs is not enough: most of a KL may come from the dictionary's own error, whereas the gradient
        decides which gates close.
        """
        return abs(self.kept_if_corrected - self.kept) <= _KEPT_SHARE * self.kept + _NEGLIGIBLE_CONCEPTS


def refine(
    subject: Subject, problems: Sequence[MaskProblem], masks: Sequence[FittedMask], settings: MaskSettings
) -> list[FittedMask]:
    """A mask that passes its check stays. Another is corrected until it settles, or else fitted to the real KL."""
    refiner, refined = _Refiner(subject, problems, settings), {}
    checks = refiner.check(dict(enumerate(masks)), {})
    for index, check in checks.items():
        if check.is_within(_KL_FACTOR) and check.has_settled:
            refined[index] = replace(masks[index], refining_steps=0)

    # The first check has made the first correction.
    for corrections in range(2, _MOST_CORRECTIONS + 1):
        to_check = {
            index: check.corrected
            for index, check in checks.items()
            if index not in refined and check.is_within(_CORRECTABLE_FACTOR)
        }
        checks = refiner.check(to_check, checks)
        for index, check in checks.items():
            if check.is_within(_CORRECTABLE_FACTOR) and check.has_settled:
                refined[index] = replace(check.corrected, refining_steps=corrections)

    refined |= refiner.fit_to_the_kl([index for index in range(len(masks)) if index not in refined])
    return [refined[index] for index in range(len(masks))]


class _Refiner:
    """Works on several masks at once, each named by the index of its problem."""

    def __init__(self, subject: Subject, problems: Sequence[MaskProblem], settings: MaskSettings) -> None:
        self._subject, self._settings, self._approximate = subject, settings, problems
        self._real = [
            replace(problem, loss=downstream.loss(subject, problem.decoder)) for problem in problems
        ]

    def check(self, masks: Mapping[int, FittedMask], earlier: Mapping[int, _Check]) -> dict[int, _Check]:
        """`earlier` has the checks that gave these masks, if they are corrected ones."""
        if not masks:
            return {}
        approximate, real = (
            [problems[index] for index in masks] for problems in (self._approximate, self._real)
        )
        gates = torch.stack([mask.gates for mask in masks.values()])
        examples = min(_CHECKED_EXAMPLES, len(self._subject.splits["calibration"]))
        estimate, estimated_slope = fitting.evaluate(self._subject, approximate, gates, examples)
        kl, slope = fitting.evaluate(self._subject, real, gates, examples)

        # With Q the approximation and s the real KL over its estimate, the corrected mask z minimises
        #     s Q(z) + (penalty + slope - s estimated_slope) · z.
        # Divided by s, that is Q with other penalties. Where both KLs are only rounding, s is near 1.
        scale = (kl.clamp_min(0) + _NEGLIGIBLE_KL) / (estimate + _NEGLIGIBLE_KL)
        penalties = gates.new_tensor([problem.penalty for problem in real])
        corrected_penalties = (penalties[:, None] + slope) / scale[:, None] - estimated_slope
        require_finite(corrected_penalties, "a mask's gradient")
        if earlier:
            # Half way from the last correction's penalties to these. Otherwise a gate whose gradient is misjudged only
            # while it is closed would open and close in turn.
            before = torch.stack([earlier[index].corrected_penalties for index in masks])
            corrected_penalties = (before + corrected_penalties) / 2
        corrected = fitting.fit(
            self._subject,
            [
                replace(problem, penalty=row)
                for problem, row in zip(approximate, corrected_penalties, strict=True)
            ],
            self._settings,
        )

        kept_if_corrected = torch.stack([mask.gates.sum() for mask in corrected])
        numbers = torch.stack([penalties, gates.sum(1), kl, estimate, kept_if_corrected], 1).tolist()
        return {
            index: _Check(corrected[row], corrected_penalties[row], *numbers[row])
            for row, index in enumerate(masks)
        }

    def fit_to_the_kl(self, indices: Sequence[int]) -> dict[int, FittedMask]:
        if not indices:
            return {}
        with kernels.precision(self._settings.precision):
            masks = fitting.fit(self._subject, [self._real[index] for index in indices], self._settings)
        steps = self._settings.steps
        return {
            index: replace(mask, refining_steps=steps) for index, mask in zip(indices, masks, strict=True)
        }
