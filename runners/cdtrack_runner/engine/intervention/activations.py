"""One checkpoint reading one set of examples, and all that its cells share."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import Examples
from cdtrack_runner.engine.intervention import memory, network
from cdtrack_runner.engine.intervention.network import Recording
from cdtrack_runner.engine.intervention.replay import CausalRecording
from cdtrack_runner.engine.model.head import Anchor

T = TypeVar("T")
# Told the stage, and how much of how much is done. It may raise to stop the work.
Progress = Callable[[str, int, int], None]

# Of the translator and the alignment, and for passes where the size changes no result.
BATCH_SIZE = 32


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples that go through the model together."""

    split: str
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class _Capture:
    activations: dict[int, Tensor]  # (n, d)
    final: Tensor


class Activations:
    def __init__(
        self,
        model: Any,
        kind: str,
        examples: Examples,
        layers: Sequence[int],
        memory_bytes: int,
        progress: Progress = lambda *_: None,
    ) -> None:
        """`layers` are the sites that will be asked for, and `memory_bytes` is what the device may use."""
        for batch in examples.values():
            network.require_fit(model, batch)
        self.network = network.prepare(model, kind, examples["train"])
        self.head, self.device = self.network.head, self.network.device
        self.examples, self.layers, self.progress = examples, frozenset(layers), progress
        one_token = kind == "causal" and self.network.intervention == "replay"
        self.limits = memory.limits(model, examples["train"].input_ids.shape[1], one_token, memory_bytes)
        self._captures: dict[str, _Capture] = {}
        self._recordings: dict[Chunk, Recording] = {}
        self._latest: tuple[Chunk, Recording] | None = None
        self._shared: dict[Hashable, Any] = {}

    def size(self, split: str) -> int:
        return len(self.examples[split])

    def read(self, split: str) -> None:
        """Run the split through the model now, rather than when it is first needed."""
        self._captured(split)

    def activation(self, split: str, layer: int) -> Tensor:
        """(n, d)"""
        return self.once(
            ("activation", split, layer),
            lambda: require_finite(
                self._captured(split).activations[layer], f"the activations of layer {layer}"
            ),
        )

    def final(self, split: str) -> Tensor:
        """(n, d): the last block's untouched output at the target."""
        return self.once(
            ("final", split), lambda: require_finite(self._captured(split).final, "the last block's output")
        )

    def anchor(self, split: str) -> Anchor:
        def compute() -> Anchor:
            parts = [self.head.anchor(part) for part in self.final(split).split(self.limits.rows)]
            return Anchor(torch.cat([p.slope for p in parts]), torch.cat([p.level for p in parts]))

        return self.once(("anchor", split), compute)

    def margin(self, chunk: Chunk, final: Tensor) -> Tensor:
        """A task's m (n, m), from the last block's output. For plain text it is the gold label's log-probability."""

        def labels() -> tuple[Tensor, Tensor | None]:
            batch = self.examples[chunk.split]
            foil = batch.foil if batch.has_foil else None
            return batch.gold.to(self.device), None if foil is None else foil.to(self.device)

        gold, foil = self.once(("labels", chunk.split), labels)
        return self.head.margin(final, gold[chunk.rows], None if foil is None else foil[chunk.rows])

    def clean_margin(self, split: str) -> Tensor:
        """(n,): m in the untouched model."""

        def compute() -> Tensor:
            final = self.final(split)
            return torch.cat(
                [self.margin(chunk, final[chunk.rows, None])[:, 0] for chunk in self.chunks(split)]
            )

        return self.once(("margin", split), compute)

    def usable_precision(self, wanted: str) -> str:
        return self.once(
            ("precision", wanted),
            lambda: network.usable_precision(self.network, self.examples["train"], wanted),
        )

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def resume(self, chunk: Chunk, layer: int, variants: Tensor) -> Tensor:
        """The last block's output with each of `variants` (n, m, d) at the site."""
        return self._recording(chunk).resume(layer, variants)

    def resume_together(self, chunk: Chunk, variants: Mapping[int, Tensor]) -> Tensor:
        """The same for several layers, side by side from the lowest to the highest."""
        recording = self._recording(chunk)
        if isinstance(recording, CausalRecording):
            return recording.resume_together(variants)
        return torch.cat([recording.resume(layer, variants[layer]) for layer in sorted(variants)], 1)

    def chunks(self, split: str, batch_size: int = BATCH_SIZE, among: int | None = None) -> list[Chunk]:
        """Covers the split, or its first examples. The size divides the batch's, so that no work is wasted."""
        size = max(n for n in range(1, min(batch_size, self.limits.examples) + 1) if batch_size % n == 0)
        count = among or self.size(split)
        return [Chunk(split, start, min(start + size, count)) for start in range(0, count, size)]

    def portions(self, items: Sequence[T], chunk: Chunk) -> Iterator[Sequence[T]]:
        """As many at a time as can be resumed together over the chunk."""
        size = max(1, self.limits.rows // len(chunk))
        return (items[start : start + size] for start in range(0, len(items), size))

    @property
    def keeps_recordings(self) -> bool:
        """Whether those of the calibration and test splits all fit in memory."""
        return (self.size("calibration") + self.size("test")) * self.limits.recording <= self.limits.kept

    def shrink(self) -> bool:
        """After running out of memory: compute less at once. False if that is not possible."""
        self._recordings.clear()
        self._latest = None
        smaller = self.limits.halved()
        self.limits = smaller or self.limits
        return smaller is not None

    def _recording(self, chunk: Chunk) -> Recording:
        if chunk in self._recordings:
            return self._recordings[chunk]
        if self._latest is None or self._latest[0] != chunk:
            self._latest = None
            # A loop comes back to its own chunks in a cycle, where evicting one of them never pays.
            room = self.limits.kept - len(chunk) * self.limits.recording
            others = [kept for kept in self._recordings if kept.split != chunk.split]
            while others and self._bytes_kept() > room:
                del self._recordings[others.pop()]
            batch = self.examples[chunk.split].take(chunk.rows, self.device)
            self._latest = chunk, self.network.record(batch, min(self.layers))
            if self._bytes_kept() <= room:
                self._recordings[chunk] = self._latest[1]
        return self._latest[1]

    def _bytes_kept(self) -> int:
        return sum(recording.nbytes for recording in self._recordings.values())

    def _captured(self, split: str) -> _Capture:
        if split not in self._captures:
            self._captures[split] = self._capture(split)
        return self._captures[split]

    def _capture(self, split: str) -> _Capture:
        examples, chunks = self.examples[split], self.chunks(split)
        # Train is rarely resumed, so it goes by length, which saves padding.
        by_length = split == "train"
        order = (
            examples.attention_mask.sum(1).argsort(stable=True) if by_length else torch.arange(len(examples))
        )
        seen: list[list[Tensor]] = []
        layers = sorted(self.layers)
        for chunk in chunks:
            self.progress(f"reading {split}", chunk.start, len(examples))
            if by_length:
                recording = self.network.record(examples.take(order[chunk.rows], self.device), None)
            else:
                recording = self._recording(chunk)
            seen.append([*(recording.activations[layer] for layer in layers), recording.final])
        back = order.argsort().to(self.device)
        *activations, final = (torch.cat(parts)[back] for parts in zip(*seen, strict=True))
        return _Capture(dict(zip(layers, activations, strict=True)), final)
