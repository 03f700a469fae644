"""Scores of long answers and of lists, and masks under a task's ablation, against plain code on separate sequences."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

from cdtrack_runner.engine import task_examples
from cdtrack_runner.engine.behaviour import Behaviours
from cdtrack_runner.engine.decompose import decompose
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.evaluation import concept_effects
from cdtrack_runner.engine.examples import SPLITS
from cdtrack_runner.engine.intervention.tails import TailRecording
from cdtrack_runner.engine.subject import Subject
from tests.support import candidates, engine, tiny

SITE, MODULE, K = engine.mlp(1), "model.layers.1.mlp", 6
SHAPES = {"pair": {}, "lists": {"answers": 3, "foils": 2}, "no foil": {"answers": 2, "foils": 0}}
SHAPES["single tokens"] = {"answers": 3, "foils": 4, "longest": 1}


@pytest.mark.parametrize(
    ("family", "shape"),
    [*(("llama", shape) for shape in SHAPES), *((family, "lists") for family in tiny.CAUSAL)],
)
@torch.no_grad()
def test_each_rows_score_is_that_of_separate_sequences(family, shape):
    plain, rows = tiny.model(family), candidates.rows(6, **SHAPES[shape])
    if shape == "no foil":
        # Greedy decoding gives this row's second answer, and only the first token of the next row's.
        for row, last_is_right in zip(rows, (True, False), strict=False):
            greedy = plain.generate(
                torch.tensor([row.input_ids]), max_new_tokens=3, do_sample=False, eos_token_id=None
            )
            *first, last = greedy[0, -3:].tolist()
            row.candidates[1] = (*first, last if last_is_right else (last + 1) % tiny.VOCABULARY)
    scored = Behaviours(tiny.model(family), "causal").score(rows, with_probabilities=True)
    expected = [
        candidates.judged(row, partial(candidates.log_probabilities, plain, row.input_ids)) for row in rows
    ]
    scores, are_right, differences = (list(map(float, values)) for values in zip(*expected, strict=True))
    assert scored.score.tolist() == pytest.approx(scores, abs=1e-4)
    assert scored.is_right.tolist() == are_right
    assert scored.probability_diff.tolist() == pytest.approx(differences, abs=1e-5)
    assert shape != "no foil" or are_right[:2] == [1, 0]


def test_a_shared_beginning_runs_once_and_a_list_of_single_tokens_takes_one_pass():
    model, read = tiny.model("llama"), []
    behaviours = Behaviours(model, "causal")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    [row] = candidates.rows(1)
    row.input_ids, row.target = [2, 5, 6, 7], 3
    for row.candidates in ([(8, 9, 10), (8, 11, 12)], [(8,), (9,), (10,), (11,)]):
        behaviours.score([row], with_probabilities=False)
    assert read == [4 + 3, 4]


class Plain:
    """The site's activations and the scores, one sequence at a time."""

    def __init__(self, splits, ablation):
        self.model, self.test, self.ablation = tiny.model("llama").double(), splits["test"], ablation
        self._seen = {}
        # A token that candidates share counts once.
        nodes = {
            (number, candidate[:depth]): values[len(row.input_ids) - 1 + depth]
            for number, row in enumerate(splits["train"])
            for candidate in row.candidates
            for values in [self.activations(row.input_ids, candidate)]
            for depth in range(len(row.input_ids) == 1, len(candidate))
        }
        self.mean = torch.stack(list(nodes.values())).mean(0)

    def activations(self, stem, candidate):
        if not (seen := self._seen.setdefault((*stem, *candidate[:-1]), [])):
            candidates.log_probabilities(
                self.model, stem, candidate, MODULE, lambda values: seen.append(values) or values
            )
        return seen[0]

    def mean_score(self, change):
        """`change` gets the activations a and the ablation's a', at every position that predicts a scored token."""

        def table_of(row, candidate):
            other = self.activations(row.counterfactual_ids, candidate)
            other = other if self.ablation == "counterfactual" else self.mean.expand_as(other)
            first = max(1, row.target)

            def edit(values):
                return torch.cat([values[:first], change(values[first:], other[first:])])

            return candidates.log_probabilities(self.model, row.input_ids, candidate, MODULE, edit)

        return float(
            torch.stack([candidates.judged(row, partial(table_of, row))[0] for row in self.test]).mean()
        )


@pytest.mark.parametrize(
    ("ablation", "shape", "is_sparse", "keeps_error"),
    [
        ("mean", "pair", False, False),
        ("counterfactual", "lists", False, False),
        ("counterfactual", "no foil", True, False),
        ("mean", "single tokens", True, True),
        ("counterfactual", "pair", False, True),
    ],
)
def test_masked_ablated_and_removed_values_and_effects_equal_a_plain_hooks(
    ablation, shape, is_sparse, keeps_error, brief_fits
):
    sizes = {"train": 12, "calibration": 8, "test": 4}
    splits = {split: candidates.rows(size, size, **SHAPES[shape]) for split, size in sizes.items()}
    examples = task_examples.batches(splits, "causal")
    subject = Subject(tiny.model("llama").double(), "causal", examples, [SITE], 4 * 2**30, ablation=ablation)
    assert subject.network.intervention == "replay"
    assert (subject.network.recorder is TailRecording) == (shape != "single tokens")
    atoms, encoder = torch.randn(2, K, tiny.WIDTH, generator=torch.Generator().manual_seed(0)).double() / 4
    given = Autoencoder(atoms, atoms[0], encoder, 0 * atoms[:, 0], 0 * atoms[0]) if is_sparse else None
    concepts, _ = decompose(subject, SITE, "svd", K, 0, given)
    cells = [engine.cell(concepts, objective, penalty=0.02) for objective in ("task", "transfer")]
    outcomes = engine.outcomes(subject, cells, replace(engine.SETTINGS, keep_error=keeps_error, steps=4))
    effects = concept_effects.measure(subject, SITE, concepts, 0)

    def codes(values):
        return (values @ encoder.T).relu() if is_sparse else (values - concepts.offset) @ concepts.encoder

    def lost(weights, a, other):
        return (weights * (codes(a) - codes(other))) @ concepts.atoms

    with torch.no_grad():
        plain = Plain(splits, ablation)
        clean = plain.mean_score(lambda a, _: a)
        for outcome in outcomes:
            gates, stored = outcome.scores["gate"], outcome.artifacts

            def kept(weights, a, other, stored=stored):
                if "alignment" in stored:
                    return (weights * (codes(a) - codes(other))) @ stored["alignment"] @ concepts.atoms
                return lost(weights, a, other) @ stored.get(
                    "activation_alignment", torch.eye(tiny.WIDTH).double()
                )

            def masked(a, other, gates=gates, kept=kept):
                return (a - lost(1, a, other) if keeps_error else other) + kept(gates, a, other)

            expected = {
                "logit_diff_clean": clean,
                "logit_diff": plain.mean_score(masked),
                "logit_diff_ablated": plain.mean_score(lambda _, other: other),
                "logit_diff_removed": plain.mean_score(
                    lambda a, other, gates=gates, kept=kept: a - kept(gates > 0.5, a, other)
                ),
            }
            assert {name: outcome.measures[name] for name in expected} == pytest.approx(expected, abs=1e-5)
            assert abs(expected["logit_diff_ablated"] - clean) > 1e-3
        for row in sorted(effects, key=lambda row: -abs(row.effect))[:3]:
            only = torch.arange(K) == row.concept
            fall = clean - plain.mean_score(lambda a, other, only=only: a - lost(only, a, other))
            assert row.effect == pytest.approx(fall, abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom"])
def test_every_objective_runs_on_long_answers_and_closed_gates_give_the_baseline(family, brief_fits):
    splits = {split: candidates.rows(10, seed) for seed, split in enumerate(("train", "calibration", "test"))}
    examples = task_examples.batches(splits, "causal")
    subject = Subject(
        tiny.model(family).double(), "causal", examples, [SITE], 4 * 2**30, ablation="counterfactual"
    )
    concepts, _ = decompose(subject, SITE, "nmf", 4, 0)
    objectives = ("reconstruction", "fixed_head", "downstream", "fisher", "task")
    cells = [engine.cell(concepts, objective, penalty=1e4) for objective in objectives]
    for outcome in engine.outcomes(subject, cells, replace(engine.SETTINGS, steps=3, learning_rate=2)):
        assert outcome.measures["logit_diff"] == pytest.approx(
            outcome.measures["logit_diff_ablated"], abs=1e-6
        )


def test_a_site_that_is_the_same_for_all_prompts_has_an_effect_if_their_counterfactuals_differ_there():
    """In a parallel block, the first MLP sees only the last token."""
    splits = {split: candidates.rows(8, seed, longest=1) for seed, split in enumerate(SPLITS)}
    for row in itertools.chain(*splits.values()):
        row.input_ids[-1], row.counterfactual_ids[-1] = 20, 21
    examples, site = task_examples.batches(splits, "causal"), engine.mlp(0)
    kls = {}
    for ablation in ("mean", "counterfactual"):
        subject = Subject(tiny.model().double(), "causal", examples, [site], 4 * 2**30, ablation=ablation)
        concepts, _ = decompose(subject, site, "svd", 2, 0)
        [outcome] = engine.outcomes(
            subject, [engine.cell(concepts, "task", site)], replace(engine.SETTINGS, steps=1)
        )
        kls[ablation] = outcome.measures["kl_mean"]
    assert kls["mean"] == 0
    assert kls["counterfactual"] > 0.01
