"""From a clone to the demo's report, in a new environment and a new home.

python -m benchmarks.first_run [COMMIT ...]

pip's cache of downloads is used as it is, so run each commit once before to leave the network out.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]


def seconds(commit: str) -> tuple[float, float]:
    """Until make starts the demo, and until that ends."""
    with tempfile.TemporaryDirectory() as scratch:
        clone, start, installed = Path(scratch, "cdtrack"), time.perf_counter(), 0.0
        unset = ("CDTRACK_DATABASE_URL", "MLFLOW_TRACKING_URI", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        environment["CDTRACK_HOME"] = str(Path(scratch, "home"))
        # The database's files may belong to another user.
        Path(scratch).chmod(0o755)
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=clone, check=True)
        command = ["make", "demo", f"PYTHON={sys.executable}"]
        with subprocess.Popen(command, cwd=clone, env=environment, stdout=subprocess.PIPE, text=True) as make:
            for line in make.stdout:
                if line.strip().endswith("cdtrack demo"):
                    installed = time.perf_counter() - start
        whole = time.perf_counter() - start
        subprocess.run([clone / ".venv/bin/cdtrack", "db", "stop"], env=environment)
        if make.returncode or not (clone / "demo-report.html").exists():
            raise click.ClickException(f"The demo of {commit} wrote no report.")
    return installed, whole


@click.command()
@click.argument("commits", nargs=-1)
def main(commits: tuple[str, ...]) -> None:
    """By default, release 0.3.0 and the last commit."""
    for commit in commits or ("ca3f991", "HEAD"):
        installed, whole = seconds(commit)
        click.echo(f"{commit}: {installed:.0f} s to install, and then {whole - installed:.0f} s")


if __name__ == "__main__":
    main()
