"""Real processes to kill, freeze and restart: workers, an MLflow server and PostgreSQL.

Each is a context manager that leaves nothing running.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
import urllib.request
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from cdtrack.cli import main
from cdtrack.db import local
from cdtrack.tracking import client, local_client

# Only a test that is failing waits this long.
DEADLINE = 600


def wait_until(condition, explain=str, seconds=DEADLINE):
    """The first true value of `condition()`."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Still waiting after {seconds} s. {explain()}")
        time.sleep(0.04)
    return value


class _Service:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def _fork(target, environment, log, *arguments):
    """Calls `target` in a process of its own, which has spent no time on imports."""
    log.touch()
    forkserver.set_forkserver_preload(["tests.support.preloaded"])
    # Before Python 3.12.8 the server does not get this process's sys.path.
    with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2])):
        forkserver.ensure_running()
    process = multiprocessing.get_context("forkserver").Process(
        target=_run, args=(target, os.environ | environment, log, *arguments), daemon=True
    )
    process.start()
    return process


def _run(target, environment, log, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    target(*arguments)


class Command(_Service):
    """A command of cdtrack, in a process of its own with this one's environment.

    `prelude` is called there first, and must be picklable. Without `forks_store`, the command itself starts the
    process that calls a SQLite store, which is slower.
    """

    def __init__(self, log, *arguments, prelude=None, environment=None, forks_store=True):
        self._log, command = Path(log), list(map(str, arguments))
        self._process = _fork(_command, environment or {}, self._log, command, prelude, forks_store)
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def status(self):
        """None while it runs; minus the signal's number if one killed it."""
        return self._process.exitcode

    def send(self, number):
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.status is not None, lambda: self.output)
        assert text in self.output, self.output

    def wait(self):
        wait_until(lambda: self.status is not None, lambda: self.output)
        return self.status

    def stop(self):
        self.send(signal.SIGKILL)
        self._process.join()


class Worker(Command):
    """`cdtrack work` on the CPU."""

    def __init__(self, log, *arguments, **options):
        super().__init__(log, "work", "--device", "cpu", *arguments, **options)


def _command(command, prelude, forks_store):
    if forks_store:
        _fork_the_store_process()
    if prelude:
        prelude()
    main(command, "cdtrack")


def _fork_the_store_process():
    """A worker would start it in a new interpreter, which spends seconds on importing MLflow."""
    (calls_out, calls_in), (answers_out, answers_in) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.close(calls_in)
            os.close(answers_out)
            # It has a name of its own, or it would be closed as soon as `_serve` replaces sys.stdout.
            answers = os.fdopen(answers_in, "w")
            sys.stdin, sys.stdout = os.fdopen(calls_out), answers
            local_client._serve()
        finally:
            os._exit(0)
    os.close(calls_out)
    os.close(answers_in)
    local_client._process = SimpleNamespace(
        stdin=os.fdopen(calls_in, "wb"),
        stdout=os.fdopen(answers_out, "rb"),
        kill=partial(os.kill, pid, signal.SIGKILL),
        communicate=partial(os.waitpid, pid, 0),
    )


class Mlflow(_Service):
    """`mlflow server` on loopback, with proxied artifacts. It keeps its port and its data across restarts.

    `options` are further arguments of the command, and `variables` further ones of its environment.
    """

    def __init__(self, folder, *options, **variables):
        self._options, self._variables = options, variables
        self.folder, self.artifacts = Path(folder), Path(folder, "artifacts")
        self.artifacts.mkdir(parents=True, exist_ok=True)
        self._backend = f"sqlite:///{self.folder / 'mlflow.db'}"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self._port}"
        self._process = None
        self.start()

    def start(self):
        if self._process:
            return
        arguments = ["--host", "127.0.0.1", "--port", str(self._port), "--workers", "1"]
        settings = {"MLFLOW_BACKEND_STORE_URI": self._backend, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        log = self.folder / "log"
        arguments += ["--artifacts-destination", str(self.artifacts), *self._options]
        settings |= self._variables
        self._process = _fork(_serve, client.environment() | settings, log, self.folder, arguments)
        try:
            wait_until(lambda: self._answers() or not self._process.is_alive(), log.read_text)
            assert self._process.is_alive(), log.read_text()
        except BaseException:
            self.stop()
            raise

    def send(self, number):
        os.kill(self._process.pid, number)

    def stop(self):
        """As in a crash."""
        if self._process:
            self._process.kill()
            self._process.join()
            self._process = None
            wait_until(lambda: not self._answers())

    def _answers(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"{self.uri}/health", timeout=5):
            return True
        return False


def _serve(folder, arguments):
    """`mlflow server` would start uvicorn in a new interpreter, and import everything once more."""

    def here(command, extra_env, **_):
        os.environ.update(extra_env)
        sys.argv = command[2:]
        runpy.run_module("uvicorn", run_name="__main__")
        sys.exit()

    os.chdir(folder)
    # MLflow's app sets up its checks of hosts and origins only if it finds this imported.
    import_module("uvicorn")
    with patch("mlflow.server._exec_cmd", here):
        import_module("mlflow.cli").cli(["server", *arguments])


class Postgres(_Service):
    """A server of its own, with no schema yet. Workers that are given `url` cannot start it themselves."""

    def __init__(self, folder):
        self._home = patch.dict(os.environ, CDTRACK_HOME=str(folder))
        self.start()

    def start(self):
        with self._home:
            self.url = local.start()

    def stop(self):
        with self._home:
            local.stop()

    def crash(self):
        """Without a checkpoint, so that the next start recovers from the log."""
        with self._home:
            local._run("pg_ctl", "stop", "--mode=immediate", "--pgdata={root}/data").check_returncode()
