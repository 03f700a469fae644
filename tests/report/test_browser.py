"""The page in Chromium, offline."""

import re
from xml.etree import ElementTree

import pytest
import sqlalchemy as sa

from cdtrack.db import query
from cdtrack.report import page
from tests.support import synthetic
from tests.support.synthetic import Model, Study


@pytest.fixture
def report(database, read, tmp_path):
    def opened(study, *statements):
        synthetic.load(database, study, checked=False)
        with database.begin() as connection:
            for statement in statements:
                connection.execute(sa.text(statement))
        page.write(database, study.name, tmp_path / "report.html")
        return read(tmp_path / "report.html")

    return opened


# On a phone, Onset's columns of numbers are left to scroll.
@pytest.mark.parametrize(("width", "least_scale", "scrolling"), [(800, 0.85, []), (400, 0.7, ["Onset"])])
def test_every_chart_of_the_demo_draws_offline_without_complaint(demo, read, width, least_scale, scrolling):
    reader = read(demo.folder / "demo-report.html", width=width, unfolded=False)
    assert reader.page.locator("section:not(#paper, #frontiers, #how-sure):not(:has(.figure))").count() == 0
    assert not reader.page.locator("#answer").is_visible()
    reader.page.locator("#task").select_option("plain text")
    reader.unfold()
    assert not reader.page.locator("#when").is_visible()
    assert reader.page.locator(".excerpts:visible mark").count() >= 3
    # The half-finished study tries the other views.
    reader.check_every_chart(every_view=False)
    # They are drawn for this width, and not just shrunk.
    assert reader.page.evaluate(
        """(least) => [...document.querySelectorAll(".chart svg")].filter((svg) => svg.checkVisibility())
            .every((svg) => svg.getBoundingClientRect().width > least * svg.getAttribute("width"))""",
        least_scale,
    )
    assert reader.page.locator(".chart svg:visible").count() > 10
    assert (reader.cut_off(), reader.overprinted()) == (scrolling, [])
    (cells,) = query.run(
        demo.engine, "SELECT count(*) FROM cell_results WHERE study = %s AND task IS NULL", [demo.study]
    ).rows[0]
    assert len(reader.marks(reader.figure("Occupancy against KL"))) == cells

    reader.page.emulate_media(media="print")
    reader.page.set_viewport_size({"width": 720, "height": 900})
    assert reader.page.locator("#task").is_visible()
    assert (
        reader.page.evaluate(
            "[...document.querySelectorAll('.scroll')].filter((one) => one.scrollWidth > one.clientWidth + 1).length"
        )
        == 0
    )


def test_a_half_finished_study_with_zeros_and_failures_draws_at_each_model_of_the_menu(report):
    models = (Model("a", steps=(0, 9, 10)), Model("b", steps=(5,), layers=(3,)))
    grid = models, ("svd", "nmf"), ("downstream", "transfer")
    reader = report(Study("half", *grid, pending=0.2, failed=0.05, zero_kl=0.2, empty=0.2, vanishing=0.1))
    reader.check_every_chart()
    scatter = reader.figure("Occupancy against KL")
    done = int(reader.page.locator(".rests strong").inner_text().split()[0])
    assert len(reader.marks(scatter)) == done
    assert 0 in {mark["kl"] for mark in reader.marks(scatter)}
    assert "zero included" in scatter.locator("figcaption").inner_text()
    tiles = reader.marks(reader.figure("Checkpoint × layer"))
    assert len(tiles) == (3 * 3 + 1) * 2
    assert 0 in {tile["n"] for tile in tiles}

    assert reader.page.locator(".pickers [aria-label=model] :is(button, select)").count() == 0
    for model in ("a", "b"):
        reader.page.locator("#model").select_option(model)
        reader.settle()
        assert set(reader.page.locator(".pickers [aria-label=model]:visible b").all_inner_texts()) == {model}
        assert {mark["model"] for mark in reader.marks(reader.figure("Masks beside their controls"))} == {
            model
        }
        method = reader.figure("What the concepts keep, through training").locator("[aria-pressed=true]")
        assert (
            reader.text("#answer .statement i") == f"{model} · plain text · concepts by {method.inner_text()}"
        )
        assert ("b has no results for “Lineages”" in reader.text("#lineage .empty")) == (model == "b")
    assert len(reader.marks(scatter)) == done
    assert reader.complaints == []


def test_a_model_without_omega_leaves_its_line_empty(report, only):
    only("gates")
    models = tuple(Model(name, k=k, steps=(0,), layers=(0,)) for name, k in (("a", 8), ("b", 12)))
    silence = "UPDATE cdtrack.concept_scores c SET omega = 0 FROM cdtrack.results r WHERE r.cell_id = c.cell_id AND r.k = 8"
    reader = report(Study("s", models, ("svd",), ("reconstruction",)), silence)
    points = reader.figure("Gate enrichment").locator(".role-mark.mark-symbol > path").all()
    tau_a, tau_b, omega_b = (point.bounding_box()["y"] for point in points)
    assert tau_a < tau_b == pytest.approx(omega_b, abs=0.01)


def test_one_cell_with_zero_kl_draws(report):
    model = Model("lm", steps=(1,), layers=(0,))
    reader = report(Study("one", (model,), methods=("ica",), objectives=("downstream",), zero_kl=1))
    assert len(reader.figures()) >= 4
    assert reader.page.locator("#model").count() == 0
    reader.check_every_chart(every_view=False)


def test_users_text_stays_text(report):
    name = '</script><img src=x onerror=alert(1)> "it\'s" a.b[0] \\ {{ 1 }} $& <!--'
    models = (Model(name, steps=(0, 1), layers=(0,)), Model("constructor", steps=(0, 1), layers=(0,)))
    relabel = """
        WITH points AS (UPDATE cdtrack.study_checkpoints SET checkpoint = model WHERE step = 1)
        UPDATE cdtrack.study_cells SET checkpoint = model WHERE step = 1
    """
    passages = "UPDATE cdtrack.passages SET text = repeat('<img src=x>', 40)"
    study = Study(name, models, ("svd", "ica"), ("downstream", "transfer"), (1e-5, 0.1))
    reader = report(study, relabel, passages)
    assert reader.page.locator("#model").input_value() == name
    assert "<img src=x><img" in reader.page.locator(".excerpts:visible li").first.text_content()
    assert reader.page.locator("h1").text_content() == name
    reader.check_every_chart(every_view=False)
    scatter = reader.figure("Occupancy against KL")
    assert {mark["model"] for mark in reader.marks(scatter)} == {name, "constructor"}

    tile = reader.figure("Checkpoint × layer").locator(".role-mark.mark-rect > path[aria-label*=onerror]")
    tile.first.hover()
    assert name in reader.page.locator("#vg-tooltip-element").text_content()
    assert reader.page.locator("img").count() == 0

    with reader.page.expect_download() as download:
        reader.figure("Trajectories").get_by_role("button", name="Save SVG").click()
    assert "band Test examples" in download.value.suggested_filename
    texts = list(ElementTree.parse(download.value.path()).getroot().itertext())
    assert name in texts
    assert not any("Trajectories" in text or "λ" in text for text in texts)

    # The browser's dialogue cannot be driven, but what it would print can.
    reader.page.evaluate("() => { window.print = () => {}; }")
    reader.figure("Trajectories").get_by_role("button", name="Save PDF").click()
    width = reader.page.locator(".sheet svg").get_attribute("width")
    pages = re.findall(rb"/MediaBox \[0 0 ([\d.]+)", reader.page.pdf(prefer_css_page_size=True))
    assert [float(points) for points in pages] == [pytest.approx(0.75 * float(width), abs=2)]
    assert reader.page.locator(".sheet").count() == 0
    assert reader.complaints == []


def test_pickers_show_one_penalty_and_bands_say_what_they_span(report, database, only):
    only(
        "answer",
        "occupancy",
        "heat-maps",
        "trajectories",
        "controls",
        "frontiers",
        "onset",
        "lineage",
        "diagnostics",
    )
    run = {"steps": (2, 10, 100), "layers": (1,)}
    models = (Model("lm", **run), Model("again", replicate_of="lm", **run))
    study = Study("s", models, ("svd", "nmf"), ("downstream",), penalties=(1e-5, 0.01), seeds=(0, 1))
    reader = report(study)
    reader.page.locator("#penalty").select_option("0.01")
    reader.settle()
    wanted = query.run(database, "SELECT cell_id FROM cell_results WHERE penalty = 0.01").rows
    drawn = reader.marks(reader.figure("Occupancy against KL"))
    assert sorted((mark["cell_id"],) for mark in drawn) == sorted(wanted)
    assert "λ = 0.01" in reader.page.locator(".axes:visible").inner_text()
    assert reader.page.locator("#progress").inner_text() == "48 of 48 cells done (100%)."

    for title in (
        "Checkpoint × layer",
        "Trajectories",
        "Masks beside their controls",
        "Effective number of concepts",
    ):
        labels = reader.figure(title).locator("[aria-label^=X-axis] .role-axis-label").first.locator("text")
        assert labels.all_text_contents() == ["2", "10", "100"]

    curves = "SELECT kl FROM cell_results WHERE model = 'again' AND step = 100 ORDER BY kl"
    points = sorted(mark["kl"] for mark in reader.marks(reader.figure("Frontiers")))
    assert points == pytest.approx([kl for (kl,) in query.run(database, curves).rows], rel=1e-4)

    walk = """SELECT final_concept, l.checkpoint, selected FROM lineage('s', 0.5) l
              JOIN concept_results USING (model, layer, method, seed, checkpoint_rank, concept)
              WHERE (model, method, seed, penalty) = ('again', 'svd', 0, 0.01)"""
    nodes = reader.marks(reader.figure("Lineages"))
    assert sorted((n["final_concept"], n["checkpoint"], n["mask"] == "Selected") for n in nodes) == sorted(
        query.run(database, walk).rows
    )

    onset = reader.figure("Onset")
    reader.pick(onset, "25%")
    dark = {
        (tile["method"], tile["checkpoint_rank"]) for tile in reader.marks(onset) if tile["strength"] == 1
    }
    starts = "SELECT method, checkpoint_rank FROM onset('s', 'downstream', 0.25, 0.75) WHERE (model, seed) = ('again', 0)"
    assert dark == {
        (method, r) for method, start in query.run(database, starts).rows for r in range(start, 3)
    }
    best = "SELECT method, checkpoint_rank, cell_id FROM best_masks('s', 'downstream', 0.75) WHERE (model, seed) = ('again', 0)"
    own = {(tile["method"], tile["checkpoint_rank"], tile["cell_id"]) for tile in reader.marks(onset)}
    assert own == set(query.run(database, best).rows)
    assert {"KL of the mean", "Ceiling"} <= set(onset.locator(".role-title text").all_text_contents())

    lines = reader.figure("Trajectories")
    reader.pick(lines, "nmf")
    runs = query.run(
        database,
        "SELECT min(kl), avg(kl), max(kl) FROM cell_results "
        "WHERE penalty = 0.01 AND method = 'nmf' AND step = 10 GROUP BY model",
    ).rows
    lows, means, highs = zip(*runs, strict=True)
    for band, words, ends in (
        ("Training runs", "lowest training run", [min(means), max(means)]),
        ("Seeds", "lowest seed", [sum(lows) / 2, sum(highs) / 2]),
    ):
        reader.pick(lines, band)
        (point,) = (mark for mark in reader.marks(lines) if mark["checkpoint"] == "step10")
        assert [point["low"], point["high"]] == pytest.approx(ends, rel=1e-4)
        assert words in lines.locator("figcaption").inner_text()
    assert reader.complaints == []


def test_choices_hold_for_the_whole_page_and_come_back_with_its_address(report, only):
    only("answer", "heat-maps", "passages", "lineage")
    reader = report(
        Study("s", (Model("lm", steps=(0, 9), layers=(0, 2)),), ("svd", "nmf"), ("downstream",), (1e-5, 0.01))
    )

    def shown():
        reader.settle()
        methods = {
            mark["method"]
            for title in ("Checkpoint × layer", "Lineages")
            for mark in reader.marks(reader.figure(title))
        }
        measure = reader.figure("Checkpoint × layer").locator("[aria-pressed=true]").first.inner_text()
        return reader.page.locator("#penalty").input_value(), *methods, measure

    assert reader.page.locator(".statement").first.bounding_box()["y"] < 300
    assert shown() == ("0.01", "svd", "KL (nats)")
    reader.pick(reader.figure("Checkpoint × layer"), "nmf")
    reader.pick(reader.figure("Checkpoint × layer"), "KL recovered")
    reader.page.locator("#penalty").select_option("1e-05")
    assert shown() == ("1e-05", "nmf", "KL recovered")
    assert reader.text("#answer .statement i").endswith("concepts by nmf")
    reader.figure("Births").scroll_into_view_if_needed()
    reader.page.wait_for_function("history.state.place")
    place = reader.figure("Births").bounding_box()["y"]
    reader.page.reload()
    assert shown() == ("1e-05", "nmf", "KL recovered")
    assert reader.figure("Births").bounding_box()["y"] == pytest.approx(place, abs=3)
    reader.page.go_back()
    reader.page.go_back()
    assert shown() == ("0.01", "nmf", "KL (nats)")
    reader.page.go_forward()
    assert shown() == ("0.01", "nmf", "KL recovered")

    concept = reader.figure("Strongest passages").locator(".concept").nth(2)
    concept.get_by_role("link", name="Its lineage").click()
    reader.settle()
    marked = {mark["final_concept"] for mark in reader.marks(reader.figure("Lineages")) if mark["is_marked"]}
    assert {f"Concept {one}" for one in marked} == {concept.locator("b").inner_text()}
    assert reader.figure("Lineages").bounding_box()["y"] < 900
    assert reader.complaints == []
