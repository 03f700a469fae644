"""The dashboard without a browser."""

import html
import os
import re
import signal
import subprocess
import sys

import pandas as pd
import pytest
import requests
from starlette.datastructures import QueryParams

from cdtrack.db import connection, query
from cdtrack.db.statement import execute
from cdtrack.domain.errors import scrub
from cdtrack.domain.thresholds import DEFAULTS
from cdtrack.report.sections import SECTIONS
from cdtrack.server import access, comparison, concepts
from cdtrack.server.address import Parameters
from cdtrack.server.cache import Cache
from tests.support import dashboards, logins, synthetic
from tests.support.synthetic import Model, Study

MODELS = (
    Model("small", k=120, steps=(0, 10, 200), layers=(0, 3)),
    Model("large", k=4, steps=(0, 10), layers=(0, 2, 5)),
)
STUDY = Study("s", MODELS, ("svd",), ("downstream",), (1e-5, 0.1), pending=0.08)


@pytest.fixture(scope="module")
def loaded(server):
    engine = connection.open_engine(server.create())
    synthetic.load(engine, STUDY)
    yield engine
    engine.dispose()


@pytest.fixture(scope="module")
def cell(loaded):
    return execute(
        loaded, "SELECT * FROM cdtrack.cell_results WHERE k = 120 AND step = 200 ORDER BY cell_id"
    )[0]


@pytest.fixture(scope="module")
def dashboard(loaded):
    with dashboards.serving(loaded, ["Cdtrack.example"]) as served:
        yield served


def parameters(**given):
    return Parameters(QueryParams({name: str(value) for name, value in given.items()}))


def test_only_those_with_the_token_and_the_right_name_get_in(dashboard):
    with requests.Session() as browser:
        url, bearer = dashboard.url, {"Authorization": f"Bearer {dashboards.TOKEN}"}
        for page in ("", "fleet", "vega.js", "nothing", "study?study=s&token=wrong", "?token=é"):
            assert browser.get(url + page).status_code == 401
        for host, status in (("other.example", 400), ("cdtrack.example:443", 200), ("localhost:9", 200)):
            assert requests.get(url, headers=bearer | {"Host": host}).status_code == status
        assert requests.post(url, headers=bearer | {"Origin": "http://127.0.0.1:9"}).status_code == 403
        assert requests.post(url + "fleet", headers=bearer).status_code == 405

        entered = browser.get(f"{url}study?study=s&token={dashboards.TOKEN}&method=svd")
        assert (entered.status_code, entered.url) == (200, f"{url}study?study=s&method=svd")
        assert "HttpOnly" in entered.history[0].headers["set-cookie"]
        # Relative, for a proxy's prefix.
        assert not re.search(r'(href|src|action|source)="(/|http)', entered.text)
        assert browser.get(entered.url, headers={"If-None-Match": entered.headers["ETag"]}).status_code == 304


def test_the_command_prints_an_address_with_which_a_reader_sees_every_page(
    loaded, cell, cdtrack, monkeypatch
):
    url = logins.create(loaded.url, "reader")
    monkeypatch.setenv("CDTRACK_DATABASE_URL", loaded.url.render_as_string())
    cdtrack("db", "grant", url.username, "reader")
    monkeypatch.setenv("CDTRACK_TOKEN", "short")
    assert "at least 16" in cdtrack("serve", status=1).stderr
    environment = os.environ | {"CDTRACK_DATABASE_URL": logins.text(url), "CDTRACK_TOKEN": ""}
    command = [sys.executable, "-m", "cdtrack", "serve", "--port", "0"]
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as served,
        requests.Session() as browser,
    ):
        try:
            root = browser.get(served.stdout.readline().strip()).url
            pages = ["fleet", "study", "cells", "cell", "concepts", "concept", "compare", "comparison"]
            pages += [
                f"part?section={name}"
                for name in ("progress", "basis", *(section.name for section in SECTIONS))
            ]
            for page in pages:
                answer = browser.get(
                    root + page, params={"study": "s", "cell": cell.cell_id, "concept": 1, "search": "a"}
                )
                assert answer.status_code == 200, answer.text
        finally:
            served.send_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("page", "status", "cause"),
    [
        ("study?study=z", 404, "no study called 'z'"),
        ("study", 400, "lacks `study`"),
        ("study?study=%00", 400, "NUL"),
        ("part?study=s&section=when", 400, "no section"),
        ("cell?cell=99999999999999999999", 400, "whole number"),
        ("cell?cell=999999", 404, "no cell 999999"),
        ("cells?study=s&penalty=nan", 400, "should be a number"),
        ("concepts?cell={cell}&sort=1;x", 400, "one of: tau"),
        ("concept?cell={cell}&concept=99999999999", 404, "no concept"),
        ("compare?study=s&study=<b>", 404, "no study called '<b>'"),
    ],
)
def test_a_bad_address_gets_a_page_that_names_the_cause(dashboard, cell, page, status, cause):
    text = dashboard.get(page.format(cell=cell.cell_id), status)
    assert cause in html.unescape(text)
    assert "<b>" not in text


def test_the_concept_browser_sorts_searches_and_pages(loaded, cell):
    def listed(**given):
        pages = [concepts.listed(loaded, DEFAULTS, parameters(cell=cell.cell_id, page=1, **given))["page"]]
        pages += [
            concepts.listed(loaded, DEFAULTS, parameters(cell=cell.cell_id, page=n, **given))["page"]
            for n in range(2, pages[0].last + 1)
        ]
        return [row["concept"] for page in pages for row in page.result.rows]

    def expected(sql):
        return [concept for (concept,) in query.run(loaded, sql, cell._asdict()).rows]

    scores = "SELECT concept FROM concept_results WHERE cell_id = %(cell_id)s"
    assert listed() == expected(f"{scores} ORDER BY tau DESC, concept")
    assert listed(sort="concept") == list(range(120))
    assert listed(sort="gate", selected="on") == expected(
        f"{scores} AND selected ORDER BY gate DESC, concept"
    )
    token = expected(
        "SELECT min(token) FROM strongest_passages WHERE dictionary_id = %(dictionary_id)s AND token ~ '[a-z]'"
    )[0]
    found = expected(
        f"SELECT DISTINCT concept FROM strongest_passages WHERE dictionary_id = %(dictionary_id)s AND token = '{token}' ORDER BY 1"
    )
    assert 0 < len(found) < 120
    assert listed(sort="concept", search=f"⟦{token.upper()}⟧") == found
    assert (listed(search="117"), listed(search="%"), listed(search="{page}'^]\\-[")) == ([117], [], [])


def test_a_concepts_lineage_is_the_views_from_whichever_checkpoint_it_is_opened(loaded, cell):
    def line(cell_id, concept):
        rows = concepts.detail(loaded, DEFAULTS, parameters(cell=cell_id, concept=concept))["figures"][
            1
        ].source.rows
        return [row for row in rows if row["concept"] is not None]

    walk = "SELECT checkpoint, concept, correlation, link FROM lineage('s', 0.5) WHERE (model, layer, final_concept) = (%s, %s, %s) ORDER BY checkpoint_rank"
    lengths = set()
    for concept in range(0, 120, 17):
        expected, found = (
            query.run(loaded, walk, [cell.model, cell.layer, concept]).rows,
            line(cell.cell_id, concept),
        )
        first = next(row for row in found if row["cell_id"])
        for rows in (found, line(first["cell_id"], first["concept"])):
            assert [
                (row["checkpoint"], row["concept"], row["correlation"], row["link"]) for row in rows
            ] == expected
        lengths.add(len(expected))
    assert len(lengths) > 1


def test_a_compared_point_is_the_median_of_its_layers_and_waits_for_them_all(loaded):
    planned = (
        pd.read_sql("SELECT * FROM cdtrack.planned_results", loaded).groupby(["model", "penalty", "step"]).kl
    )
    whole = planned.median()[planned.count() == planned.size()]
    assert len(whole) < len(planned)
    points = comparison.chart(loaded, ["s"])["figure"].source
    drawn = {
        (row["run"], row["penalty"], row["step"]): row["kl"]
        for row in points.where(layers="median of all").rows
    }
    assert drawn == pytest.approx(whole.to_dict())
    assert {(row["run"], row["layer"]) for row in points.where(layers="last").rows} == {
        ("small", 3),
        ("large", 5),
    }


def test_an_answer_is_made_again_only_after_a_change_and_within_its_share_of_the_time():
    now, made = [0.0], []

    def make():
        made.append(now[0])
        now[0] += 1
        return len(made)

    cache = Cache(0.1, 2, lambda: now[0])
    for second in range(1000):
        now[0] = max(now[0], second)
        for reader in range(20):
            cache.get(reader % 2, make, fingerprint=min(second, 800))
    assert 70 < len(made) <= 82
    assert 790 < made[-1] < 830


def test_a_costly_answer_says_that_it_is_behind_and_follows_within_two_minutes():
    now = [0.0]

    def make():
        now[0] += 30
        return now[0]

    cache = Cache(0.01, 2, lambda: now[0])
    assert cache.get("key", make, fingerprint=1) == (30, False)
    now[0] = 140
    assert [cache.get("key", make, fingerprint) for fingerprint in (1, 2)] == [(30, False), (30, True)]
    now[0] = 150
    assert cache.get("key", make, fingerprint=2) == (180, False)


def test_counts_follow_a_slow_query_soon_and_say_when_they_cannot():
    now, waiting = [0.0], []

    def slowly():
        now[0] += 30
        return now[0]

    def hanging():
        now[0] += 30
        waiting.append(cache.get("fleet", slowly))
        return now[0]

    cache = Cache(0.01, 2, lambda: now[0], most_seconds=10)
    cache.get("fleet", slowly)
    now[0] = 40
    assert (cache.get("fleet", hanging), waiting) == ((70, False), [(30, True)])


def test_a_site_without_effect_does_not_pass_for_a_sparse_one_in_a_comparison(database):
    synthetic.load(database, Study("s", MODELS[1:], ("svd",), ("downstream",)))
    execute(
        database,
        "UPDATE cdtrack.results SET kl_recovered = NULL WHERE cell_id IN (SELECT id FROM cdtrack.cells WHERE layer = 0)",
    )
    cells = pd.read_sql("SELECT * FROM cdtrack.planned_results", database)
    everywhere, with_effect = (
        some.groupby("step").compared_occupancy.median().to_dict()
        for some in (cells, cells[cells.kl_recovered.notna()])
    )
    points = comparison.chart(database, ["s"])["figure"].source.where(layers="median of all").rows
    assert {row["step"]: row["occupancy"] for row in points} == pytest.approx(with_effect)
    assert everywhere != pytest.approx(with_effect)


def test_a_lasting_token_is_never_printed(monkeypatch):
    monkeypatch.setenv("CDTRACK_TOKEN", token := "a-token-that-lasts")
    assert token not in "".join(access.announcement("http://localhost/", access.token())) + scrub(token)
