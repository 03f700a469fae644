"""Where a worker's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# "waiting" is for new cells, or for a service that is down.
ACTIVITIES = ("computing", "loading", "database", "MLflow", "waiting")

# Other threads do not see this variable, so the heartbeat and background downloads are not counted.
_current: ContextVar["Timings"] = ContextVar("timings")


class Timings:
    """Wall-clock seconds. Each moment counts for the innermost `spent_on` block, and outside any as computing."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.stages: dict[str, float] = defaultdict(float)  # the seconds of computing, by stage
        self._activity, self._stage, self._since = "computing", "starting", time.perf_counter()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Within this block, `spent_on` reports to this object."""
        token = _current.set(self)
        try:
            yield
        finally:
            self.switch_to(self._activity)
            _current.reset(token)

    def begin_stage(self, stage: str) -> None:
        self.switch_to(self._activity)
        self._stage = stage

    def switch_to(self, activity: str) -> str:
        """Books the time since the last call to the activity that ends now, and returns that activity."""
        now, ending = time.perf_counter(), self._activity
        self.seconds[ending] += now - self._since
        if ending == "computing":
            self.stages[self._stage] += now - self._since
        self._activity, self._since = activity, now
        return ending


@contextmanager
def spent_on(activity: str) -> Iterator[None]:
    """Counts the block's time for this activity. Outside `Timings.counting`, the time is not kept."""
    timings = _current.get(None) or Timings()
    outer = timings.switch_to(activity)
    try:
        yield
    finally:
        timings.switch_to(outer)


def summary(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values())
    shares = (f"{activity} {spent / total:.0%}" for activity, spent in seconds.items())
    return f"{total:,.0f} s: " + ", ".join(shares)
