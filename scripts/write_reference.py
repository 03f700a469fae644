"""Writes the manual's reference from the code: commands, study keys, Python, views and the glossary.

    .venv/bin/python -m scripts.write_reference

It replaces what stands between `<!-- generated: KIND NAMES -->` and `<!-- end -->` in docs/. Among the names of
commands or views, `*` stands for all that the page does not name. The views are read from a database of its own.
"""

import ast
import inspect
import json
import os
import re
import tempfile
import textwrap
import tomllib
from collections import Counter
from pathlib import Path

import click

import cdtrack
from cdtrack.cli import main as command_line
from cdtrack.db import connection, local, query, views
from cdtrack.domain import glossary
from cdtrack.study import spec

ROOT = Path(__file__).parents[1]
PART = re.compile(r"(<!-- generated: (\w+)([^>]*)-->\n).*?(<!-- end -->)", re.S)
RECURRING = (
    "study", "cell_id", "model", "model_kind", "checkpoint", "checkpoint_rank", "step", "layer", "layer_rank", "method",
    "objective", "penalty", "seed", "series_id", "condition_id", "task", "site", "positions", "series_k", "dtype",
)  # fmt: skip
COMMENTS = """
    SELECT relname, attname, col_description(c.oid, attnum)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
    WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'v'
    ORDER BY relname, attnum
"""
TYPES = {"string": "text", "boolean": "true or false", "integer": "integer", "number": "number"}


def markdown(text):
    """Plain text on one line, with its identifiers and options as code."""

    def marked(found):
        word = found[0]
        return word if word[0] == "`" else "\\" + word if word in "*<" else f"`{word}`"

    return re.sub(
        r"`[^`]*`|(?<![\w\"])[a-zA-Z]\w*_\w+|(?<!\w)--[a-z][\w-]*|[*<]", marked, " ".join(text.split())
    )


def table(head, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (head, *rows)]
    first, *others = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(head) + "|", *others])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def commands(group=command_line, path=()):
    """By dotted name, such as db.grant."""
    found = {}
    for name, one in sorted(group.commands.items()):
        if isinstance(one, click.Group):
            found |= commands(one, (*path, name))
        elif not one.hidden:
            found[".".join((*path, name))] = one
    return found


def options(one):
    context, rows = click.Context(one, show_default=True), []
    for option in one.params:
        if isinstance(option, click.Option) and not option.hidden:
            usage, text = option.get_help_record(context)
            # Of click's notes in brackets, the default and "required" are kept, and the range is not.
            notes = [note for part in re.findall(r"(?:^|  )\[(.*?)\]", text) for note in part.split("; ")]
            default = next((note[9:] for note in notes if note.startswith("default: ")), "")
            if own := re.search(r"\[default: (.*?)\]", option.help or ""):
                default = own[1]
            meaning = re.sub(r"(?:^|  )\[.*?\]", "", text)
            default = "required" if option.required else markdown(default.strip('"'))
            rows.append((f"`{usage.replace(' RANGE', '')}`", default, markdown(meaning)))
    return rows


def command_sections(names):
    known, earlier, parts = commands(), {}, []
    for name in names:
        one, words = known[name], f"cdtrack {name.replace('.', ' ')}"
        rows = options(one)
        usage = [
            piece for piece in one.collect_usage_pieces(click.Context(one)) if rows or piece != "[OPTIONS]"
        ]
        parts += [f"### `{words}`", f"```text\n{' '.join([words, *usage])}\n```"]
        parts += map(markdown, inspect.cleandoc(one.help).split("\n\n"))
        if base := next((other for other, its in earlier.items() if set(its) <= set(rows)), None):
            rows = [row for row in rows if row not in earlier[base]]
            parts.append(f"It takes the options of `{base}`" + (", and:" if rows else "."))
        if len(rows) > 5:
            earlier[words] = rows
        if rows:
            parts.append(table(("Option", "Default", "Meaning"), rows))
    return parts


def takes(schema):
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        return "; or ".join(takes(one) for one in forms if one.get("type") != "null")
    if schema.get("type") == "array":
        return "list"
    low, high = (schema.get(end) for end in ("minimum", "maximum"))
    bounds = [f"from above {schema['exclusiveMinimum']:g}"] if "exclusiveMinimum" in schema else []
    bounds += [f"from {low:,}"] if low is not None and low >= 0 else []
    # Larger bounds are only those of the database's integers.
    bounds += [f"to {high:,.10g}"] if high is not None and high < 2**31 - 1 else []
    return " ".join([TYPES.get(schema.get("type"), "text"), *bounds])


def key_table(name):
    model = getattr(spec, name)
    meanings = tomllib.loads((ROOT / "scripts/study_keys.toml").read_text())[name]
    # Tables have sections of their own, and a task has the keys of a source.
    elsewhere = {"data", "sources", "tasks", "mask", "topk", "models", "dictionaries"}
    elsewhere |= set(spec.Origin.model_fields) if model is spec.Task else set()
    if missing := model.model_fields.keys() - meanings.keys() - elsewhere:
        raise SystemExit(
            f"Say what {code(sorted(missing))} means, under [{name}] in scripts/study_keys.toml."
        )
    schemas, rows = model.model_json_schema()["properties"], []
    for key, entry in meanings.items():
        meaning, in_words = entry if isinstance(entry, list) else (entry, None)
        field = model.model_fields[key]
        if field.is_required():
            default = "required"
        else:
            default = "" if field.default is None else f"`{json.dumps(field.default)}`"
        rows.append((f"`{key}`", in_words or default, takes(schemas[key]), meaning))
    return [table(("Key", "Default", "Takes", "Meaning"), rows)]


def signature(name, function):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = definition.args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    written = re.sub(r"^self(, /)?(, )?", "", ast.unparse(arguments))
    returns = re.sub(r"^'|'$", "", ast.unparse(definition.returns))
    return f"```python\n{name}({written}){'' if returns == 'None' else f' -> {returns}'}\n```"


def python_sections():
    def described(thing):
        return [markdown(part) for part in (inspect.getdoc(thing) or "").split("\n\n") if part]

    parts = []
    for name in (*sorted(cdtrack.__all__, key=str.islower, reverse=True), "TrainerCallback"):
        thing = getattr(cdtrack, name)
        parts.append(f"### `cdtrack.{name}`")
        if inspect.isfunction(thing) or name == "TrainerCallback":
            parts += [signature(name, thing.__init__ if inspect.isclass(thing) else thing), *described(thing)]
            continue
        parts += described(thing)
        members = {key: one for key, one in vars(thing).items() if not key.startswith("_")}
        if rows := [(f"`{key}`", *described(one)) for key, one in members.items() if type(one) is property]:
            parts.append(table(("Attribute", "Is"), rows))
        for key, one in members.items():
            if inspect.isfunction(one):
                parts += [signature(f"{name}.{key}", one), *described(one)]
    return parts


def usual_comments(comments):
    return {
        name: Counter(text for (_, column), text in comments.items() if column == name).most_common(1)[0][0]
        for name in RECURRING
    }


def view_section(view, comments):
    usual, columns = usual_comments(comments), view.schema.names[len(view.arguments) :]
    recurring = [
        name for name in columns if name in usual and comments.get((view.name, name)) in (None, usual[name])
    ]
    own = [name for name in columns if name not in recurring and (view.name, name) in comments]
    parts = [f"### `{view.name}`"]
    if view.arguments:
        parts.append(f"```text\n{view.name}({', '.join(view.arguments)})\n```")
    parts.append(markdown(view.comment))
    if recurring:
        parts.append(f"Recurring columns: {code(recurring)}.")
    if own:
        rows = [(f"`{name}`", markdown(comments[view.name, name])) for name in own]
        parts.append(table(("Column", "Meaning"), rows))
    return parts


def glossary_entries():
    for term in sorted(glossary.TERMS, key=lambda term: term.word.casefold()):
        also = f" (also {markdown(', '.join(term.also))})" if term.also else ""
        yield f"**{term.word}**{also}. {markdown(term.meaning)}"


def pages(database):
    """What each page with a generated part should hold."""
    catalogue = views.catalogue(database)
    comments = {(view, column): text for view, column, text in query.run(database, COMMENTS).rows}
    recurring = [(f"`{name}`", markdown(text)) for name, text in usual_comments(comments).items()]
    writers = {
        "commands": command_sections,
        "keys": lambda names: key_table(*names),
        "python": lambda _: python_sections(),
        "views": lambda names: [part for name in names for part in view_section(catalogue[name], comments)],
        "recurring": lambda _: [table(("Column", "Meaning"), recurring)],
        "glossary": lambda _: glossary_entries(),
    }

    def written(found):
        opening, kind, names, end = found.groups()
        if "*" in names:
            named = {name for part in PART.finditer(found.string) for name in part[3].split()}
            known = commands() if kind == "commands" else catalogue
            names = names.replace("*", " ".join(name for name in known if name not in named))
        return opening + "\n" + "\n\n".join(writers[kind](names.split())) + "\n\n" + end

    texts = {page: page.read_text() for page in sorted(ROOT.glob("docs/*.md"))}
    return {page: PART.sub(written, text) for page, text in texts.items() if PART.search(text)}


def main():
    os.environ.pop("CDTRACK_DATABASE_URL", None)
    with tempfile.TemporaryDirectory(prefix="cdtrack-") as folder:
        os.environ["CDTRACK_HOME"] = str(Path(folder) / "home")
        try:
            texts = pages(connection.connect())
        finally:
            local.stop()
    for page, text in texts.items():
        if text != page.read_text():
            page.write_text(text)
            print(f"Wrote {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
