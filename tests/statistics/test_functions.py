from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdtrack.db import query
from cdtrack.domain.errors import CdtrackError


@pytest.fixture(scope="module")
def concepts(data):
    rows = data.concepts[data.concepts.study.isin(["ties", "zeros"])]
    return rows.sort_values(["cell_id", "concept"], ignore_index=True)


@pytest.mark.parametrize("batch", [1, 2, 32, 10**12])
def test_batch_gate_signal_goes_from_tau_towards_omega(read, concepts, batch):
    found = read(
        """SELECT cell_id, concept, signal FROM cell_results, batch_gate_signal(cell_id, %s)
           WHERE study IN ('ties', 'zeros') ORDER BY 1, 2""",
        batch,
    )
    assert found[["cell_id", "concept"]].equals(concepts[["cell_id", "concept"]])
    expected = concepts.tau / batch + (1 - 1 / batch) * concepts.omega
    np.testing.assert_allclose(found.signal, expected, rtol=1e-12, atol=1e-150)


@pytest.mark.parametrize("alpha", [0, 0.25, 0.5, 0.875, 1])
def test_svd_prefix_is_the_shortest_that_holds_the_share(awkward, concepts, alpha):
    expected = {}
    for cell_id, taus in concepts.groupby("cell_id").tau:
        held = [0, *accumulate(Fraction(tau) for tau in taus if tau > 1e-100)]
        expected[cell_id] = next(k for k, x in enumerate(held) if x >= alpha * held[-1]) if held[-1] else None
    sql = "SELECT cell_id, svd_prefix(cell_id, %s) FROM cell_results WHERE study IN ('ties', 'zeros')"
    assert None in expected.values()
    assert dict(query.run(awkward, sql, [alpha]).rows) == expected


def test_a_cell_without_a_result_has_no_signal_and_no_prefix(awkward):
    sql = "SELECT svd_prefix(0, 0.9), (SELECT count(*) FROM batch_gate_signal(0, 8))"
    assert query.run(awkward, sql).rows == [(None, 0)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("batch_gate_signal(1, 0)", "batch_size must be at least 1"),
        ("svd_prefix(1, 90)", "alpha is a share from 0 to 1, not 90"),
        ("svd_prefix(1, -0.1)", "alpha is a share"),
        ("svd_prefix(1, 'NaN')", "alpha is a share"),
    ],
)
def test_an_argument_out_of_range_is_refused(awkward, call, message):
    with pytest.raises(CdtrackError, match=message):
        query.run(awkward, f"SELECT * FROM {call}")


@given(st.floats(-1e150, 1e150), st.floats(-1e150, 1e150))
def test_ratio_divides_and_never_raises(awkward, a, b):
    expected = None if abs(b) < 1e-100 else pytest.approx(a / b, abs=1e-50)
    assert query.run(awkward, "SELECT ratio(%s, %s)", [a, b]).rows == [(expected,)]


def test_every_function_has_a_comment(read):
    found = read(
        "SELECT proname, obj_description(oid) FROM pg_proc WHERE pronamespace = 'cdtrack'::regnamespace"
    )
    assert {"svd_prefix", "batch_gate_signal"} <= set(found.proname)
    assert found.obj_description.notna().all()
