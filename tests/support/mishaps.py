"""Preludes for `services.Worker`: each makes something happen at a chosen call in the worker's own code."""

import itertools
import json
import os
import pkgutil
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from huggingface_hub import constants

from cdtrack.study.models import questions, tensors
from cdtrack_runner.engine.model import answers
from cdtrack_runner.worker import signals
from tests.support.services import wait_until

WAVE = "cdtrack_runner.engine.masks.fitting:fit"
COMMIT = "cdtrack.db.results:commit"
END_RUNS = "cdtrack.tracking.artifacts:Store.end_runs"
WRITE_FILE = "cdtrack.tracking.client:Client.write"
REMOVE_FILE = "cdtrack.tracking.client:Client.remove"
MATCH = "cdtrack_runner.engine.evaluation.matching:match"
FIT = "cdtrack.db.shared:add_dictionary"


def _before(target, action):
    module, _, path = target.partition(":")
    *outer, name = path.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(outer)}")
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments, **options):
        action(next(calls), *arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


@dataclass(frozen=True)
class Gate:
    """Holds the worker before a call, until the test opens it."""

    file: Path
    target: str
    call: int = 1

    def __call__(self):
        _before(self.target, self._hold)

    def _hold(self, call, *_):
        if call == self.call:
            self.file.touch()
            while self.file.exists():
                time.sleep(0.05)

    def reached_by(self, worker):
        wait_until(lambda: self.file.exists() or worker.status is not None, lambda: worker.output)
        assert self.file.exists(), worker.output

    def open(self):
        self.file.unlink()


def die_before(target, call=1):
    _before(target, lambda number, *_: number == call and os.kill(os.getpid(), signal.SIGKILL))


def die_at_step(step):
    """A step is a statement, a commit, or a file that is written or deleted in the store."""
    steps = itertools.count(1)

    def take_step(*_):
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    for event in ("before_cursor_execute", "commit"):
        sa.event.listen(sa.Engine, event, take_step)
    for target in (WRITE_FILE, REMOVE_FILE):
        _before(target, take_step)


def disguised(number, error):
    """A signal that a library, while it cleans up, turns into an error of its own."""
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        raise error from None


def stop_in_disguise(target, call, error):
    _before(target, lambda number, *_: number == call and disguised(signal.SIGTERM, error))


def die_on_penalty(penalty):
    def poisoned(_call, _subject, problems, *_):
        if any(problem.penalty == penalty for problem in problems):
            os.kill(os.getpid(), signal.SIGKILL)

    _before(WAVE, poisoned)


def use_hub():
    """The library read its variables in the process that this one was forked from."""
    constants.ENDPOINT = os.environ["HF_ENDPOINT"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
        setattr(constants, name, os.environ[name])
    constants.HF_HUB_OFFLINE, constants.HF_HUB_DISABLE_XET, constants.HF_HUB_DISABLE_TELEMETRY = (
        False,
        True,
        True,
    )


def with_short_grace(prelude):
    """The worker gives a call that hangs less time to end after a signal."""
    signals._GRACE_SECONDS = 2
    prelude()


def answer_own_questions():
    """`enqueue` would start a process that spends seconds on importing transformers."""

    def ask(question):
        return json.loads(json.dumps(answers._answer(**json.loads(question))))

    questions.ask = tensors._ask_once = ask


def leave_a_thread():
    """As a pool does when a signal arrives between the start of its thread and its note of it."""
    signals._EXIT_SECONDS = 0.1
    threading.Thread(target=threading.Event().wait, daemon=False).start()
