"""Chromium, cut off from the network."""

import json
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from cdtrack.report import sections
from tests.support import chromium

_MARKS = """(figure) => [...figure.querySelectorAll(".chart .role-mark:is(.mark-symbol, .mark-rect) > path")]
    .filter((path) => path.getBoundingClientRect().height > 0)"""


def keep_sections(patch, *names):
    """Leaves a page these sections of plain text, since each takes time to build and draw."""
    patch.setattr(sections, "SECTIONS", [section for section in sections.SECTIONS if section.name in names])


def _quoted(text):
    return json.dumps(text, ensure_ascii=False)


class Reader:
    """An open page, and everything that it complained of or asked for elsewhere."""

    def __init__(self, context, url, within=None):
        self.complaints = []
        self.page = context.new_page()
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        # It only listens, since a route would turn the browser's cache off. `launched` is what cuts off the network.
        self.page.on(
            "request",
            lambda asked: (
                asked.url.startswith(within or url) or self.complaints.append(f"Asked for {asked.url}")
            ),
        )
        self.page.goto(url)
        self.settle()

    def unfold(self):
        self.page.evaluate("document.querySelectorAll('.folded').forEach((fold) => (fold.open = true))")
        self.settle()
        return self

    def cut_off(self):
        """What reaches beyond the window, or beyond a box that is not a table's or a query's and so made to scroll."""
        return self.page.evaluate(
            """() => [document.documentElement, ...document.querySelectorAll("nav > div, .chart, .concept")]
                .filter((one) => one.checkVisibility() && one.scrollWidth > one.clientWidth + 1)
                .map((one) => one.closest("figure")?.querySelector("h3").textContent ?? one.tagName)"""
        )

    def overprinted(self):
        """The pairs of a chart's level texts that run into each other."""
        return self.page.evaluate(
            """() => [...document.querySelectorAll(".chart")].filter((chart) => chart.checkVisibility()).flatMap((chart) => {
                const texts = [...chart.querySelectorAll("text:not([opacity='0'], [transform*=rotate])")]
                    .map((text) => [text.textContent, text.getBoundingClientRect()]);
                const meet = (a, b) => Math.min(a.right, b.right) > Math.max(a.left, b.left) + 1
                    && Math.min(a.bottom, b.bottom) > Math.max(a.top, b.top) + 4;
                return texts.flatMap(([text, box], i) => texts.slice(0, i).filter((other) => meet(box, other[1])).map(([other]) => [text, other]));
            })"""
        )

    def text(self, selector):
        """What a reader sees of the matches."""
        return " ".join(" ".join(self.page.locator(f"{selector}:visible").all_inner_texts()).split())

    def settle(self):
        self.page.wait_for_function(
            """() => [...document.querySelectorAll(".figure")]
                .every((f) => !f.checkVisibility() || ["drawn", "failed"].includes(f.dataset.state))"""
        )

    def figures(self):
        return self.page.locator(".figure:not(.excerpts):visible").all()

    def figure(self, title):
        return self.page.locator(f".figure:has(> .bar > h3:text-is({_quoted(title)})):visible")

    def pick(self, figure, option):
        figure.locator(f".pickers button:text-is({_quoted(option)})").dispatch_event("click")
        self.settle()

    def marks(self, figure):
        """The rows behind the points and tiles that are really on the screen."""
        rows = f"(figure) => JSON.stringify(({_MARKS})(figure).map((path) => path.__data__.datum))"
        return json.loads(figure.evaluate(rows))

    def check_every_chart(self, *, every_view=True):
        """Each figure has marks and no NaN: as it stands, and then with each choice of its first picker."""
        faulty = self.page.evaluate(
            """async (everyView) => {
                const faulty = [];
                for (const figure of document.querySelectorAll(".figure:not(.excerpts)")) {
                    if (!figure.checkVisibility()) continue;
                    const buttons = () => [...figure.querySelectorAll("[role=group]:first-child button")];
                    const others = buttons().filter((one) => everyView && one.ariaPressed === "false");
                    for (const option of [null, ...others.map((one) => one.textContent)]) {
                        buttons().find((one) => one.textContent === option)?.click();
                        while (figure.dataset.state === "drawing") await new Promise((done) => setTimeout(done, 5));
                        if (!(MARKS)(figure).length || /<[^<]*NaN/.test(figure.querySelector(".chart").innerHTML)) {
                            faulty.push([figure.querySelector("h3").textContent, option]);
                        }
                    }
                }
                return faulty;
            }""".replace("MARKS", _MARKS),
            every_view,
        )
        self.settle()
        assert self.figures()
        assert faulty == self.complaints == []


class DashboardReader(Reader):
    def settle(self):
        """Until what is in the window has arrived and is drawn."""
        self.page.wait_for_function(
            """() => document.readyState === "complete" && [...document.querySelectorAll(".live, .figure")].every((one) => {
                const { top, bottom } = one.getBoundingClientRect();
                const isSettled = one.matches(".live") ? one.ariaBusy === "false" : ["drawn", "failed"].includes(one.dataset.state);
                return isSettled || bottom < 0 || top > innerHeight || !one.checkVisibility();
            })"""
        )

    def arrive(self, page):
        self.page.wait_for_url(f"**/{page}?*")
        self.settle()
        assert (self.cut_off(), self.page.locator("img").count()) == ([], 0)

    def press_on(self, target):
        """With the keyboard alone."""
        target.focus()
        for key in ("Shift+Tab", "Tab"):
            self.page.keyboard.press(key)
        assert target.evaluate("(one) => one === document.activeElement"), f"Tab passes over {target}."
        self.page.keyboard.press("Enter")

    def poll(self):
        """Asks for news now, as the page does every few seconds and when its tab comes to the front."""
        self.page.evaluate("dispatchEvent(new Event('visibilitychange'))")


@contextmanager
def launched():
    with sync_playwright() as playwright:
        program = chromium.find(playwright)
        assert program, "These tests need Chromium. `make test` installs it."
        browser = playwright.chromium.launch(
            executable_path=program,
            args=[
                "--disable-background-networking",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
        )
        yield browser
        browser.close()
