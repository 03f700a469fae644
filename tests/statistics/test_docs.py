import re
from pathlib import Path

import pytest

from cdtrack.db import connection, query, views
from tests import synthetic

DOCS = Path(__file__).parents[2] / "docs"
RECIPES = dict(
    re.findall(r"^## ([^\n]*).*?```sql\n(.*?)```", (DOCS / "cookbook.md").read_text(), re.S | re.M)
)


@pytest.fixture(scope="module")
def demo(server):
    url = server.create()
    engine = connection.open_engine(url)
    model = synthetic.Model("tiny", k=32)
    synthetic.load(engine, synthetic.Study("demo", (model,), zero_kl=0.05, empty=0.1, pending=0.02))
    yield engine
    engine.dispose()
    server.drop(url)


def test_every_query_of_the_cookbook_is_found():
    assert len(RECIPES) == (DOCS / "cookbook.md").read_text().count("```sql") >= 10


@pytest.mark.parametrize("question", RECIPES)
def test_a_recipe_answers_for_its_own_study_only(demo, awkward, question):
    assert query.run(demo, RECIPES[question]).rows
    assert not query.run(awkward, RECIPES[question]).rows


def test_the_recipe_for_sufficiency_finds_the_start_of_the_last_good_stretch(demo):
    recipe = RECIPES["From which checkpoint on do the concepts carry the final model?"]
    cells = "SELECT layer, method, checkpoint, kl_recovered FROM cell_results WHERE objective = 'transfer'"
    paths = {}
    for layer, method, *point in query.run(demo, cells + " ORDER BY checkpoint_rank").rows:
        paths.setdefault((layer, method), []).append(point)
    expected = {}
    for key, path in paths.items():
        for checkpoint, recovered in reversed(path if len(path) == 4 else []):
            if recovered is None or recovered < 0.5:
                break
            expected[key] = checkpoint
    assert len(set(expected.values())) > 1
    assert {row[2:4]: row[4] for row in query.run(demo, recipe).rows} == expected


def test_the_manual_names_every_view_with_its_columns(awkward):
    page = (DOCS / "sql.md").read_text()
    shared = page.split("## Columns that recur")[1].split("\n## ")[0]
    sections = re.findall(r"^### ([^\n]*)\n(.*?)(?=^##)", page, re.S | re.M)
    for view in views.catalogue(awkward).values():
        (section,) = (text for heading, text in sections if f"`{view.name}`" in heading)
        assert [name for name in view.schema.names if f"`{name}`" not in section + shared] == [], view.name
