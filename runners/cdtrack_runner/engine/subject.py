"""The subject of a set of cells: one checkpoint, reading one set of examples."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine.examples import COUNTERFACTUAL, ZERO, Examples, counterfactual_of
from cdtrack_runner.engine.intervention import memory, network
from cdtrack_runner.engine.intervention.chunks import Chunk, Chunker, Split
from cdtrack_runner.engine.intervention.clean import CleanActivations
from cdtrack_runner.engine.intervention.recordings import RecordingCache
from cdtrack_runner.engine.intervention.replay import CausalRecording
from cdtrack_runner.engine.progress import Progress
from cdtrack_runner.engine.site import Site

Value = TypeVar("Value")


class Subject:
    """One checkpoint with one set of examples, and everything that their cells share.

    `clean` gives the unchanged activations, `resume` runs the rest of the model from changed ones, `head` turns its
    output into logits, and `chunker` says how many examples fit in one pass.
    """

    def __init__(
        self,
        model: Any,
        kind: str,
        examples: Examples,
        sites: Collection[Site],
        memory_bytes: int,
        progress: Progress = lambda *_: None,
        ablation: str = ZERO,
    ) -> None:
        """`kind` is "causal" or "masked", `sites` are those that will be asked for, and `memory_bytes` is what the device may use."""
        examples = {name: network.fitted_to(model, batch) for name, batch in examples.items()}
        if ablation == COUNTERFACTUAL:
            examples |= {counterfactual_of(name): batch.counterfactual() for name, batch in examples.items()}
        site_kinds = sorted({site.kind for site in sites})
        self.network = network.prepare(model, kind, examples["train"], *site_kinds)
        self.head, self.device = self.network.head, self.network.device
        # In a hybrid model, some layers lack the attention head that was asked for.
        sites = [site for site in sites if site in self.network.anatomy.sites]
        self.sites, self.progress, self.ablation = frozenset(sites), progress, ablation
        # Whether an example has several changed positions: at all positions, or with answers of several tokens.
        self.all_positions = examples["train"].changed is not None
        self.splits = {name: Split(name, batch, self.device) for name, batch in examples.items()}

        tokens = examples["train"].input_ids.shape[1]
        self.chunker = Chunker(
            memory.limits(
                model, tokens, self.network.is_one_token, memory_bytes, self.all_positions, len(site_kinds)
            )
        )
        self.recordings = RecordingCache(self.network, self.chunker, min(sites).layer)
        self.clean = CleanActivations(
            self.network, self.splits, sites, self.chunker, self.recordings, progress
        )
        self._computed: dict[Hashable, Any] = {}

    def resume(self, chunk: Chunk, changes: Mapping[Site, Tensor]) -> Tensor:
        """Runs the model on with all these sites changed at once, in m variants.

        Each site's values are (changed rows, m, d). Gives the last block's output, (measured rows, m, d).
        """
        return self.recordings.of(chunk).resume(changes)

    def resume_apart(self, chunk: Chunk, variants: Mapping[Site, Tensor]) -> Tensor:
        """Like `resume`, but each variant changes only its own site.

        The outputs are joined along m, earliest site first.
        """
        recording = self.recordings.of(chunk)
        if isinstance(recording, CausalRecording):
            return recording.resume_apart(variants)
        return torch.cat([recording.resume({site: variants[site]}) for site in sorted(variants)], 1)

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Calls `compute` the first time that `key` is asked for, and caches the value for all cells.

        The value must not refer to the subject: that cycle would keep the model in memory until the next garbage
        collection.
        """
        if key not in self._computed:
            self._computed[key] = compute()
        return self._computed[key]

    @property
    def keeps_recordings(self) -> bool:
        """Whether the recordings of the calibration and test splits all fit in memory."""
        examples, limits = len(self.splits["calibration"]) + len(self.splits["test"]), self.chunker.limits
        return examples * limits.recording <= limits.kept

    def shrink(self) -> bool:
        """After running out of memory: compute less at once. False if that is not possible."""
        self.recordings.clear()
        smaller = self.chunker.limits.halved()
        if smaller is not None:
            self.chunker.limits = smaller
        return smaller is not None
