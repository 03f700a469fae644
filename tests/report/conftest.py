"""Debian's Chromium, cut off from the network."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from cdtrack.report import page


class Reader:
    """An open report, and everything that it complained of or asked for."""

    def __init__(self, context, path):
        self.complaints = []
        self.page = context.new_page()
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.page.route(lambda url: url != path.as_uri(), self._refuse)
        self.page.goto(path.as_uri())
        self.settle()

    def _refuse(self, route):
        self.complaints.append(f"Asked for {route.request.url}")
        route.abort()

    def settle(self):
        self.page.wait_for_function(
            """() => [...document.querySelectorAll(".figure")]
                .every((f) => f.closest("[hidden]") || ["drawn", "failed"].includes(f.dataset.state))"""
        )

    def figures(self):
        return self.page.locator(".figure:not(.excerpts):visible").all()

    def figure(self, title):
        heading = self.page.get_by_role("heading", name=title, exact=True)
        return self.page.locator(".figure:visible").filter(has=heading)

    def pick(self, figure, option):
        figure.get_by_role("button", name=option, exact=True).dispatch_event("click")
        self.settle()

    def marks(self, figure):
        """The rows behind the points and tiles that are really on the screen."""
        return figure.locator(".chart").evaluate(
            """(chart) => [...chart.querySelectorAll(".role-mark:is(.mark-symbol, .mark-rect) > path")]
                .filter((path) => path.getBoundingClientRect().height > 0)
                .map((path) => Object.fromEntries(Object.entries(path.__data__.datum)))"""
        )

    def check_every_chart(self):
        """Draws each figure in each of its views."""
        for figure in self.figures():
            assert self.marks(figure), figure.locator("h3").inner_text()
            others = figure.locator("[role=group]").first.locator("[aria-pressed=false]")
            for option in others.all_text_contents():
                self.pick(figure, option)
                assert self.marks(figure), (figure.locator("h3").inner_text(), option)
            assert "NaN" not in figure.locator(".chart").inner_html()
        assert self.complaints == []


@pytest.fixture
def only(monkeypatch):
    """Leaves the page these sections, since each takes time to build and draw."""
    return lambda *names: monkeypatch.setattr(page, "SECTIONS", [s for s in page.SECTIONS if s.name in names])


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "The report's tests need Chromium on PATH."
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(
            executable_path=chromium,
            args=["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"],
        )
        yield launched
        launched.close()


@pytest.fixture
def read(browser):
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 900}) as context:
        yield lambda path: Reader(context, path)
