"""The source of the views, functions and triggers: the files `sql/TOPIC/NAME.sql`.

Each file creates the view or function NAME with its comments. A trigger stands in the file of its function.
Files are Jinja templates. Each has the names of `fragments.j2`, and may import another's macros.
"""

import hashlib
import re
from functools import lru_cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from cdtrack.domain.axes import IN_VIEWS, OF_PLACE

FOLDER = Path(__file__).parent / "sql"
_FRAGMENTS = "fragments.j2"


def paths() -> dict[str, Path]:
    """Each file, by the name of the view or function that it creates."""
    return {path.stem: path for path in sorted(FOLDER.glob("*/*.sql"))}


def digest() -> str:
    """A hash that changes whenever any of the files does, or the list of axes."""
    texts = [path.read_text(encoding="utf-8") for path in (FOLDER / _FRAGMENTS, *paths().values())]
    texts += [f"{axis.column} {axis.meaning}" for axis in IN_VIEWS]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def statements() -> dict[str, str]:
    """Each file's SQL by name, in an order in which every view or function follows those that it uses."""
    return dict(_statements(digest()))


@lru_cache(maxsize=1)
def _statements(_digest: str) -> dict[str, str]:
    templates = _templates()
    rendered = {
        name: templates.get_template(path.relative_to(FOLDER).as_posix()).render()
        for name, path in paths().items()
    }
    uses = {name: _mentioned(sql) & rendered.keys() - {name} for name, sql in rendered.items()}
    order = TopologicalSorter({name: sorted(used) for name, used in uses.items()}).static_order()
    return {name: rendered[name] for name in order}


def recurring_columns() -> dict[str, str]:
    """The comment that a view's column of one of these names gets, unless the view's file gives it another."""
    return _templates().globals["recurring_columns"] | {axis.column: axis.meaning for axis in IN_VIEWS}


def _mentioned(sql: str) -> set[str]:
    return set(re.findall(r"\bcdtrack\.(\w+)", re.sub(r"--.*", "", sql)))


def _templates() -> Any:
    # Not at the top: every command imports this module for `digest`, and only an upgrade renders.
    import jinja2

    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(FOLDER), undefined=jinja2.StrictUndefined)
    templates.globals |= {"axes": IN_VIEWS, "place": [axis.name for axis in OF_PLACE]}
    fragments = vars(templates.get_template(_FRAGMENTS).module)
    templates.globals |= {name: value for name, value in fragments.items() if not name.startswith("_")}
    return templates
