"""The dashboard's addresses. Every page only reads."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import psycopg
import sqlalchemy as sa
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from cdtrack.domain.errors import CdtrackError, first_line, scrub
from cdtrack.domain.thresholds import DEFAULTS, Thresholds
from cdtrack.report import charts, layout
from cdtrack.server import cells, comparison, components, concepts, studies
from cdtrack.server.access import Guard
from cdtrack.server.address import BadAddress, Parameters, link
from cdtrack.server.cache import Answer, Cache

_HEADERS = {
    # Vega compiles its expressions, and styles its tooltips in place.
    "Content-Security-Policy": "default-src 'none'; script-src 'self' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "private, no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
# The share of one core's time that each of the two caches may spend on keeping its answers up to date.
_SHARE = 0.04
_SECONDS = 2
_OLDEST_COUNT_SECONDS = 10

_Content = str | Answer[str] | Response


def create(
    database: sa.Engine, token: str, hosts: Collection[str] = (), thresholds: Thresholds = DEFAULTS
) -> Starlette:
    dashboard = _Dashboard(database, thresholds)
    pages: dict[str, Callable[[Parameters], _Content]] = {
        "": lambda _: _render("studies"),
        "fleet": dashboard.fleet,
        "study": dashboard.study,
        "part": dashboard.part,
        "cells": partial(dashboard.page, "cells", cells.listed),
        "cell": partial(dashboard.page, "cell", cells.detail),
        "concepts": partial(dashboard.page, "concepts", concepts.listed),
        "concept": partial(dashboard.page, "concept", concepts.detail),
        "component": partial(dashboard.page, "component", components.detail),
        "compare": partial(dashboard.page, "compare", comparison.page),
        "comparison": dashboard.comparison,
    }
    assets = {"vega.js": layout.vega, "dashboard.js": _script, "dashboard.css": _style}
    return Starlette(
        routes=[
            *(Route(f"/{name}", partial(_page, make)) for name, make in pages.items()),
            *(Route(f"/{name}", partial(_asset, name, make)) for name, make in assets.items()),
        ],
        middleware=[Middleware(Guard, token, hosts), Middleware(GZipMiddleware, compresslevel=3)],
        exception_handlers={
            HTTPException: _no_page,
            **dict.fromkeys((CdtrackError, psycopg.Error, sa.exc.DBAPIError, sa.exc.TimeoutError), _problem),
        },
    )


class _Dashboard:
    def __init__(self, database: sa.Engine, thresholds: Thresholds) -> None:
        self._database, self._thresholds = database, thresholds
        self._states = Cache[Any](_SHARE, _SECONDS, most_seconds=_OLDEST_COUNT_SECONDS)
        self._findings = Cache[str](_SHARE, _SECONDS)

    def page(self, name: str, read: Callable[..., dict[str, Any]], parameters: Parameters) -> str | Response:
        values = read(self._database, self._thresholds, parameters)
        if "redirect" in values:
            return RedirectResponse(link(values["redirect"][0], **values["redirect"][1]), 303)
        return _render(name, **values)

    def fleet(self, _: Parameters) -> Answer[str]:
        return self._states.get("fleet", lambda: _render("fleet", **studies.fleet(self._database)))

    def study(self, parameters: Parameters) -> Answer[str]:
        study = parameters.text("study")
        return self._of_studies(
            self._findings, study, lambda: _render("study", **studies.outline(self._database, study)), [study]
        )

    def part(self, parameters: Parameters) -> Answer[str]:
        key = (
            parameters.text("study"),
            parameters.text("section"),
            parameters.text("condition", ""),
            parameters.text("penalty", ""),
        )
        read = partial(studies.part, self._database, self._thresholds, *key)
        answers = self._states if key[1] == studies.PROGRESS else self._findings
        return self._of_studies(answers, key, lambda: _render("part", **read()), key[:1])

    def comparison(self, parameters: Parameters) -> Answer[str]:
        chosen = comparison.page(self._database, self._thresholds, parameters)["chosen"] or [
            parameters.text("study")
        ]
        return self._of_studies(
            self._findings,
            frozenset(chosen),
            lambda: _render("comparison", **comparison.chart(self._database, chosen, self._thresholds)),
            sorted(chosen),
        )

    def _of_studies(
        self, answers: Cache[Any], key: Hashable, make: Callable[[], str], names: Sequence[str]
    ) -> Answer[str]:
        """An answer that is kept while these studies stay the same. It is behind too if that cannot be checked."""
        states = [
            self._states.get(("fingerprint", name), partial(studies.fingerprint, self._database, name))
            for name in names
        ]
        text, is_behind = answers.get(key, make, tuple(state.value for state in states))
        return Answer(text, is_behind or any(state.is_behind for state in states))


def _render(name: str, /, **values: Any) -> str:
    return (
        layout.templates("cdtrack.server")
        .get_template(f"{name}.html.j2")
        .render(link=link, version=_version(), **values)
    )


@cache
def _version() -> str:
    return version("cdtrack")


@cache
def _script() -> str:
    return layout.script() + files("cdtrack.server").joinpath("dashboard.js").read_text(encoding="utf-8")


@cache
def _style() -> str:
    sheets = files("cdtrack.report").joinpath("page.css"), files("cdtrack.server").joinpath("dashboard.css")
    return "".join(sheet.read_text(encoding="utf-8") for sheet in sheets)


def _page(make: Callable[[Parameters], _Content], request: Request) -> Response:
    with charts.unchecked():
        content = make(Parameters(request.query_params))
    if isinstance(content, Response):
        return content
    text, is_behind = (content, False) if isinstance(content, str) else content
    response = _tagged(request, text, "text/html")
    response.headers["X-Behind"] = str(int(is_behind))
    return response


def _asset(name: str, make: Callable[[], str], request: Request) -> Response:
    return _tagged(request, make(), "text/css" if name.endswith(".css") else "text/javascript")


def _tagged(request: Request, text: str, kind: str) -> Response:
    """What a browser has already is not sent again."""
    content = text.encode()
    headers = _HEADERS | {"ETag": f'W/"{hashlib.sha256(content).hexdigest()[:24]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(content, 200, headers, kind)


def _no_page(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _explained(
        error.status_code,
        "There is no such page",
        "The dashboard only reads, and has nothing at this address.",
    )


def _problem(_: Request, error: Exception) -> Response:
    cause = getattr(error, "orig", None) or error
    if isinstance(cause, psycopg.OperationalError | psycopg.InterfaceError | sa.exc.TimeoutError):
        return _explained(
            503, "The database does not answer", f"{first_line(cause)}. This page tries again by itself."
        )
    if isinstance(cause, psycopg.Error):
        return _explained(
            500,
            "The database refused a query",
            f"{first_line(cause)}. After `cdtrack db upgrade`, start the dashboard anew.",
        )
    return _explained(400 if isinstance(error, BadAddress) else 404, "This cannot be shown", str(error))


def _explained(status: int, title: str, message: str) -> Response:
    text = _render("problem", title=title, message=scrub(message), is_passing=status == 503)
    return Response(text, status, _HEADERS, "text/html")
