"""Sphinx's settings. `make docs` builds the site."""

import re

project = html_title = "cdtrack"
extensions = ["myst_parser"]
myst_heading_anchors = 3
# Options such as --drain must keep both hyphens.
smartquotes = False
suppress_warnings = ["misc.highlighting_failure"]

html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False


def add_menu(app, name, source):
    """Makes the menu of the first page's tables, so that the page itself stays plain Markdown."""
    if name == "index":
        for caption, text in re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", source[0], re.S | re.M):
            entries = "\n".join(re.findall(r"^\| \[[^\]]*\]\(([\w-]+)\.md\)", text, re.M))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def setup(app):
    app.connect("source-read", add_menu)
