"""A test must not pass or fail because of the one that its process happened to run before."""

import os
from unittest.mock import patch

import pytest

from cdtrack.db.connection import VARIABLE


@pytest.fixture(scope="module")
def no_database_afterwards():
    """Its scope makes it end after all of the test's own fixtures."""
    yield
    assert VARIABLE not in os.environ


def test_a_database_that_was_set_twice_and_undone_in_the_wrong_order_is_gone_afterwards(
    no_database_afterwards, monkeypatch
):
    with patch.dict(os.environ, {VARIABLE: "postgresql:///first"}):
        # monkeypatch will put the first back, after that has been taken away.
        monkeypatch.setenv(VARIABLE, "postgresql:///second")
