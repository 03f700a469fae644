"""Asking transformers, in a child process, since this package never imports torch."""

import importlib.util
import json
import subprocess
import sys
import threading
from functools import cache
from typing import Any

_ONE_AT_A_TIME = threading.Lock()


def can_ask() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def ask(question: str) -> Any:
    """From a line of JSON to the answer of `cdtrack_runner.engine.model.answers`, or None if there is none."""
    if not can_ask():
        return None
    with _ONE_AT_A_TIME:
        child = _child()
        assert child.stdin
        assert child.stdout
        try:
            print(question, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())
        except BaseException as error:
            # Its answer would be taken for the next question's.
            child.kill()
            _child.cache_clear()
            if isinstance(error, OSError | ValueError):
                return None
            raise


@cache
def _child() -> subprocess.Popen[str]:
    """It ends when this process does, at the end of its input."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cdtrack_runner.engine.model.answers"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        # Ctrl-C in the terminal must not reach it: a follower goes on after that.
        start_new_session=True,
    )
