"""A task's measures, from each example's score under each replacement. `metrics.Score` defines the score."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.evaluation.effects import Effect
from cdtrack_runner.engine.evaluation.replacements import RANDOM_MASKS, RANDOM_REMOVALS
from cdtrack_runner.engine.examples import Batch


def logit_diffs(scores: Mapping[str, Tensor], clean: Effect) -> dict[str, Tensor]:
    """Each example's score, under the name of the measure that is their mean."""
    return {
        "logit_diff_clean": clean.score,
        "logit_diff": scores["soft"],
        "logit_diff_full": scores["full"],
        "logit_diff_ablated": scores["mean"],
        "logit_diff_removed": scores["removed"],
        **({"logit_diff_closed": scores["closed"]} if "closed" in scores else {}),
    }


def summary(
    scores: Mapping[str, Tensor], clean: Effect, soft: Effect, test: Batch, seed: int
) -> dict[str, float | None]:
    """A task's measures on test. `scores` has each example's score under each replacement that `measures` names.

    The site's effect is the clean score less the baseline's. Faithfulness is the share of that effect which the
    mask keeps. Necessity is the share that is lost when only the mask's concepts are ablated.
    """

    random_masks, random_removals = (
        torch.stack([scores[name] for name in names if name in scores])
        for names in (RANDOM_MASKS, RANDOM_REMOVALS)
    )
    baseline, groups = scores.get("closed", scores["mean"]), test.document
    site_effect = clean.score - baseline
    measures: dict[str, float | None] = {
        "logit_diff_closed": None,
        **{name: float(values.mean()) for name, values in logit_diffs(scores, clean).items()},
        "task_accuracy": float(soft.is_right.mean()),
        "task_accuracy_clean": float(clean.is_right.mean()),
        **intervals.mean_interval("logit_diff_clean", clean.score, groups, seed, long_tail=False),
        **intervals.share_interval("task_accuracy_clean", clean.is_right, groups),
        "faithfulness_centred": _share(scores["centred"] - baseline, site_effect, groups),
        "faithfulness_by_variance": _share(scores["by_variance"] - baseline, site_effect, groups),
        "site_share": _site_share(clean.score, site_effect, test),
    }
    parts = {
        "faithfulness": scores["soft"] - baseline,
        "faithfulness_random": random_masks.mean(0) - baseline,
        "necessity": clean.score - scores["removed"],
        "necessity_random": clean.score - random_removals.mean(0),
    }
    for name, part in parts.items():
        measures[name] = _share(part, site_effect, groups)
        measures |= intervals.ratio_interval(name, part, site_effect, groups, seed)
    spread = random_masks.mean(1).std() / site_effect.mean().abs()
    return measures | {"faithfulness_random_sd": None if measures["faithfulness"] is None else float(spread)}


def resamples(
    scores: Mapping[str, Tensor], clean: Effect, test: Batch, seed: int
) -> dict[str, list[float] | None]:
    """Bootstrap resamples of the score that the mask recovers, and of the site's effect.

    Their ratio is faithfulness.
    """
    baseline = scores.get("closed", scores["mean"])
    return {
        "recovered_resamples": intervals.resampled_means(scores["soft"] - baseline, test.document, seed),
        "effect_resamples": intervals.resampled_means(clean.score - baseline, test.document, seed),
    }


def on_calibration(
    soft: Effect, full: Effect, baseline: Effect, clean: Effect, examples: Batch
) -> dict[str, float | None]:
    """The measures by which a task's masks are chosen. The ceiling is the faithfulness with all gates open."""
    site_effect, recovered = clean.score - baseline.score, soft.score - baseline.score
    return {
        "calibration_faithfulness": _share(recovered, site_effect, examples.document),
        "calibration_ceiling": _share(full.score - baseline.score, site_effect, examples.document),
        "calibration_recovered": float(recovered.mean()),
    }


def _share(part: Tensor, whole: Tensor, groups: Tensor) -> float | None:
    """mean(part) / mean(whole), or None unless the mean of `whole` is clearly not zero."""
    return float(part.mean() / whole.mean()) if intervals.is_clear(whole, groups) else None


def _site_share(clean: Tensor, site_effect: Tensor, test: Batch) -> float | None:
    """The share of the clean score that is lost when the site is ablated."""
    if not test.has_foil:
        # Without a foil the score is a log-probability, and a share of that means nothing. So this is the share of
        # the answers' probability that is lost: 1 - exp(-effect).
        return float(-(-site_effect.mean()).clamp_max(100).expm1())
    return _share(site_effect, clean, test.document) if clean.mean() > 0 else None
