"""Answers that all readers share, so that the database's load does not grow with their number."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 256
# In seconds. An answer that nobody has asked for in that long takes no share of the time.
_WATCHED = 15
# A `mark` sees most changes, but not all.
_OLDEST = 300
# Whatever it costs, no answer waits longer for news.
_LONGEST_WAIT = 120
_RECENT = 15
# Answers that are made at once. More would only take the workers' turn at the database.
_BUILDERS = 2


@dataclass
class _Entry(Generic[T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: T | None = None
    mark: Hashable = None
    made_at: float = -math.inf
    asked_at: float = -math.inf
    cost: float = 0


class Answer(NamedTuple, Generic[T]):
    value: T
    is_behind: bool  # its mark has changed, and it is no longer recent


class Cache(Generic[T]):
    """Keeping its answers up to date takes about `share` of the time, of which each that is watched gets an equal part."""

    def __init__(
        self, share: float, least_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._share, self._least_seconds, self._clock = share, least_seconds, clock
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()
        self._lock, self._builders = threading.Lock(), threading.Semaphore(_BUILDERS)

    def get(self, key: Hashable, make: Callable[[], T], mark: Hashable = None) -> Answer[T]:
        """With a `mark`, it is made again only once that has changed."""
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
            while len(self._entries) > _MOST_ENTRIES:
                self._entries.popitem(last=False)
            entry.asked_at = self._clock()
            watched = sum(one.asked_at > entry.asked_at - _WATCHED for one in self._entries.values())
        # Whoever has an older answer to go by does not wait for a newer one.
        if entry.lock.acquire(blocking=entry.value is None):
            try:
                is_same = mark is not None and mark == entry.mark
                turn = max(self._least_seconds, min(watched * entry.cost / self._share, _LONGEST_WAIT))
                if self._clock() - entry.made_at >= (_OLDEST if is_same else turn):
                    with self._builders:
                        start = self._clock()
                        entry.value = make()
                    entry.mark, entry.made_at = mark, self._clock()
                    entry.cost = entry.made_at - start
            finally:
                entry.lock.release()
        assert entry.value is not None
        return Answer(entry.value, mark != entry.mark and self._clock() - entry.made_at > _RECENT)
