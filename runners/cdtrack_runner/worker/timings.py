"""Where a worker's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# Waiting is for cells, or for a service that is down.
KINDS = ("computing", "loading", "database", "MLflow", "waiting")

# Another thread starts without it, so work in the background is not counted.
_current: ContextVar["Timings"] = ContextVar("timings")


class Timings:
    """Wall-clock seconds. Each moment counts once, for the innermost kind, and is computing if nothing else."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(KINDS, 0.0)
        self.stages: dict[str, float] = defaultdict(float)  # the parts of computing
        self._kind, self._stage, self._since = "computing", "starting", time.perf_counter()

    @contextmanager
    def kept(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            self.turn_to(self._kind)
            _current.reset(token)

    def begin_stage(self, stage: str) -> None:
        self.turn_to(self._kind)
        self._stage = stage

    def turn_to(self, kind: str) -> str:
        """Gives the kind that ends."""
        now, before = time.perf_counter(), self._kind
        self.seconds[before] += now - self._since
        if before == "computing":
            self.stages[self._stage] += now - self._since
        self._kind, self._since = kind, now
        return before


@contextmanager
def spent_on(kind: str) -> Iterator[None]:
    times = _current.get(None) or Timings()
    before = times.turn_to(kind)
    try:
        yield
    finally:
        times.turn_to(before)


def summary(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    return f"{total:,.0f} s: " + ", ".join(f"{kind} {spent / total:.0%}" for kind, spent in seconds.items())
