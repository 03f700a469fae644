from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.browsers import Reader, keep_sections


@pytest.fixture
def only(monkeypatch):
    return partial(keep_sections, monkeypatch)


@pytest.fixture
def read(browser):
    with ExitStack() as stack:

        def opened(path, width=1280, unfolded=True):
            context = browser.new_context(offline=True, viewport={"width": width, "height": 900})
            reader = Reader(stack.enter_context(context), path.as_uri())
            return reader.unfold() if unfolded else reader

        yield opened
