from dataclasses import replace

import pytest
import torch

from cdtrack.domain.catalogue import DEFAULT_METHODS, DEFAULT_OBJECTIVES
from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.examples import SPLITS
from cdtrack_runner.engine.intervention import hook
from tests.support import tiny
from tests.support.engine import cell, fitted, mlp, near, outcomes, tiny_subject


def test_reconstruction_gates_match_the_closed_form():
    # No bias here, so no concept dominates: a gate near 1 would take far more steps to come back from saturation.
    subject = tiny_subject("llama")
    concepts = fitted(subject, k=16)
    share = (
        concepts.codes["calibration"].square().mean(0)
        / subject.clean.at(mlp(1), "calibration").var(0, correction=0).sum()
    )
    penalty = float(2 * share.median())
    expected = (1 - penalty / (2 * share)).clamp_min(0)
    assert (expected == 0).sum() >= 4
    assert (expected > 0.3).sum() >= 4
    (outcome,) = outcomes(
        subject, [cell(concepts, "reconstruction", penalty=penalty)], MaskSettings(1500, 20, 0.02)
    )
    # 0.02: a gate reaches 0 only in the limit.
    torch.testing.assert_close(outcome.scores["gate"], expected, atol=0.02, rtol=0)


def test_downstream_selects_the_quiet_directions_that_reach_the_output_and_reconstruction_does_not():
    model, quiet = tiny.model("llama"), [3, 11]
    with torch.no_grad():
        # The last MLP writes little along two axes, and the head reads nothing else.
        model.model.layers[2].mlp.down_proj.weight[quiet] *= 0.02
        model.model.norm.forward = lambda stream: stream
        read = model.lm_head.weight[:, quiet] * 300
        model.lm_head.weight.zero_()[:, quiet] = read
        for writer in (
            *(block.mlp.down_proj for block in model.model.layers[:2]),
            *(b.self_attn.o_proj for b in model.model.layers),
        ):
            writer.weight[quiet] = 0
        model.model.embed_tokens.weight[:, quiet] = 0
    subject = tiny_subject("llama", model=model, calibration=64)
    codes = {split: subject.clean.at(mlp(2), split) for split in SPLITS}
    axes = Dictionary(torch.eye(tiny.WIDTH).double(), torch.zeros(tiny.WIDTH).double(), None, codes)
    cells = [cell(axes, objective, site=mlp(2)) for objective in ("downstream", "reconstruction")]
    downstream, reconstruction = (
        o.scores["gate"] > 0.5 for o in outcomes(subject, cells, MaskSettings(128, 32, 0.1))
    )
    assert downstream.nonzero().flatten().tolist() == quiet
    assert (~reconstruction).nonzero().flatten().tolist() == quiet


@pytest.mark.parametrize(("family", "penalty"), [("gpt_neox", 0.01), ("bert", 0.0003)])
def test_a_downstream_mask_equals_a_plain_loop_over_the_hook(family, penalty):
    subject = tiny_subject(family)
    concepts, calibration = fitted(subject, method="ica"), subject.splits["calibration"].examples
    alpha = torch.zeros(8, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([alpha], lr=0.1)
    for step, temperature in enumerate(torch.logspace(0, -1, 12, dtype=torch.float64)):
        rows = torch.arange(8 * step, 8 * step + 8) % 20
        batch, z = calibration.take(rows, subject.device), torch.sigmoid(alpha / temperature)
        activation = (z * concepts.codes["calibration"][rows]) @ concepts.atoms + concepts.offset
        log_p, log_q = (
            hook.logits(subject.network.anatomy, batch, changes).log_softmax(-1)
            for changes in ({}, {mlp(1): activation})
        )
        adam.zero_grad()
        ((log_p.exp() * (log_p - log_q)).sum(-1).mean() + penalty * z.sum()).backward()
        adam.step()
    (outcome,) = outcomes(subject, [cell(concepts, "downstream", penalty=penalty)])
    assert outcome.scores["gate"].std() > 0.05
    torch.testing.assert_close(outcome.scores["gate"], torch.sigmoid(alpha.detach() / 0.1), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("brief_fits")
@pytest.mark.parametrize("family", ["gpt_neox", "modernbert"])
def test_a_cell_depends_neither_on_its_neighbours_nor_on_chunks_or_kept_recordings(family):
    roomy, tight = tiny_subject(family, train=40, test=20), tiny_subject(family, train=40, test=20)
    tight.chunker.limits = replace(tight.chunker.limits, examples=4, rows=4, kept=0)
    concepts = {layer: fitted(roomy, mlp(layer)) for layer in (0, 1)}
    wanted = [cell(concepts[1], objective) for objective in DEFAULT_OBJECTIVES]
    others = [
        cell(concepts[layer], objective, mlp(layer), 0.1)
        for objective in DEFAULT_OBJECTIVES
        for layer in (0, 1)
    ]
    together = outcomes(roomy, wanted + others)
    for request, beside in zip(wanted, together, strict=False):
        (alone,) = outcomes(tight, [request])
        torch.testing.assert_close(alone.scores, beside.scores, atol=1e-6, rtol=1e-5)
        assert alone.measures == near(beside.measures, rel=1e-5, abs=1e-8)


@pytest.mark.usefixtures("brief_fits")
@pytest.mark.parametrize("method", DEFAULT_METHODS)
def test_changing_the_test_split_changes_no_dictionary_translator_alignment_or_gate(method):
    def fit_all(**test):
        early, last = tiny_subject(seed=1, train=32, **test), tiny_subject(train=32, **test)
        source, target = fitted(early, method=method), fitted(last, method=method)
        cells = [
            cell(target, name, source=source if name == "transfer" else None) for name in DEFAULT_OBJECTIVES
        ]
        found = outcomes(last, cells)
        translator = last.once(("translator", mlp(1)), None)
        kept = [target.atoms, target.offset, target.codes["calibration"], translator.weight, translator.bias]
        kept += [found[-1].artifacts["alignment"], *(outcome.scores["gate"] for outcome in found)]
        return kept, [(o.measures["kl"], o.measures["calibration_kl_recovered"]) for o in found]

    (first, measured), (second, measured_again) = fit_all(), fit_all(test=17, test_seed=9)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for (kl, on_calibration), (other_kl, on_calibration_again) in zip(measured, measured_again, strict=True):
        assert kl != other_kl
        assert on_calibration is not None
        assert on_calibration == on_calibration_again
