"""A fitted mask's measures, its controls, and its concepts' scores.

Each measure comes from replacing the site's activation and comparing the prediction with the clean one. The
replacements have these names:

- "soft": the mask as it was fitted. Its KL is the measure `kl`.
- "hard": the mask with each gate rounded to 0 or 1.
- "centred": the mask, with closed gates giving their concept's mean code rather than zero. Under a task's ablation
  it equals "soft".
- `SHUFFLES`: "centred" with the gates shuffled among the concepts.
- "full": all gates open, which shows the dictionary's own error.
- "closed": all gates closed. It is measured only if the error is kept.
- "mean": the whole site mean-ablated or, if that is the task's ablation, patched from the counterfactual.
- "zero": the whole site zero-ablated.

A mask is judged against its **baseline**: "closed" if the error is kept, and otherwise "mean".
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine import ablations, codes
from cdtrack_runner.engine.ablations import Ablation, MeanAblation, ZeroAblation
from cdtrack_runner.engine.cells import CellRequest, Outcome
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.dictionaries.dictionary import equal_within_rounding, nmse_of
from cdtrack_runner.engine.evaluation import replacements, task_measures
from cdtrack_runner.engine.evaluation.effects import Effect, Survey, survey, task_scores
from cdtrack_runner.engine.evaluation.intervals import clustered_error, intervals, is_clear, least_whole
from cdtrack_runner.engine.evaluation.replacements import SHUFFLES, Replacement
from cdtrack_runner.engine.examples import counterfactual_of
from cdtrack_runner.engine.masks.fitting import FittedMask
from cdtrack_runner.engine.positions import Rows
from cdtrack_runner.engine.subject import Subject

_SMALLEST_ENTROPY = 1e-9

Measures = dict[str, float | None]


class FittedCell(NamedTuple):
    cell: CellRequest
    decoder: Decoder
    mask: FittedMask


def measure(subject: Subject, fitted: Sequence[FittedCell], seed: int) -> list[Outcome]:
    """Runs all the cells' replacements in one pass over each split, and then sums up each cell."""
    test_split, calibration_split = subject.splits["test"], subject.splits["calibration"]
    sites, is_task = {cell.site for cell, _, _ in fitted}, test_split.examples.is_task
    mean, ablation = MeanAblation.of(subject, *sites), ablations.baseline(subject, *sites)
    on_test, on_calibration = _replacements(fitted, ablation, is_task, seed)
    all_open = {
        decoder: replacements.gated(decoder, "test", torch.ones_like(mask.gates))
        for _, decoder, mask in fitted
    }
    calibration = survey(subject, "calibration", on_calibration)
    test = survey(subject, "test", on_test, all_open, [(cell, "soft") for cell, _, _ in fitted])
    for split, surveyed in (("calibration", calibration), ("test", test)):
        _zero_kl_of_constant_sites(subject, split, surveyed, mean)

    extra_scores = _extra_task_scores(subject, fitted, on_test, test, ablation, seed) if is_task else {}
    nmse = {site: nmse_of(subject.clean.at(site, "test")) for site in mean.means}
    examples = test_split.measured.present(len(test_split))
    by_concept = {
        decoder: concept_scores(decoder, test.gradients[decoder] / examples) for decoder in all_open
    }

    outcomes = []
    for cell, decoder, mask in fitted:
        effects = {name: test.effects[cell, name] for name in ("soft", "hard", "centred", *SHUFFLES)}
        effects |= {name: test.effects[cell.site, name] for name in ("mean", "zero")}
        effects["full"] = test.effects[decoder]
        if decoder.keeps_error:
            effects["closed"] = test.effects[_baseline_key(decoder)]
        quadratic = test.quadratics.get((cell, "soft"))
        measures = {
            **summary(
                effects,
                test.clean,
                test.entropy,
                test_split.examples.document,
                mask.gates,
                seed,
                test_split.measured,
            ),
            "kl_quadratic": None
            if quadratic is None
            else float(test_split.measured.repeated(quadratic).mean()),
            "nmse": nmse[cell.site](on_test[cell, "soft"].activations),
            **sparsity(decoder, mask.gates),
            "refining_steps": mask.refining_steps,
            **calibration_summary(
                calibration.effects[cell, "soft"],
                calibration.effects[_baseline_key(decoder)],
                calibration_split.measured,
                decoder.keeps_error,
            ),
        }
        artifacts = {
            "gates": mask.gates,
            "loss_curve": mask.loss_curve,
            "occupancy_curve": mask.occupancy_curve,
            "train_mean": mean.means[cell.site],
            **kls(effects),
        }
        resamples = {}
        if is_task:
            scores = {name: effect.score for name, effect in effects.items()} | extra_scores[cell]
            measures |= task_measures.summary(scores, test.clean, effects["soft"], test_split.examples, seed)
            keys = (cell, "soft"), (decoder, "full"), _baseline_key(decoder)
            soft, full, baseline = (calibration.effects[key] for key in keys)
            measures |= task_measures.on_calibration(
                soft, full, baseline, calibration.clean, calibration_split.examples
            )
            artifacts |= task_measures.logit_diffs(scores, test.clean)
            resamples = task_measures.resamples(scores, test.clean, test_split.examples, seed)
        outcomes.append(
            Outcome(
                cell,
                measures,
                {"gate": mask.gates, **by_concept[decoder]},
                artifacts | decoder.alignment,
                resamples,
            )
        )
    return outcomes


def _replacements(
    fitted: Sequence[FittedCell], ablation: Ablation, is_task: bool, seed: int
) -> tuple[dict[Hashable, Replacement], dict[Hashable, Replacement]]:
    """The replacements to run on test, and those to run on calibration.

    Each key is (owner, name), where the owner is a site, a decoder or a cell. So the cells of one site share its
    "mean" and "zero".
    """
    on_test: dict[Hashable, Replacement] = {}
    on_calibration: dict[Hashable, Replacement] = {}
    for cell, decoder, mask in fitted:
        on_test[cell.site, "zero"] = replacements.ablated(cell.site, "test", ZeroAblation(decoder.offset))
        on_test[cell.site, "mean"] = replacements.ablated(cell.site, "test", ablation)
        on_test[_baseline_key(decoder)] = replacements.baseline(decoder, "test", ablation)
        for name, replacement in replacements.of_mask(decoder, mask.gates, ablation, seed).items():
            on_test[cell, name] = replacement
        on_calibration[_baseline_key(decoder)] = replacements.baseline(decoder, "calibration", ablation)
        on_calibration[cell, "soft"] = replacements.gated(decoder, "calibration", mask.gates)
        if is_task:
            on_calibration[decoder, "full"] = replacements.gated(
                decoder, "calibration", torch.ones_like(mask.gates)
            )
    return on_test, on_calibration


def _baseline_key(decoder: Decoder) -> Hashable:
    return (decoder, "closed") if decoder.keeps_error else (decoder.site, "mean")


def _zero_kl_of_constant_sites(subject: Subject, split: str, surveyed: Survey, mean: MeanAblation) -> None:
    """Where an activation always equals its mean, ablating it changes nothing, and the measured KL is only rounding.

    Under a counterfactual, that needs the counterfactual prompts to give the same activation too.
    """
    splits = [name for name in (split, counterfactual_of(split)) if name in subject.splits]
    for site, vector in mean.means.items():
        if (site, "mean") in surveyed.effects and all(
            equal_within_rounding(subject.clean.at(site, name), vector) for name in splits
        ):
            surveyed.effects[site, "mean"].kl.zero_()


def _extra_task_scores(
    subject: Subject,
    fitted: Sequence[FittedCell],
    on_test: Mapping[Hashable, Replacement],
    test: Survey,
    ablation: Ablation,
    seed: int,
) -> dict[CellRequest, dict[str, Tensor]]:
    """Each cell's scores under its `replacements.of_task`. Any that `test` has already measured is not run again."""
    known = {
        replacement.identity: test.effects[key].score
        for key, replacement in on_test.items()
        if replacement.identity
    }
    known[replacements.UNCHANGED] = test.clean.score
    extra = {
        cell: replacements.of_task(decoder, subject.clean.at(cell.site, "test"), mask.gates, ablation, seed)
        for cell, decoder, mask in fitted
    }
    scores = task_scores(
        subject, "test", {(cell, name): extra[cell][name] for cell in extra for name in extra[cell]}, known
    )
    return {cell: {name: scores[cell, name] for name in extra[cell]} for cell in extra}


def kls(effects: Mapping[str, Effect]) -> dict[str, Tensor]:
    """Each example's KL, under the name of the measure that is their mean."""
    controls = ("hard", "full", "centred", "mean", "zero", "closed")
    return {
        "kl": effects["soft"].kl,
        **{f"kl_{name}": effects[name].kl for name in controls if name in effects},
        "kl_shuffled": torch.stack([effects[name].kl for name in SHUFFLES]).mean(0),
    }


def summary(
    effects: Mapping[str, Effect],
    clean: Effect,
    entropy: Tensor,
    documents: Tensor,
    gates: Tensor,
    seed: int,
    measured: Rows | None = None,
) -> Measures:
    """The measures on test, as means over all measured positions. `effects` has "closed" only if the error is kept."""
    if measured:
        effects = {name: effect.by_position(measured) for name, effect in effects.items()}
        clean = clean.by_position(measured)
        entropy, documents = measured.repeated(entropy), measured.repeated(documents)
    soft, mean_entropy = effects["soft"], float(entropy.mean())
    harm_of_zero = effects["zero"].cross_entropy - clean.cross_entropy

    def ce_recovered(effect: Effect) -> float | None:
        if not (harm_of_zero.mean() > 0 and is_clear(harm_of_zero, documents)):
            return None
        return float(1 - (effect.cross_entropy - clean.cross_entropy).mean() / harm_of_zero.mean())

    return {
        "kl_closed": None,
        **{name: float(values.mean()) for name, values in kls(effects).items()},
        "soft_occupancy": float(gates.double().mean()),
        "hard_occupancy": float((gates > 0.5).double().mean()),
        "kl_se": clustered_error(soft.kl, documents),
        **intervals(kls(effects), documents, seed),
        "relative_kl": float(soft.kl.mean()) / mean_entropy if mean_entropy > _SMALLEST_ENTROPY else None,
        "kl_recovered": _kl_recovered(soft, effects.get("closed", effects["mean"]), "closed" in effects),
        "ce_recovered": ce_recovered(soft),
        "ce_recovered_full": ce_recovered(effects["full"]),
        "delta_ce": float((soft.cross_entropy - clean.cross_entropy).mean()),
        "accuracy_damage": 100 * float((clean.correct - soft.correct).mean()),
        "entropy": mean_entropy,
        "cross_entropy": float(clean.cross_entropy.mean()),
        "accuracy": 100 * float(clean.correct.mean()),
    }


def calibration_summary(soft: Effect, baseline: Effect, measured: Rows, keeps_error: bool) -> Measures:
    """kl_recovered on calibration. Masks are chosen by it, so that no choice depends on the test split."""
    soft, baseline = soft.by_position(measured), baseline.by_position(measured)
    return {"calibration_kl_recovered": _kl_recovered(soft, baseline, keeps_error)}


def _kl_recovered(soft: Effect, baseline: Effect, keeps_error: bool) -> float | None:
    """The share of the baseline's KL that the mask removes. None if that KL is too small to divide by."""
    baseline_kl = float(baseline.kl.mean())
    return 1 - float(soft.kl.mean()) / baseline_kl if baseline_kl >= least_whole(keeps_error) else None


def sparsity(decoder: Decoder, gates: Tensor) -> Measures:
    return {
        "l0": decoder.l0,
        "live_occupancy": float(gates[decoder.live].double().mean()) if decoder.live.any() else None,
    }


def concept_scores(decoder: Decoder, mean_moments: Tensor) -> dict[str, Tensor]:
    """Three scores (K,) of each concept on test, with g an example's gradient of the cross-entropy by the concept's gate.

    `energy` is the mean squared code, `tau` the mean of g², and `omega` the square of the mean of g. `mean_moments`
    (2, K) has the means of g and of g², at all gates open.
    """
    gradient, squared_gradient = mean_moments
    energy = codes.means(decoder.codes["test"], torch.square)
    return {"energy": energy, "tau": squared_gradient, "omega": gradient.square()}
