"""Circuits' numbers in each family, against hooks on an untouched model."""

import logging

import pytest
import torch

from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.circuits import (
    attention_scores,
    effects,
    faithfulness,
    fitting,
    passes,
    run,
    verdicts,
    whole_model,
)
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject
from tests.support import candidates, circuits, tiny
from tests.support.engine import GPU, within

POST_NORM = {"bert", "roberta", "distilbert", "albert", "electra", "deberta", "deberta-v2"}
ABLATIONS = ("counterfactual", "mean")


def subject_of(family, train, test, ablation="counterfactual", model=None):
    kind = tiny.kind(family)
    examples = circuits.examples(kind, train, test, test)
    return CircuitSubject(model or tiny.model(family), kind, examples, ablation, 4 * 2**30)


def assert_equal_to_hooks(subject, family, train, test):
    hand, batch = circuits.ByHand(family, tiny.model(family), train), subject.splits["test"]
    names = [component.name for component in subject.components]
    tried = sorted({0, len(names) // 2, len(names) - 2, len(names) - 1})
    members = torch.arange(len(names)) % 3 != 1
    clean = torch.tensor([hand.score(row) for row in test], dtype=torch.float64)

    def falls(ablated, *options, **more):
        return clean - clean.new_tensor([hand.score(row, ablated, *options, **more) for row in test])

    def assert_same(ours, *options, numbers=tried, **more):
        expected = torch.stack([falls([names[number]], *options, **more) for number in numbers], 1)
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)

    for ablation in ABLATIONS:
        subject.ablation = ablation
        assert_same(effects.total(subject, batch, tried), ablation)
        assert_same(
            effects.total(subject, batch, [0], only_scored=True), ablation, numbers=[0], only_scored=True
        )
        if family in POST_NORM:
            assert effects.direct(subject, batch, tried) is None
        else:
            assert_same(effects.direct(subject, batch, tried[:2]), ablation, numbers=tried[:2], direct=True)
        ends, (outcome,) = (
            faithfulness.CleanAndEmpty.of(subject, batch),
            faithfulness.outcomes(subject, batch, members[None]),
        )
        for ours, ablated in ((ends.empty, names), (outcome, subject.components.names(~members))):
            torch.testing.assert_close(ours.score, clean - falls(ablated, ablation), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", [*tiny.CAUSAL, *tiny.MASKED])
def test_effects_and_a_circuits_scores_equal_the_hooks_under_both_ablations(family):
    train, test = circuits.rows(tiny.kind(family), 4), circuits.rows(tiny.kind(family), 2, 1)
    subject = subject_of(family, train, test)
    assert subject.intervention == "replay"
    heads = [number for number, component in enumerate(subject.components) if component.site == "head"]
    assert len(heads) == {"mamba": 0, "jamba": 4, "qwen3_5": 4}.get(family, 12)

    ids, untouched = torch.tensor(train[3].input_ids), tiny.model(family, attn_implementation="eager")
    patterns = attention_scores.patterns(subject, ids)
    assert list(patterns) == heads
    if heads:
        layers = [
            weights[0]
            for weights in untouched(ids[None], output_attentions=True).attentions
            if weights is not None
        ]
        torch.testing.assert_close(torch.stack([*patterns.values()]), torch.cat(layers), atol=1e-5, rtol=0)
    assert_equal_to_hooks(subject, family, train, test)


@pytest.mark.parametrize(
    ("family", "foils", "way"),
    [("llama", 2, "TailPass"), ("gpt2", 0, "TailPass"), ("bloom", 1, "ReplayedPass")],
)
def test_so_do_they_with_lists_of_long_answers(family, foils, way):
    train, test = candidates.rows(5, 0, 2, foils), candidates.rows(3, 1, 2, foils)
    subject = subject_of(family, train, test)
    assert {type(each).__name__ for _, each, _ in subject.passes(subject.splits["test"])} == {way}
    assert_equal_to_hooks(subject, family, train, test)


@pytest.mark.parametrize(
    ("family", "ablation"),
    [("olmo2", "counterfactual"), ("opt", "counterfactual"), ("falcon", "mean"), ("bert", "zero")],
)
def test_a_cell_of_concepts_gets_its_sites_direct_effect_and_the_empty_circuit(family, ablation):
    kind, sites = (
        tiny.kind(family),
        [Site("head 2", 0), Site("attention", 1), Site("mlp", 1), Site("residual", 1)],
    )
    train, test = circuits.rows(kind, 4), circuits.rows(kind, 3, 1)
    subject = Subject(
        tiny.model(family),
        kind,
        circuits.examples(kind, train, test, test),
        sites,
        4 * 2**30,
        ablation=ablation,
    )
    hand, everything = (
        circuits.ByHand(family, tiny.model(family), train),
        [f"mlp {layer}" for layer in range(3)],
    )
    everything += [f"{layer}.{head}" for layer in range(3) for head in range(4)]

    def score(*options, **more):
        return sum(hand.score(row, *options, **more) for row in test) / len(test)

    measures = [whole_model.measures(subject, site) for site in sites]
    empty = score(everything, "mean" if ablation == "zero" else ablation)
    assert measures[0]["logit_diff_empty"] == pytest.approx(empty, abs=1e-4)
    assert [row["direct_effect"] is None for row in measures] == [family == "bert"] * 3 + [True]
    if ablation == "counterfactual":
        for row, names in zip(measures, (["0.2"], ["1.0", "1.1", "1.2", "1.3"], ["mlp 1"]), strict=False):
            fall = score() - score(names, ablation, direct=True, only_scored=True)
            assert abs(fall) > 1e-3
            assert row["direct_effect"] == pytest.approx(fall, abs=1e-4)


@pytest.mark.parametrize("device", ["meta", GPU])
def test_a_cell_gives_the_same_on_another_device(device, monkeypatch):
    monkeypatch.setattr(faithfulness, "RANDOM_CIRCUITS", 2)
    monkeypatch.setattr(attention_scores, "_SEQUENCES", 1)
    monkeypatch.setattr(fitting, "PENALTIES", (0.01,))
    monkeypatch.setattr(fitting, "_FURTHER_PENALTIES", 0)
    monkeypatch.setattr(faithfulness.CleanAndEmpty, "is_clearly_positive", True)
    rows = circuits.rows("causal", 4)

    def findings(device):
        subject = subject_of("gpt2", rows, rows, model=tiny.model("gpt2", n_layer=1, n_head=2).to(device))
        return run.CircuitCell(subject, 0).find(MaskSettings(2, 8, 0.1), range(5, 12))

    expected = findings("cpu")
    with within(device):
        elsewhere = findings(device)
    for ours, theirs in zip(
        [*elsewhere.circuits, *elsewhere.components], [*expected.circuits, *expected.components], strict=True
    ):
        numbers = {name: value for name, value in theirs.items() if isinstance(value, float)}
        assert {name: ours[name] for name in numbers} == pytest.approx(numbers, abs=1e-3)
    assert (len(elsewhere.circuits), len(elsewhere.attention)) == (1, 6)


def test_a_replay_that_disagrees_gives_way_to_the_hook(monkeypatch, caplog):
    monkeypatch.setattr(passes.ReplayedPass, "alone", lambda replayed, _: replayed.clean[1])
    train, test = circuits.rows("causal", 4), circuits.rows("causal", 2, 1)
    with caplog.at_level(logging.WARNING):
        subject = subject_of("gpt_neox", train, test)
    assert subject.intervention == "hook"
    assert "does not match the plain hook" in caplog.text
    assert_equal_to_hooks(subject, "gpt_neox", train, test)


def test_a_block_that_adds_something_beside_its_components_is_refused():
    model, rows = tiny.model("llama"), circuits.rows("causal", 4)
    block = model.model.layers[1]
    block.adapter = torch.nn.Linear(tiny.WIDTH, tiny.WIDTH)
    block.register_forward_hook(lambda _, inputs, output: output + block.adapter(inputs[0]))
    with pytest.raises(EngineError, match="block 1 also has adapter"):
        subject_of("llama", rows, rows, model=model)


def test_attributions_add_up_to_clean_less_empty_and_smaller_pieces_change_nothing():
    rows = circuits.rows("causal", 12)
    subject = subject_of("gpt_neox", rows, rows)
    batch = subject.splits["test"]
    attributions, total = effects.attributions(subject, batch), effects.total(subject, batch, [0, 7])
    whole = faithfulness.CleanAndEmpty.of(subject, batch).clean_less_empty.mean()
    assert abs(attributions.sum() - whole) < 0.05 * attributions.abs().sum()
    while len(list(subject.passes(batch))) < 4:
        assert subject.shrink()
    torch.testing.assert_close(effects.attributions(subject, batch), attributions, atol=1e-5, rtol=0)
    torch.testing.assert_close(effects.total(subject, batch, [0, 7]), total, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("total", "mean", "direct", "noise", "word"),
    [
        (0.5, 0, 0, 0.1, "supports"),
        (-0.5, 0.5, 0, 0.1, "opposes"),
        (0, 0, 1, 0.1, "compensated"),
        (0, 0.5, 0, 0.1, "supports"),
        (0.03, 0, 0, 0.01, "no_effect"),
        (0, 0, 0, 1, "unsure"),
    ],
)
def test_a_verdict_follows_the_three_effects(total, mean, direct, noise, word):
    wobble = noise * torch.tensor([-1.0, 1.0]).repeat(50)
    assert (
        verdicts.verdict(total + wobble, mean + wobble, direct + wobble, torch.arange(100), 2.0, 20) == word
    )


def test_among_many_components_without_an_effect_few_families_have_any_claim():
    generator, groups = torch.Generator().manual_seed(0), torch.arange(40) // 2

    def has_claim():
        # Rows of a group have the same noise, which a test over rows would take for an effect.
        noise = torch.randn(12, 3, 20, generator=generator)[..., groups]
        return any(verdicts.verdict(*effects, groups, 1.0, 12) != "unsure" for effects in noise)

    assert sum(has_claim() for _ in range(100)) <= 9


@pytest.mark.parametrize(
    ("fitted", "penalty"),
    [
        ([(0.02, 10, 0.3), (0.007, 20, 1.3)], 0.002),
        ([(0.02, 10, 0.6), (0.007, 20, 0.9)], 0.012),
        ([(0.02, 10, 0.6), (0.007, 20, 0.9), (0.012, 12, 0.7)], None),
        ([(0.02, 10, 0.9), (0.007, 20, 0.9)], None),
        ([(0.02, 1, 0.6), (0.007, 3, 0.9)], None),
    ],
)
def test_the_penalty_falls_until_a_circuit_is_faithful_and_a_wide_gap_is_then_halved_once(fitted, penalty):
    tried = [
        fitting.Circuit(torch.ones(size, dtype=torch.bool), own, share, 1) for own, size, share in fitted
    ]
    assert fitting.next_penalty(tried) == penalty
