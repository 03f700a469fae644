"""Runs the tests in a new environment that has the lowest version of each dependency that pyproject.toml allows.

python -m scripts.check_lowest [--keep torch] [--environment DIR] [-- PYTEST ARGUMENTS]

Run it with the lowest Python, since old releases have no wheels for newer ones.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]


def pins(kept: tuple[str, ...]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["worker"]]
    floors = dict(re.match(r"([\w-]+).*?>=([\d.]+)", one).groups() for one in needed)
    floors |= {name: version(name).partition("+")[0] for name in kept}
    return [f"{name}=={floor}" for name, floor in floors.items()]


@click.command()
@click.option("--keep", multiple=True, metavar="PACKAGE", help="Take the version that is installed here.")
@click.option("--environment", type=click.Path(path_type=Path), help="Keep it here, or use it again.")
@click.argument("arguments", nargs=-1)
def main(keep: tuple[str, ...], environment: Path | None, arguments: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(folder := environment or Path(scratch), with_pip=True)
        python = [str(folder / "bin/python"), "-m"]
        click.echo(" ".join(pinned := pins(keep)))
        for command in (
            [
                "pip",
                "install",
                "--quiet",
                "--only-binary=:all:",
                "--no-binary=cdtrack",
                "--no-compile",
                "--editable",
                ".[dev]",
                *pinned,
            ],
            ["pytest", *(arguments or ("--numprocesses", "2", "--dist", "loadgroup"))],
        ):
            if status := subprocess.run([*python, *command], cwd=ROOT).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
