"""Whether a checkpoint's tensors are those of the model that its config describes.

Only transformers knows that, so where the worker extra is installed a child process asks it: this package never
imports torch. A worker always checks for itself.
"""

import importlib.util
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from cdtrack.domain.errors import CdtrackError
from cdtrack.study.models.architecture import CONFIG, Unmeasurable
from cdtrack.study.models.snapshots import Snapshot

_ONE_AT_A_TIME = threading.Lock()


def require_known(snapshot: Snapshot, files: Sequence[str], kind: str) -> bool:
    """Reads no weights. False if it cannot be told here."""
    pickles = [name for name in files if name.endswith(".bin")]
    if (pickles and snapshot.is_remote) or not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return False
    question = {
        "config": json.loads(snapshot.file(CONFIG).read_bytes()),
        "kind": kind,
        "shapes": {
            key: shape
            for name in files
            if name.endswith(".safetensors")
            for key, shape in snapshot.tensor_shapes(name).items()
        },
        "pickles": [str(snapshot.file(name)) for name in pickles],
    }
    # A pickle may have been rewritten under the same name.
    found = (_ask if pickles else _ask_once)(json.dumps(question))
    if found and found["absent"]:
        raise CdtrackError(f"{snapshot.label} {found['absent']}")
    if found and found["surplus"]:
        raise Unmeasurable(f"{snapshot.label} {found['surplus']}", f"The checkpoint {found['surplus']}")
    return found is not None


def _ask(question: str) -> Any:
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


_ask_once = lru_cache(16)(_ask)


@cache
def _child() -> subprocess.Popen[str]:
    """It ends when this process does, at the end of its input."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cdtrack_runner.engine.model.tensors"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        # Ctrl-C in the terminal must not reach it: a follower goes on after that.
        start_new_session=True,
    )
