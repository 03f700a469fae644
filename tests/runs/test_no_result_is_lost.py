"""No result that a living study has shown is lost or changed, whatever is done to it. The soak plays longer histories."""

import pytest

from tests.support.histories import History


@pytest.mark.xdist_group("processes")
def test_no_result_is_lost_or_changed_in_a_random_history(tmp_path, new_home):
    # With an odd seed, the store lies outside the home, so that a copy shares it.
    history = History(1, tmp_path, new_home)
    history.play(rounds=1)
    assert len(+history.done) >= 13
    assert history.done["kill"]
