"""Which positions of an example are changed and which are measured, and which rows of a table belong to which example."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.examples import Batch, Examples

# At all positions, a dictionary is fitted on a sample of this many train tokens. Changing this changes results.
TRAIN_TOKENS = 16_384


def at_all(examples: Examples, kind: str, special_ids: Collection[int], seed: int) -> Examples:
    """The same examples, changed at every token that is not special. In train, only a sample of those tokens is used."""
    everywhere = {}
    for split, batch in examples.items():
        changed = batch.attention_mask.bool() & ~torch.isin(batch.input_ids, torch.tensor([*special_ids]))
        if kind == "causal":
            # The first position is left alone: its activation is far larger than the others.
            changed[:, 0] = False
        if split == "train":
            changed = _sample(changed, seed)
        everywhere[split] = changed_at(batch, kind, changed)
        if everywhere[split].measured is not None and not changed.any():
            raise EngineError(
                f"No example of the {split} split has a token after its first. Use longer text."
            )
    return everywhere


def changed_at(batch: Batch, kind: str, changed: Tensor) -> Batch:
    """The batch with the positions `changed` (n, T), and with the measured positions that go with them.

    Plain text in a causal model is measured at every changed position. A task or a masked model is measured where
    it was before, at the positions that predict its labels, and those are added to the changed ones.
    """
    if batch.candidates is not None and batch.changed is not None:
        return replace(batch, changed=changed | batch.changed)
    if kind == "masked" or batch.is_task:
        return replace(batch, changed=batch.with_target(changed, torch.tensor(True)))
    return replace(batch, changed=changed, measured=changed)


def inner(batch: Batch, kind: str) -> Tensor:
    """(n, T): true at the target, and at every token but the first and, in a masked model, the last.

    Those two are usually special tokens.
    """
    places, lengths = torch.arange(batch.input_ids.shape[1]), batch.attention_mask.sum(1, keepdim=True)
    return batch.with_target((places > 0) & (places < lengths - int(kind == "masked")), torch.tensor(True))


def _sample(chosen: Tensor, seed: int) -> Tensor:
    places = chosen.flatten().nonzero()[:, 0]
    kept = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(seed))[:TRAIN_TOKENS]]
    return torch.zeros_like(chosen).flatten().index_fill(0, kept, True).view_as(chosen)


def special_ids(tokenizer: Any) -> set[int]:
    """The ids that the tokenizer puts around a text, and the BOS that a task may add."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    added = {
        token
        for token, is_added in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
        if is_added
    }
    return (added | {tokenizer.bos_token_id}) - {None}


def spans(tokenizer: Any, texts: Sequence[str], batch: Batch) -> Tensor:
    """(n, T, 2): each token's characters in its passage; (0, 0) where that is not known."""
    characters = torch.zeros(*batch.input_ids.shape, 2, dtype=torch.long)
    if tokenizer.is_fast:
        encoded = tokenizer(
            list(texts), return_offsets_mapping=True, split_special_tokens=not batch.is_task, verbose=False
        )
        for row, (ids, offsets) in enumerate(
            zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ):
            places_and_ids = list(enumerate(batch.input_ids[row].tolist()))
            # A task may have added or removed a BOS token, so the ids are also compared with a shift of one either way.
            matches = [
                {
                    place: offsets[place + shift]
                    for place, token in places_and_ids
                    if 0 <= place + shift < len(ids) and ids[place + shift] == token
                }
                for shift in (0, -1, 1)
            ]
            if best := max(matches, key=len):
                characters[row, list(best)] = torch.tensor(list(best.values()))
    return batch.with_target(characters, torch.stack([batch.start, batch.stop], 1))


def rows_among(chosen: Tensor, among: Tensor) -> Tensor:
    """The row indices of the `chosen` positions (n, T), in a table that has a row for each position in `among` (n, T)."""
    return (among.flatten().cumsum(0) - 1)[chosen.flatten()]


class Rows:
    """Which rows of a split's tables belong to which example.

    There is a row for each position in `chosen` (n, T), example by example. With None, each example has one row.
    """

    def __init__(self, chosen: Tensor | None, device: torch.device) -> None:
        self._counts = None if chosen is None else chosen.sum(1)
        if self._counts is not None:
            self._starts = [0, *self._counts.cumsum(0).tolist()]
            self._examples = torch.repeat_interleave(self._counts).to(device)

    def of(self, examples: slice) -> slice:
        """The rows of these examples."""
        if self._counts is None:
            return examples
        return slice(self._starts[examples.start], self._starts[examples.stop])

    def sums(self, examples: slice, values: Tensor) -> Tensor:
        """From these examples' rows (r, ...) to (n, ...)."""
        return values if self._counts is None else self._reduced(self._members(examples, values), values)

    def means(self, examples: slice, values: Tensor) -> Tensor:
        """Each example's mean over its rows, or zero if it has none."""
        if self._counts is None:
            return values
        members = self._members(examples, values)
        return self._reduced(members / members.sum(1, keepdim=True).clamp_min(1), values)

    def shares(self, examples: slice, values: Tensor) -> Tensor:
        """Each example's sum over its rows, scaled so that the mean over all examples is the mean over all rows."""
        if self._counts is None:
            return values
        return self.sums(examples, values) * self.share_of_a_row

    @property
    def share_of_a_row(self) -> float:
        """The split's number of examples over its number of rows."""
        return 1 if self._counts is None else len(self._counts) / self._starts[-1]

    def weighted(self, examples: slice, values: Tensor) -> Tensor:
        """Each row divided by the number of its example's rows."""
        if self._counts is None:
            return values
        members = self._members(examples, values)
        return values / (members.sum(1) @ members).view(-1, *[1] * (values.ndim - 1))

    def repeated(self, values: Tensor) -> Tensor:
        """Each example's value, once for each of its rows. A mean of the result weighs every position alike."""
        return values if self._counts is None else values.repeat_interleave(self._counts.to(values.device), 0)

    def present(self, examples: int) -> int:
        """How many of the split's examples have rows."""
        return examples if self._counts is None else int(self._counts.count_nonzero())

    def members(self, examples: slice, like: Tensor) -> Tensor | None:
        """(n, r): 1 where a row is that example's. None if each has one row."""
        return None if self._counts is None else self._members(examples, like)

    def _members(self, examples: slice, like: Tensor) -> Tensor:
        numbers = torch.arange(examples.start, examples.stop, device=like.device)
        return (self._examples[self.of(examples)] == numbers[:, None]).to(like.dtype)

    @staticmethod
    def _reduced(members: Tensor, values: Tensor) -> Tensor:
        # A matrix product and not `index_add`, which on a GPU sums in no fixed order, so that results would vary.
        return torch.tensordot(members, values, 1)
