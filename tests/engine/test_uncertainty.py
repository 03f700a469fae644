import numpy as np
import pytest
import scipy.stats
import torch

from cdtrack.domain.catalogue import FEWEST_DOCUMENTS
from cdtrack_runner.engine.evaluation import intervals


def sample(seed, documents=60, largest=7):
    """Documents of unequal size, whose examples are alike. The true means are 1 for kl and 4 for kl_mean."""
    random = np.random.default_rng(seed)
    document = np.repeat(np.arange(documents), random.integers(1, largest + 1, documents))
    level = random.gamma(8, 1 / 8, documents)[document]
    kl, kl_mean, gap = (level * random.gamma(8, mean / 8, len(document)) for mean in (1, 4, 0.01))
    kls = {"kl": kl, "kl_mean": kl_mean, "kl_centred": kl, "kl_shuffled": kl + gap}
    return {name: torch.tensor(values) for name, values in kls.items()}, torch.tensor(document)


def test_the_intervals_are_scipys_bootstrap_over_documents():
    kls, documents = sample(0)
    sums = {name: np.bincount(documents, values) for name, values in kls.items()}
    sizes = np.bincount(documents)
    ratios = {
        "kl": (sums["kl"], sizes),
        "kl_mean": (sums["kl_mean"], sizes),
        "kl_recovered": (sums["kl_mean"] - sums["kl"], sums["kl_mean"]),
        "shuffle_gap": (sums["kl_shuffled"] - sums["kl_centred"], sizes),
    }
    found = intervals.intervals(kls, documents, 0)
    for name, pair in ratios.items():
        low, high = scipy.stats.bootstrap(
            pair,
            lambda a, b, axis: a.sum(axis) / b.sum(axis),
            paired=True,
            method="percentile",
            random_state=np.random.default_rng(0),
        ).confidence_interval
        # Both sides resample at random: a twentieth of the width is about three standard errors.
        assert (found[f"{name}_low"], found[f"{name}_high"]) == pytest.approx(
            (low, high), abs=(high - low) / 20
        )


def test_the_interval_covers_the_truth_about_19_times_in_20():
    found = [intervals.intervals(*sample(seed), seed) for seed in range(200)]
    for name, truth in {"kl": 1, "kl_recovered": 0.75, "shuffle_gap": 0.01}.items():
        assert 0.88 <= np.mean([one[f"{name}_low"] < truth < one[f"{name}_high"] for one in found]) <= 0.99


def test_the_fewest_documents_that_get_an_interval_cover_the_truth_17_times_in_20():
    found = [intervals.intervals(*sample(seed, FEWEST_DOCUMENTS, 1), seed) for seed in range(300)]
    for name, truth in {"kl": 1, "kl_recovered": 0.75}.items():
        assert np.mean([one[f"{name}_low"] < truth < one[f"{name}_high"] for one in found]) >= 0.85


def test_too_few_documents_or_one_that_outweighs_the_rest_give_no_interval():
    kls, documents = sample(0, FEWEST_DOCUMENTS - 1, 1)
    many, _ = sample(0, 100, 1)
    for values, cluster in ((kls, documents), (many, torch.arange(100).clamp_max(30))):
        assert list(intervals.intervals(values, cluster, 0).values()) == [None] * 8
        assert intervals.clustered_error(values["kl"], cluster) is None


def test_one_document_gives_no_interval_and_a_site_without_effect_no_share():
    kls, documents = sample(0)
    assert set(intervals.intervals(kls, documents * 0, 0).values()) == {None}
    found = intervals.intervals(kls | {"kl_mean": kls["kl"] * 0}, documents, 0)
    assert [name for name, value in found.items() if value is None] == [
        "kl_recovered_low",
        "kl_recovered_high",
    ]
