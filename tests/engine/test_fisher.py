"""The objective `fisher`: its loss is ½ δᵀGδ, and its steps need no model."""

from dataclasses import replace

import pytest
import torch

from cdtrack_runner.engine import positions
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.evaluation.predictions import Predictions
from cdtrack_runner.engine.masks import fitting, refining
from cdtrack_runner.engine.masks.objectives import downstream, fisher
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject
from tests.support import tiny
from tests.support.engine import SETTINGS, cell, fitted, mlp, outcomes, tiny_subject, whole

LONGER = replace(SETTINGS, steps=40, batch_size=32)


def reading(family, site, everywhere, memory=4 * 2**30, count=12, layers=(0, 1, 2)):
    kind = tiny.kind(family)
    examples = tiny.splits(kind, train=16, calibration=count)
    if everywhere:
        examples = positions.at_all(examples, kind, {1, 2, 3}, 0)
    return Subject(
        tiny.model(family).double(), kind, examples, [Site(site, layer) for layer in layers], memory
    )


@pytest.mark.parametrize(
    ("family", "site", "everywhere"),
    [
        ("gpt_neox", "mlp", False),
        ("opt", "mlp", False),
        ("falcon", "attention", False),
        ("llama", "residual", False),
        ("bert", "mlp", False),
        ("llama", "residual", True),
        ("bert", "attention", True),
    ],
)
def test_with_many_labels_its_loss_is_the_exact_quadratic_at_every_layer(
    family, site, everywhere, monkeypatch
):
    subject = reading(family, site, everywhere, count=8)
    chunk = whole(subject, "calibration")
    labels = 1000 if subject.network.is_one_token else 120
    monkeypatch.setattr(fisher, "_LABELS", labels)
    monkeypatch.setattr(fisher, "_LABELS_AT_ALL", labels)
    for where in subject.sites:
        true = subject.clean.at_chunk(where, chunk)[:, None]
        noise = torch.randn(len(true), 12, tiny.WIDTH, generator=torch.Generator().manual_seed(where.layer))
        variants = true + noise.double()
        estimate = fisher.loss(subject, Decoder(where, {}, true, true))(variants, chunk).mean()
        # By forward-mode derivatives, with no labels.
        exact = (
            subject.splits["calibration"]
            .measured.repeated(Predictions(subject, chunk).quadratic(where, variants))
            .mean()
        )
        assert float(estimate) == pytest.approx(float(exact), rel=1.5 / labels**0.5)


@pytest.mark.parametrize("family", ["gpt_neox", "bert"])
def test_its_labels_depend_neither_on_memory_nor_on_the_other_layers(family):
    ample, short = reading(family, "mlp", False), reading(family, "mlp", False, memory=0, layers=(1, 2))
    assert len(short.chunker.chunks(short.splits["calibration"])) > len(
        ample.chunker.chunks(ample.splits["calibration"])
    )
    torch.testing.assert_close(
        *(fisher.loss(subject, Decoder.of(mlp(1), fitted(ample))).gradients for subject in (ample, short)),
        atol=1e-5,
        rtol=0,
    )


def test_its_steps_run_no_part_of_the_model():
    subject = tiny_subject("bert")
    decoder = Decoder.of(mlp(1), fitted(subject))
    problems = [
        fitting.MaskProblem(decoder, fisher.loss(subject, decoder), penalty) for penalty in (1e-5, 1e-1)
    ]
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: pytest.fail("A module ran.")):
        dense, sparse = fitting.fit(subject, problems, SETTINGS)
    assert dense.gates.sum() > sparse.gates.sum() + 1


def test_where_the_site_matters_little_it_has_downstreams_gradient_and_finds_as_good_a_mask(monkeypatch):
    monkeypatch.setattr(fisher, "_LABELS", 256)
    model = tiny.model("gpt_neox")
    for weight in model.gpt_neox.layers[1].mlp.dense_4h_to_h.parameters():
        weight.data *= 0.05
    subject = tiny_subject(model=model, calibration=64)
    concepts = fitted(subject)
    decoder, gates = Decoder.of(mlp(1), concepts), torch.full((1, 8), 0.7).double().requires_grad_()
    ours, exact = (
        torch.autograd.grad(
            module.loss(subject, decoder)(
                decoder.gated("calibration", slice(64), gates), whole(subject, "calibration")
            ).sum(),
            gates,
        )[0]
        for module in (fisher, downstream)
    )
    assert (ours - exact).norm() < 0.03 * exact.norm()

    cells = [cell(concepts, name, penalty=2e-5) for name in ("fisher", "downstream")]
    ours, exact = outcomes(subject, cells, LONGER)
    assert 0.1 < exact.measures["soft_occupancy"] < 0.9
    totals = [found.measures["kl"] + 2e-5 * float(found.scores["gate"].sum()) for found in (ours, exact)]
    assert totals[0] == pytest.approx(totals[1], rel=0.02)
    assert ours.measures["kl"] == pytest.approx(ours.measures["kl_quadratic"], rel=0.02)
    assert ours.measures["refining_steps"] == 0
    torch.testing.assert_close(ours.scores["gate"], unrefined(subject, concepts, 2e-5).gates)


def confident_model(sharpness=30):
    """Its predictions are so sharp that the Fisher matrix sees little of the harm that closing a gate does."""
    model = tiny.model("llama")
    model.lm_head.weight.data *= sharpness
    return model


def unrefined(subject, concepts, penalty):
    decoder = Decoder.of(mlp(1), concepts)
    problem = fitting.MaskProblem(decoder, fisher.loss(subject, decoder), penalty)
    return fitting.fit(subject, [problem], LONGER)[0]


def test_where_a_sites_effect_is_large_the_mask_is_downstreams_whatever_the_test_split():
    gates = []
    for test_seed in (3, 9):
        subject = tiny_subject("llama", model=confident_model(), calibration=32, test_seed=test_seed)
        concepts = fitted(subject, k=16)
        cells = [cell(concepts, name, penalty=0.1) for name in ("fisher", "downstream")]
        ours, exact = outcomes(subject, cells, LONGER)
        assert ours.measures["refining_steps"] == LONGER.steps
        torch.testing.assert_close(ours.scores["gate"], exact.scores["gate"])
        gates.append(ours.scores["gate"])
    assert torch.equal(*gates)
    assert unrefined(subject, concepts, 0.1).gates.mean() < exact.measures["soft_occupancy"] - 0.15


def test_a_mask_is_refined_if_only_the_slope_is_misjudged(monkeypatch):
    monkeypatch.setattr(refining, "_KL_FACTOR", torch.inf)
    subject = tiny_subject("llama", model=confident_model(), calibration=32)
    (outcome,) = outcomes(subject, [cell(fitted(subject, k=16), "fisher", penalty=0.1)], LONGER)
    assert outcome.measures["refining_steps"] == LONGER.steps


def test_where_the_estimate_is_a_little_off_corrections_give_nearly_downstreams_mask(monkeypatch):
    subject = tiny_subject("llama", model=confident_model(5), calibration=32)
    concepts, penalties = fitted(subject, k=16), (0.02, 0.03)

    def masks(objective, penalties):
        return outcomes(
            subject, [cell(concepts, objective, penalty=penalty) for penalty in penalties], LONGER
        )

    corrected, exact = masks("fisher", penalties), masks("downstream", penalties)
    for penalty, ours, wanted in zip(penalties, corrected, exact, strict=True):
        kept = wanted.scores["gate"].sum()
        assert ours.measures["refining_steps"] == 2
        assert abs(ours.scores["gate"].sum() - kept) < 0.5
        assert unrefined(subject, concepts, penalty).gates.sum() < kept - 1.5
    torch.testing.assert_close(masks("fisher", penalties[1:])[0].scores["gate"], corrected[1].scores["gate"])

    monkeypatch.setattr(refining._Check, "has_settled", False)
    (never_settled,) = masks("fisher", penalties[1:])
    assert never_settled.measures["refining_steps"] == LONGER.steps
    torch.testing.assert_close(never_settled.scores["gate"], exact[1].scores["gate"])
