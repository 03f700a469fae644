"""The dashboard in Chromium."""

import csv
import io
import re
from contextlib import contextmanager
from dataclasses import replace

import pandas as pd
import pytest
from playwright.sync_api import expect

from cdtrack.db import connection, query
from cdtrack.db.statement import execute
from cdtrack.domain.plan import Condition
from cdtrack.server import app
from cdtrack.study.enqueue import enqueue
from cdtrack_runner.worker import loop
from tests.support import browsers, dashboards, synthetic, tiny
from tests.support.synthetic import Model, Study

MARKUP = "=1<img src=x onerror=alert(1)></script>\"'&{{1}}/?#"
expect.set_options(timeout=90_000)

PYTHIA = Model("lm", steps=(0, 1, 512, 143000), layers=(0,))
SVD = {"methods": ("svd",), "objectives": ("downstream",)}
# In their names' order, these steps would be 10, 200 and 9.
AT_SITES = tuple(
    Model(name, kind, steps=(9, 10, 200), layers=(0,), condition=Condition(task="t", site=site))
    for name, kind in (("one", "causal"), ("two", "masked"))
    for site in ("mlp", "attention")
)
STUDIES = (
    Study("a", (PYTHIA, replace(PYTHIA, condition=Condition(task="t", site="attention"))), **SVD),
    Study("b", (PYTHIA,), penalties=(0.1,), **SVD),
    Study(MARKUP, (Model(MARKUP, steps=(10, 20), layers=(0, 2)),), seeds=(7,), **SVD),
    Study("running", AT_SITES, seeds=(0, 1), pending=0.25, generation=1, **SVD),
    Study(
        "moved",
        (Model("old", steps=(0, 10), layers=(0,), condition=Condition(task="t", positions="all")),),
        ("svd",),
        ("transfer",),
    ),
    # Step 1 is the one that fails.
    Study("gap", (Model("gap", steps=(0, 1, 2, 3, 4), layers=(0,)),), failed=0.2, generation=7, **SVD),
    Study("waits", (Model("waits", steps=(0, 5), layers=(0,)),), pending=1, **SVD),
)
_OF = "SELECT cell_id FROM cdtrack.cell_status WHERE study ="
EDITS = (
    "UPDATE cdtrack.passages SET text = repeat('<img src=x>', 40) WHERE dataset_id IN (SELECT dataset_id FROM cdtrack.inputs WHERE seed = 7)",
    "UPDATE cdtrack.concept_effects SET effect = -5 WHERE concept = 7",
    "UPDATE cdtrack.concept_prompts SET code = 0 WHERE (concept, extreme) = (7, 'lowest')",
    "UPDATE cdtrack.task_rows SET suffix = ' and so on'",
    "UPDATE cdtrack.matched_concepts SET correlation = 0.1 WHERE later_concept = 7",
    f"UPDATE cdtrack.task_results SET faithfulness = -170.749 WHERE cell_id IN ({_OF} 'moved')",
    f"UPDATE cdtrack.results SET soft_occupancy = 0.289, hard_occupancy = 0 WHERE cell_id IN ({_OF} 'moved')",
    "UPDATE cdtrack.study_cells SET steering = 'cancelled' WHERE (model, step) = ('waits', 5)",
    "UPDATE cdtrack.workers SET seen_at = now() - interval '1 day'",
)


@pytest.fixture(scope="module")
def loaded(server):
    engine = connection.open_engine(server.create())
    for study in STUDIES:
        synthetic.load(engine, study, checked=False)
    for edit in EDITS:
        execute(engine, edit)
    yield engine
    engine.dispose()


@contextmanager
def window(browser, engine, width):
    """Gives a function that opens a page of a dashboard on this database, in a new tab."""
    with (
        dashboards.serving(engine) as served,
        browser.new_context(viewport={"width": width, "height": 768}) as context,
    ):
        context.request.get(served.url, params={"token": dashboards.TOKEN})
        yield lambda address="": browsers.DashboardReader(context, served.url + address, served.url)


@pytest.fixture(scope="module")
def shared_window(browser, loaded):
    with window(browser, loaded, 800) as opened:
        yield opened


@pytest.fixture
def read(shared_window):
    readers = []

    def opened(address):
        readers.append(shared_window(address))
        return readers[-1]

    yield opened
    for reader in readers:
        reader.page.close()


@pytest.fixture
def running(database, browser, tmp_path, monkeypatch):
    """A window on a real study that is enqueued."""
    monkeypatch.setattr(app, "_SHARE", 10)
    monkeypatch.setattr(app, "_SECONDS", 0)
    browsers.keep_sections(monkeypatch, "answer", "controls", "passages", "heat-maps")
    tiny.save_run(tmp_path / "run")
    models = [{"name": MARKUP, "path": "run", "layers": [0, 2]}]
    enqueue(
        database,
        tiny.write_study(tmp_path, MARKUP, models=models, objectives="downstream", methods=["svd", "pca"]),
    )
    with window(browser, database, 1366) as opened:
        yield opened


def work(database, **options):
    loop.work(database, loop.Options("cpu", drain=True, **options))


def test_a_running_study_updates_in_place_and_outlasts_an_outage(database, server, running):
    studies = running()
    expect(studies.page.get_by_role("cell", name="0 of 8")).to_be_visible()
    work(database, max_cells=4)
    expect(studies.page.get_by_role("cell", name="4 of 8")).to_be_visible()

    reader = running()
    reader.page.get_by_role("link", name=MARKUP).click()
    reader.arrive("study")
    assert reader.page.locator("h1").text_content() == MARKUP
    reader.page.get_by_role("link", name="Heat maps").click()
    figure = reader.figure("Checkpoint × layer")
    reader.pick(figure, "pca")
    figure.get_by_text("Table").click()
    reader.settle()

    def view():
        return (
            round(figure.bounding_box()["y"]),
            reader.page.url,
            reader.page.evaluate("document.activeElement.textContent"),
        )

    before, missing = view(), figure.locator("td:text-is('–')")
    assert missing.count()
    work(database)
    reader.poll()
    expect(missing).to_have_count(0)
    reader.settle()
    assert view() == before
    assert {(tile["method"], tile["n"]) for tile in reader.marks(figure)} == {("pca", 1)}
    assert reader.complaints == studies.complaints == []

    # A tile names no cell, but only a place. Back returns to the chart.
    place = "SELECT cell_id FROM cell_results WHERE (checkpoint, layer, method) = (%(checkpoint)s, %(layer)s, 'pca')"
    [(cell,)] = query.run(database, place, reader.marks(figure)[0]).rows
    figure.locator(".role-mark.mark-rect > path").first.click()
    expect(reader.page.locator("h1")).to_have_text(f"Cell {cell}")
    reader.page.go_back()
    expect(figure).to_have_attribute("data-state", "drawn")
    # Sections above and below the window arrive too, for printing.
    expect(reader.page.get_by_text("Loading…").locator("visible=true")).to_have_count(0)
    assert view()[0] == pytest.approx(before[0], abs=3)

    name, notice = database.url.database, reader.page.locator("[role=status]")
    execute(server.admin, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    execute(server.admin, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
    reader.poll()
    expect(notice).to_contain_text("The database does not answer")
    assert reader.marks(figure)
    studies.page.goto(reader.page.url.partition("study?")[0] + "compare")
    expect(studies.page.locator("h1")).to_have_text("The database does not answer")
    execute(server.admin, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    reader.poll()
    expect(notice).to_be_hidden()
    expect(studies.page.locator("h1")).to_have_text("Compare")


def test_the_keyboard_alone_leads_from_a_chart_to_a_concept_and_a_comparison(loaded, read, monkeypatch):
    browsers.keep_sections(monkeypatch, "occupancy")
    reader = read("")
    page, use = reader.page, reader.press_on
    use(page.get_by_role("link", name=MARKUP))
    reader.arrive("study")
    use(page.get_by_role("link", name="Occupancy", exact=True))
    figure = reader.figure("Occupancy against KL")
    expect(figure).to_have_attribute("data-state", "drawn")
    with page.expect_download() as download:
        use(figure.get_by_role("button", name="Save CSV"))
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    kls = dict(query.run(loaded, "SELECT cell_id, kl FROM cell_results WHERE study = %s", [MARKUP]).rows)
    assert {int(row["cell_id"]): float(row["kl"]) for row in rows} == pytest.approx(kls, rel=1e-4)
    assert {row["model"] for row in rows} == {"'" + MARKUP}

    use(figure.get_by_text("Table"))
    cell = int(figure.get_by_role("link").first.inner_text())
    use(figure.get_by_role("link").first)
    reader.arrive("cell")
    assert page.locator("h1").inner_text() == f"Cell {cell}"
    assert reader.marks(reader.figure("The mask beside its controls"))[0]["kl"] == pytest.approx(
        kls[cell], rel=1e-4
    )

    use(page.get_by_role("link", name="concepts"))
    reader.arrive("concepts")
    use(page.get_by_role("link", name="1", exact=True))
    reader.arrive("concept")
    assert "<img src=x>" in page.get_by_role("region", name="Examples").text_content()
    page.keyboard.press("End")
    expect(reader.figure("Its codes")).to_have_attribute("data-state", "drawn")
    counts = "SELECT histogram FROM cdtrack.concept_profiles JOIN cdtrack.results USING (dictionary_id) WHERE (cell_id, concept) = (%s, 1)"
    assert [([bar["n"] for bar in reader.marks(reader.figure("Its codes"))],)] == query.run(
        loaded, counts, [cell]
    ).rows
    assert "Train examples" in reader.figure("Its codes").text_content()

    use(page.get_by_role("link", name="Compare"))
    reader.arrive("compare")
    use(page.get_by_role("button", name="logarithmic"))
    reader.settle()
    assert page.get_by_role("button", name="logarithmic").get_attribute("aria-pressed") == "true"
    assert [(point["run"], point["step"]) for point in reader.marks(reader.figure("Through training"))] == [
        (MARKUP, 10),
        (MARKUP, 20),
    ]
    assert page.locator(".role-legend-label").count() == 1
    assert reader.complaints == []


def test_cells_are_filtered_by_menus_and_a_comparison_loses_no_study_and_no_choice(loaded, read):
    reader = read("cells?study=a")
    page, root = reader.page, reader.page.url.partition("cells?")[0]
    page.get_by_label("Task").select_option("t")
    page.get_by_label("Sort by").select_option("faithfulness")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**task=t*")
    best = "SELECT cell_id FROM cell_results WHERE (study, task) = ('a', 't') ORDER BY faithfulness DESC NULLS LAST, step"
    assert [(int(cell),) for cell in page.locator("td:first-child").all_inner_texts()] == query.run(
        loaded, best
    ).rows
    page.go_back()
    expect(page.get_by_label("Task")).to_have_value("")
    assert page.locator("tbody tr").count() == 8

    page.goto(root + "compare?study=a")
    figure = reader.figure("Through training")
    # Steps like Pythia's open on the logarithmic scale.
    expect(figure.get_by_role("button", name="logarithmic")).to_have_attribute("aria-pressed", "true")
    reader.pick(figure, "Occupancy")
    page.get_by_label("b", exact=True).check()
    page.get_by_role("button", name="Show").click()
    page.wait_for_url("**study=b*")
    expect(figure).to_have_attribute("data-state", "drawn")
    assert figure.locator("[aria-pressed=true]").first.inner_text() == "Occupancy"
    labels = figure.locator("[aria-label^=X-axis] .role-axis-label text").all_text_contents()
    assert labels == ["0", "1", "10", "100", "1k", "10k", "100k"]
    assert {point["study"] for point in reader.marks(figure)} == {"a", "b"}
    assert figure.get_by_role("button", name="Faithfulness").count() == 0
    reader.pick(figure, "t")
    assert figure.get_by_role("button", name="Faithfulness").count() == 1
    assert figure.locator(".warning").inner_text().endswith("are not drawn: b.")
    assert reader.complaints == []


def test_the_studies_say_what_waits_and_that_the_database_hangs(read):
    reader = read("")
    page = reader.page
    assert "No worker is alive" in reader.text(".warning")
    assert page.locator("a[href='cells?study=waits&state=cancelled']").inner_text() == "1"

    # An answer that never comes, as from a database that hangs.
    page.clock.install()
    held = []
    page.route("**/fleet", lambda route: held.append(route))
    with page.expect_request("**/fleet"):
        page.reload()
    page.clock.run_for(20_000)
    expect(page.get_by_role("status")).to_contain_text("slow to answer")
    for route in held:
        route.abort()


def test_the_menus_model_has_its_largest_effects_by_size_and_its_means_over_all_seeds(loaded, read):
    reader = read("study?study=running&show=KL+recovered+through+training")
    done = pd.read_sql("SELECT * FROM cdtrack.cell_results WHERE study = 'running'", loaded)
    seeds = done.groupby(["model", "site", "checkpoint"]).size()
    assert set(seeds) == {1, 2}
    largest, sites = map(
        reader.figure,
        ("The concepts with the largest effects", "Each site's effect, and what its concepts keep of it"),
    )
    curves, orders = reader.figure("The behaviour through training"), []
    for model in ("two", "one"):
        reader.page.locator("#model").select_option(model)
        for figure in (largest, sites):
            expect(figure.locator("[aria-label=model] b")).to_have_text(model)
            expect(figure).to_have_attribute("data-state", "drawn")
        expect(curves).to_have_attribute("data-state", "drawn")
        assert reader.text("#what .statement i") == model
        masks = reader.page.locator("#what .table tr:visible a").evaluate_all(
            "(all) => all.map((a) => Number(a.dataset.cell))"
        )
        assert set(done.set_index("cell_id").model[masks]) == {model}

        first, second, *_ = largest.locator(".concept").all_inner_texts()
        assert ("Concept 7" in first, "effect -5.00" in first) == (True, True)
        assert ("does not fire" in first, "does not fire" in second) == (True, False)
        # Only a masked model reads the suffix.
        assert ("and so on" in first) == (model == "two")

        lines = curves.locator(".mark-line.role-mark > path").evaluate_all(
            "(all) => all.map((path) => [path.__data__.datum.model, Number(path.getAttribute('stroke-width'))])"
        )
        assert (len(lines), max(lines, key=lambda line: line[1])[0]) == (2, model)

        whole = set(seeds[seeds == 2][model].index)
        assert {(mark["site"], mark["checkpoint"]) for mark in reader.marks(sites)} == whole
        labels = sites.locator("[aria-label^=X-axis] .role-axis-label text").all_text_contents()
        assert labels == sorted({checkpoint.removeprefix("step") for _, checkpoint in whole}, key=int)
        orders.append(labels)
    assert any(labels != sorted(labels) for labels in orders)

    # Its four panels wrap on a phone.
    reader.pick(sites, "By layer")
    reader.page.set_viewport_size({"width": 400, "height": 800})
    expect(sites.locator("svg")).to_have_attribute("width", re.compile(r"^3\d\d$"))
    expect(sites).to_have_attribute("data-state", "drawn")
    assert len(reader.marks(sites)) >= 4

    reader.page.locator("#what a:visible", has_text="layer 0's attention").first.click()
    expect(reader.page.locator("h1")).to_have_text("Concepts")
    assert reader.text(".axes").startswith("one · t · ")
    reader.page.get_by_role("link", name="Cells").click()
    expect(reader.page.locator("h1")).to_have_text("Cells")
    assert reader.complaints == []


def test_a_transfer_cell_says_which_model_it_measures_and_what_its_mask_keeps(loaded, read):
    [(cell,)] = query.run(loaded, "SELECT cell_id FROM cell_results WHERE (study, step) = ('moved', 0)").rows
    reader = read(f"cell?cell={cell}")
    assert reader.text(".statement") == (
        "This mask selects 0 of its 8 concepts; its gates, some partly open, add up to 2.3. It does worse than ablating the whole site."
    )
    assert reader.text(".rests").startswith(
        "The concepts of step0 are put into step10. Every measure here is of step10"
    )
    controls = reader.figure("The mask beside its controls").locator(".chart").text_content()
    assert ("Logit difference" in controls, "KL" in controls) == (True, False)

    # It is at all positions.
    reader.page.goto(reader.page.url.replace("cell?", "concept?concept=0&"))
    assert "of the train tokens" in reader.text(".statement")
    expect(reader.figure("Its codes").locator(".chart")).to_contain_text("Train tokens")
    assert reader.complaints == []


def test_a_search_finds_words_after_the_marked_token_and_shows_them(loaded, read):
    [(cell, concept, token, after)] = query.run(
        loaded,
        """SELECT cell_id, concept, token, after FROM strongest_passages JOIN cell_results USING (study, dictionary_id)
           WHERE study = 'b' AND place = 2 AND length(after) = 40 ORDER BY 1, 2 LIMIT 1""",
    ).rows
    page = read(f"concepts?cell={cell}").page
    row = page.locator(f"tr:has(a[href$='concept={concept}'])")
    assert after not in row.text_content()
    page.get_by_label("Search").fill(after.upper())
    page.keyboard.press("Enter")
    expect(row.locator("u")).to_have_count(1)
    assert (row.locator("mark").text_content(), row.locator("u").text_content()) == (token, after)
    assert 0 < page.locator("tbody tr").count() == page.locator("tbody tr:has(u)").count() < 8


def test_a_lineage_that_ends_at_a_failed_checkpoint_is_no_birth_and_has_the_views_correlations(loaded, read):
    walks = pd.read_sql("SELECT * FROM cdtrack.lineage('gap', 0.5) ORDER BY checkpoint_rank", loaded)
    [(cell,)] = query.run(loaded, "SELECT cell_id FROM cell_results WHERE (study, step) = ('gap', 4)").rows
    starts = walks.drop_duplicates("final_concept").drop_duplicates("link").set_index("link").final_concept
    shapes = {}
    for link in ("missing", "broken"):
        reader = read(f"concept?cell={cell}&concept={starts[link]}")
        figure, walk = (
            reader.figure("Its lineage through training"),
            walks[walks.final_concept == starts[link]],
        )
        figure.get_by_text("Table").click()
        expect(figure.locator("tbody tr")).to_have_count(5)
        expect(figure).to_have_attribute("data-state", "drawn")
        header, *rows = (line.split("\t") for line in figure.locator("tr").all_inner_texts())
        table = pd.DataFrame(rows, columns=header).query("concept != '–'")
        assert list(zip(table.checkpoint, table.link, strict=True)) == list(
            zip(walk.checkpoint, walk.link, strict=True)
        )
        assert list(pd.to_numeric(table.correlation, errors="coerce")) == pytest.approx(
            list(walk.correlation), nan_ok=True
        )
        assert "step1: not done" in figure.locator("figcaption").inner_text()
        shapes[link] = figure.locator(f".mark-symbol > path[aria-label*='link: {link}']").first.get_attribute(
            "d"
        )
    # A diamond has four corners, and a triangle three.
    assert {link: path.count("L") + 1 for link, path in shapes.items()} == {"broken": 4, "missing": 3}
