"""Keeping as many chunks' recordings as memory allows, and making the others again when they are needed."""

from cdtrack_runner.engine.intervention.chunks import Chunk, Chunker
from cdtrack_runner.engine.intervention.network import Network, Recording


class RecordingCache:
    def __init__(self, network: Network, chunker: Chunker, first_layer: int) -> None:
        """The recordings can be resumed from `first_layer` or later."""
        self._network, self._chunker, self._first_layer = network, chunker, first_layer
        self.kept: dict[Chunk, Recording] = {}
        # The last one made, whether or not there was room to keep it.
        self._latest: tuple[Chunk, Recording] | None = None

    def of(self, chunk: Chunk) -> Recording:
        if chunk in self.kept:
            return self.kept[chunk]
        if self._latest is None or self._latest[0] != chunk:
            self._latest = None  # frees it before the next is made
            limits = self._chunker.limits
            room = limits.kept - len(chunk) * limits.recording
            # Only other splits' recordings are evicted. A fit cycles through its own split, and would soon need
            # them again.
            evictable = [other for other in self.kept if other.split is not chunk.split]
            while evictable and self.nbytes > room:
                del self.kept[evictable.pop()]
            self._latest = chunk, self._network.record(chunk.batch(), self._first_layer)
            if self.nbytes <= room:
                self.kept[chunk] = self._latest[1]
        return self._latest[1]

    @property
    def nbytes(self) -> int:
        return sum(recording.nbytes for recording in self.kept.values())

    def clear(self) -> None:
        self.kept.clear()
        self._latest = None
