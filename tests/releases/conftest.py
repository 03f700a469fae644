"""A test runs on every release's record, unless it is parametrised with `release` or its file overrides that."""

import pytest

import cdtrack as package
from tests.support.releases import RELEASES, restored


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, server, tmp_path, request):
    """Not yet upgraded, unless the test also asks for `upgraded`."""
    with restored(release, server, tmp_path, upgraded="upgraded" in request.fixturenames) as stored:
        yield stored


@pytest.fixture
def upgraded(stored):
    with package.connect() as db:
        yield db
