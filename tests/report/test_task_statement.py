"""The sentence that opens a report, for each way in which a task can turn out."""

import math

import pytest

from cdtrack.domain.thresholds import DEFAULTS
from cdtrack.report import task_statement
from cdtrack.report.sections import behaviour

CURVE = [{"checkpoint": "a", "accuracy": 0.5, "n": 40}, {"checkpoint": "b", "accuracy": 0.9, "n": 40}]
SITE = {
    "model": "m", "task": "t", "has_foil": True, "layer": 1, "method": "svd", "selected": 2, "k": 8,
    "site": "mlp", "positions": "target", "keeps_error": False,
    "behaviour_verdict": "onset", "behaviour_checkpoint": "b", "behaviour_previous_checkpoint": "a",
    "verdict": "onset", "checkpoint": "b", "transfer_verdict": "onset", "transfer_checkpoint": "a",
    "site_share": 0.5, "faithfulness": 0.6, "faithfulness_random": 0.1,
}  # fmt: skip


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "50.0% of the logit difference, and a mask that selects 2 of its 8 svd concepts keeps 60.0% of that (10.0% with"),
        ({"gate_sum": 2.4}, "2 of its 8 svd concepts keeps 60.0%"),
        ({"gate_sum": 3.5}, "2 of its 8 svd concepts, with others partly open (its gates add up to 3.5), keeps 60.0%"),
        ({"has_foil": False, "site_share": 1 - math.exp(-12)}, "adds 12.0 nats to the answer's log-probability, and a mask"),
        ({"behaviour_verdict": "incomplete"}, "It is not known yet when m has t"),
        ({"behaviour_verdict": "incomplete", "verdict": None}, "m has t at b, right on 90.0% of 40 test prompts; the concepts of layer 1's MLP carry it by transfer from a on."),
        ({"behaviour_verdict": "never", "verdict": "no_behaviour"}, "too few to tell that from chance"),
        ({"site": "attention", "positions": "all"}, "the concepts of layer 1's attention at all positions carry it"),
        ({"keeps_error": True}, "accounts through its concepts for 50.0%"),
        ({"verdict": "incomplete"}, "are not all done"),
        ({"verdict": "no_effect"}, "no single layer's MLP clearly accounts for 10% of it"),
        ({"verdict": "never", "faithfulness": None}, "none of its svd masks is within an occupancy of 75%, so try more penalties"),
        ({"verdict": "dictionary_limited", "faithfulness": 0.2}, "its best mask keeps only 20.0% of that, so try more concepts"),
    ],
)  # fmt: skip
def test_the_sentence_says_what_was_found_and_no_more(changes, words):
    # A larger share that cannot be told from zero does not lead.
    unclear = SITE | changes | {"layer": 0, "site_share": 0.99, "transfer_verdict": "no_effect"}
    unclear["verdict"] = unclear["verdict"] and "no_effect"
    assert words in task_statement.sentence(CURVE, [unclear, SITE | changes], DEFAULTS)


def test_without_foils_a_tile_is_a_share_of_the_probability():
    point, mask = (
        {"has_foil": False, "logit_diff": -0.1},
        {"site_share": 1 - math.exp(-10), "faithfulness": 0.6},
    )
    assert behaviour._carried(mask, point, point) == pytest.approx(
        (math.exp(-4.1) - math.exp(-10.1)) / math.exp(-0.1)
    )


def test_a_sweep_is_told_by_its_smallest_k_that_carries_the_behaviour_and_the_earliest_site_leads():
    def series(site, k, rank):
        return SITE | {
            "site": site,
            "series_k": k,
            "checkpoint_rank": rank,
            "verdict": "onset" if rank else "never",
        }

    rows = [series("mlp", 8, None), series("mlp", 16, None), series("residual", 8, 2)]
    rows += [series("attention", k, rank) for k, rank in ((32, 1), (8, None), (16, 2))]
    told = [(row["site"], row["series_k"]) for row in task_statement.one_for_each_site(rows)]
    assert told == [("attention", 16), ("residual", 8), ("mlp", 16)]
