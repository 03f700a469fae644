"""One real PostgreSQL per test process, started by cdtrack's own code, and a fresh database per test."""

import atexit
import gc
import io
import itertools
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from hypothesis import settings

from cdtrack.cli import main
from cdtrack.db import connection, local, migrate
from cdtrack.launch import devices
from tests.support import fits, homes

# Tests run two at a time, on models too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
for _name in ("CDTRACK_DATABASE_URL", "MLFLOW_TRACKING_URI"):
    os.environ.pop(_name, None)

# At the default of 700, the libraries' million objects are searched for garbage again and again, and at exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


# Each process that runs a test with one of these pays seconds to build it. Longest first, so that none ends the run.
GROUPS = {
    "processes": {"worker", "running_server"},
    "demo": {"demo", "browser"},
    "statistics": {"awkward"},
    "finished": {"finished"},
    "search": {"traced"},
    "sites": {"sites_finished"},
    "behaviours": {"suite"},
    "dictionaries": {"sparse_finished"},
    "homes": {"empty_home"},
    "local": {"started_twice_at_once"},
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share a costly fixture in one process, and leaves the others to even out the end."""

    def group(item):
        if marker := item.get_closest_marker("xdist_group"):
            return marker.args[0]
        if item.path.parent.name == "statistics":
            return "statistics"
        return next((name for name, fixtures in GROUPS.items() if fixtures & set(item.fixturenames)), None)

    order = [*GROUPS, None]
    items.sort(key=lambda item: order.index(group(item)))
    for item in items:
        if name := group(item):
            item.add_marker(pytest.mark.xdist_group(name))


class Server:
    def __init__(self, url):
        self.url = url
        self.admin = connection.open_engine(url).execution_options(isolation_level="AUTOCOMMIT")
        self._numbers = itertools.count()
        self._dropper, self._drops = ThreadPoolExecutor(1), []
        template = connection.open_engine(self.create("template0", name="migrated"))
        migrate.upgrade(template)
        template.dispose()

    def create(self, template="migrated", name=None):
        """The URL of a new database: migrated, or empty with `template0`."""
        name = name or f"test_{next(self._numbers)}"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url.set(database=name)

    def copy(self, url):
        """The URL of a copy. PostgreSQL copies only a database that nobody is connected to."""
        self._execute(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{url.database}'"
        )
        return self.create(url.database)

    def drop(self, url):
        """In the background: PostgreSQL sleeps for a tenth of a second while it ends the connections."""
        self._drops.append(self._dropper.submit(self._execute, f"DROP DATABASE {url.database} WITH (FORCE)"))

    def finish_dropping(self):
        for drop in self._drops:
            drop.result()

    def _execute(self, sql):
        with self.admin.connect() as admin:
            admin.execute(sa.text(sql))


@pytest.fixture(scope="session")
def memory(tmp_path_factory):
    """A folder where syncing costs nothing, if there is room for one: a container's /dev/shm may have 64 MB."""
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4e9:
        with tempfile.TemporaryDirectory(prefix="cdtrack-", dir="/dev/shm") as folder:
            yield Path(folder)
    else:
        yield tmp_path_factory.mktemp("memory")


@pytest.fixture(scope="session")
def server(memory):
    home = str(memory / "server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_HOME", home)
        # A command that runs in this process leaves its connection open until the garbage is collected.
        with psycopg.connect(connection.shown(local.start()), autocommit=True) as admin:
            admin.execute("ALTER SYSTEM SET max_connections = 300")
        local.stop()
        url = local.start()
    server = Server(url)
    yield server
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_HOME", home)
        try:
            server.finish_dropping()
        finally:
            local.stop()


@pytest.fixture(scope="session", autouse=True)
def shared_home(memory):
    """Keeps tests out of the user's home. They share one MLflow store, which takes seconds to create."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_HOME", str(memory / "home"))
        yield


@pytest.fixture(autouse=True)
def gpus_listed_here(request, monkeypatch):
    """`doctor` asks torch in another process, which takes seconds. Outside its own tests, this process answers."""

    def answer(script):
        with redirect_stdout(io.StringIO()) as printed:
            exec(script, {})
        return json.loads(printed.getvalue())

    if request.path.name != "test_doctor.py":
        monkeypatch.setattr(devices, "_answer", answer)


@pytest.fixture(autouse=True)
def same_database_afterwards():
    """Two fixtures that each set these may undo that in the wrong order, and so leave one's value for the next test."""
    before = {name: os.environ.get(name) for name in ("CDTRACK_DATABASE_URL", "CDTRACK_HOME")}
    yield
    for name, value in before.items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value else {})


@pytest.fixture
def monkeypatch(same_database_afterwards, monkeypatch):
    """pytest's own, but always undone before `same_database_afterwards` has the last word."""
    return monkeypatch


@pytest.fixture
def database(server, monkeypatch):
    """An engine on a fresh, migrated database, which commands and child processes use too."""
    url = server.create()
    monkeypatch.setenv("CDTRACK_DATABASE_URL", url.render_as_string())
    engine = connection.connect()
    yield engine
    engine.dispose()
    server.drop(url)


@pytest.fixture(scope="session")
def empty_home(memory):
    return homes.Home.empty(memory / "empty-home")


@pytest.fixture
def new_home(empty_home, memory):
    """Copies a home, by default an empty one. Their servers are stopped at the end."""
    made, root = [], Path(tempfile.mkdtemp(dir=memory))

    def copy(original=empty_home, outside_store=False):
        store = root / f"store-{len(made)}" if outside_store else None
        made.append(original.copy(root / f"home-{len(made)}", store))
        return made[-1]

    yield copy
    for home in made:
        if home.folder.exists():
            home.stop()
    shutil.rmtree(root)


@pytest.fixture
def quick_garbage_collection():
    """For tests whose code calls `gc.collect`, which would search all the libraries' objects for a second each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def brief_fits(monkeypatch):
    """For tests that run transfer or fixed_head cells in this process, and do not ask how good the fits are."""
    fits.shorten(monkeypatch)


@pytest.fixture(scope="session")
def cdtrack():
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="module")
def browser():
    from tests.support import browsers

    with browsers.launched() as launched:
        yield launched


@pytest.fixture(scope="session")
def demo(server, shared_home, cdtrack, tmp_path_factory):
    """A finished `cdtrack demo --quick`, in a database of its own. Tests leave it as it is."""
    url, folder = server.create().render_as_string(), tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_DATABASE_URL", url)
        patch.chdir(folder)
        fits.shorten(patch)
        printed = cdtrack("demo", "--quick").stdout
    return SimpleNamespace(
        engine=connection.connect(url), url=url, study="demo-quick", printed=printed, folder=folder
    )
