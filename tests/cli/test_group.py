import os
import subprocess
import sys

import pytest

HEAVY = {"torch", "transformers", "mlflow", "pandas", "numpy", "pyarrow", "alembic", "pydantic", "altair"}


def run(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("command", "unwanted"), [("--help", HEAVY | {"sqlalchemy", "psycopg"}), ("status", HEAVY)]
)
def test_everyday_commands_import_nothing_heavy(database, command, unwanted):
    finished = run("-X", "importtime", "-m", "cdtrack", command)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert finished.returncode == 0
    assert "click" in imported
    assert imported & unwanted == set()


def test_even_the_traceback_of_a_fault_has_no_password():
    faulty = """
import os
from cdtrack.cli import main

@main.command()
def fault():
    raise RuntimeError(os.environ["CDTRACK_DATABASE_URL"])

main(["fault"])"""
    printed = run("-c", faulty, CDTRACK_DATABASE_URL="postgresql://ann:hunter 2@db/x").stderr
    assert printed.startswith("Traceback")
    assert printed.endswith("RuntimeError: postgresql://ann:***@db/x\n")


def test_the_shell_can_complete_commands_and_options():
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return run("-m", "cdtrack", _CDTRACK_COMPLETE="bash_complete", **words).stdout.split()

    assert complete("cdtrack db gr") == ["plain,grant"]
    assert complete("cdtrack pause mine --obj") == ["plain,--objective"]


def test_explain_finds_a_word_by_any_of_its_names(cdtrack):
    assert "no mean of KLs" in " ".join(cdtrack("explain", "KL_mean").stdout.split())
    assert cdtrack("explain", "kl", "recovered").stdout == cdtrack("explain", "kl_recovered").stdout
    assert cdtrack("explain", "tau").stdout.startswith("τ")
    assert "Did you mean 'occupancy'" in cdtrack("explain", "ocupancy", status=1).stderr
    assert "\nlineage " in cdtrack("explain").stdout
