import re
from pathlib import Path

import click

from cdtrack.cli import main

ROOT = Path(__file__).parents[2]


def commands(group=main, path=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        elif not command.hidden:
            yield " ".join((*path, name)), command


def test_the_list_of_commands_names_each():
    page = (ROOT / "docs" / "commands.md").read_text()
    missing = [name for name, _ in commands() if not re.search(rf"### `cdtrack {name}`", page)]
    assert {"work", "db grant"} <= dict(commands()).keys()
    assert missing == [], "Run `python -m scripts.write_reference`."


def test_every_option_is_somewhere_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    written = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", manual))
    missing = [
        f"{name} {option.opts[-1]}"
        for name, command in commands()
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden and not written & set(option.opts)
    ]
    assert missing == [], "Run `python -m scripts.write_reference`."
