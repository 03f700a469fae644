"""A task's measures, from each example's m under each replacement."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.evaluation.effects import Effect
from cdtrack_runner.engine.evaluation.replacements import RANDOM_MASKS, RANDOM_REMOVALS
from cdtrack_runner.engine.examples import Batch


def logit_diffs(margins: Mapping[str, Tensor], untouched: Effect) -> dict[str, Tensor]:
    """Each example's m, under the name of the measure that is their mean."""
    return {
        "logit_diff_clean": untouched.margin,
        "logit_diff": margins["soft"],
        "logit_diff_full": margins["full"],
        "logit_diff_ablated": margins["mean"],
        "logit_diff_removed": margins["removed"],
        **({"logit_diff_closed": margins["closed"]} if "closed" in margins else {}),
    }


def summary(
    margins: Mapping[str, Tensor], untouched: Effect, soft: Effect, test: Batch, seed: int
) -> dict[str, float | None]:
    def hits(effect: Effect) -> Tensor:
        return (effect.margin > 0).double() if test.has_foil else effect.correct

    def mean_of(names: tuple[str, ...]) -> Tensor:
        return torch.stack([margins[name] for name in names]).mean(0)

    clean, ablated, groups = untouched.margin, margins.get("closed", margins["mean"]), test.document
    whole = clean - ablated
    parts = {
        "faithfulness": margins["soft"] - ablated,
        "faithfulness_random": mean_of(RANDOM_MASKS) - ablated,
        "necessity": clean - margins["removed"],
        "necessity_random": clean - mean_of(RANDOM_REMOVALS),
    }
    is_defined, means = (
        intervals.is_clear(whole, groups),
        intervals.resampled([clean, whole, *parts.values()], groups, seed),
    )

    def share(part: Tensor) -> float | None:
        return float(part.mean() / whole.mean()) if is_defined else None

    found: dict[str, float | None] = {
        "logit_diff_closed": None,
        **{name: float(values.mean()) for name, values in logit_diffs(margins, untouched).items()},
        "task_accuracy": float(hits(soft).mean()),
        "task_accuracy_clean": float(hits(untouched).mean()),
        **intervals.ends("logit_diff_clean", means[0] if means else None),
        **intervals.share_interval("task_accuracy_clean", hits(untouched), groups),
        "faithfulness_centred": share(margins["centred"] - ablated),
        "site_share": _site_share(clean, whole, test),
    }
    for place, (name, part) in enumerate(parts.items(), 2):
        has_interval = means is not None and is_defined and bool(means[1].all())
        found |= {
            name: share(part),
            **intervals.ends(name, means[place] / means[1] if means and has_interval else None),
        }
    return found


def faithfulness(soft: Effect, mean: Effect, untouched: Effect, examples: Batch) -> float | None:
    whole = untouched.margin - mean.margin
    return (
        float((soft.margin - mean.margin).mean() / whole.mean())
        if intervals.is_clear(whole, examples.document)
        else None
    )


def _site_share(clean: Tensor, whole: Tensor, test: Batch) -> float | None:
    if not test.has_foil:
        # A log-probability has no zero to measure a share from. The probability has.
        return float(-(-whole.mean()).clamp_max(100).expm1())
    return (
        float(whole.mean() / clean.mean())
        if clean.mean() > 0 and intervals.is_clear(clean, test.document)
        else None
    )
