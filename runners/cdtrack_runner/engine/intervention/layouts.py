"""How a batch's tokens are laid out for the model, where that is not simply one sequence for each example."""

from functools import cached_property

import torch
from torch import Tensor

from cdtrack_runner.engine.examples import Batch


class Layout:
    """S sequences of length L for the model to read, made of a batch's tokens (n, T).

    A token may be in several, or in none.

    Its methods match those of `Batch`, but take values of the shape (S, L, d). The tables of changed and of
    measured rows are the same as the batch's.
    """

    def __init__(
        self, batch: Batch, example: Tensor, index: Tensor, is_token: Tensor, with_positions: bool
    ) -> None:
        """Sequence s is taken from the example `example[s]`.

        It holds that example's tokens `index[s]`, and is padding where `is_token[s]` is false.
        """
        self.batch, self.example, self.index, self._is_token = batch, example, index, is_token
        self.input_ids, self.attention_mask = self.spread(batch.input_ids), is_token.long()
        self.position_ids = self.spread(batch.depths()) * is_token if with_positions else None

    def spread(self, values: Tensor) -> Tensor:
        """(n, T, ...) -> (S, L, ...)"""
        return values[self.example[:, None], self.index]

    def at_changed(self, values: Tensor) -> Tensor:
        return _flat(values)[self._changed[2]]

    def at_measured(self, values: Tensor) -> Tensor:
        return _flat(values)[self._measured[2]]

    def with_changed(self, values: Tensor, rows: Tensor) -> Tensor:
        places, row_of_place, _ = self._changed
        return _flat(values).index_put((places,), rows[row_of_place]).view_as(values)

    def summed_at_changed(self, gradient: Tensor) -> Tensor:
        """Like `at_changed`, for a gradient: a token's gradient is the sum over its copies."""
        places, row_of_place, first = self._changed
        sums = gradient.new_zeros(len(first), gradient.shape[-1])
        return sums.index_put((row_of_place,), _flat(gradient)[places], accumulate=True)

    @cached_property
    def _changed(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._copies(self.batch.is_changed())

    @cached_property
    def _measured(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._copies(self.batch.is_measured())

    def _copies(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Locates the copies of the `chosen` tokens (n, T) among the S * L flattened places.

        Returns the place of each copy, the table row of each copy, and the place of each row's first copy.
        """
        places = (self.spread(chosen) & self._is_token).flatten().nonzero()[:, 0]
        row_of_place = self.spread(chosen.flatten().cumsum(0).view_as(chosen) - 1).flatten()[places]
        first = places.new_zeros(int(chosen.sum())).scatter_reduce(
            0, row_of_place, places, "amin", include_self=False
        )
        return places, row_of_place, first


# What the model can be run on.
Tokens = Batch | Layout


def plain(tokens: Tokens) -> Tokens:
    """The tokens as ordinary sequences, which any model can read.

    A tree becomes one sequence for each path from root to leaf.
    """
    if isinstance(tokens, Layout) or tokens.subtree_end is None:
        return tokens
    ends, indices = tokens.subtree_end, torch.arange(tokens.input_ids.shape[1], device=tokens.position.device)
    example, leaf = (ends == indices + 1).nonzero(as_tuple=True)
    on_path = (indices <= leaf[:, None]) & (leaf[:, None] < ends[example])
    index = (~on_path).to(torch.uint8).argsort(dim=1, stable=True)[:, : int(on_path.sum(1).max())]
    return Layout(tokens, example, index, on_path.gather(1, index), with_positions=False)


def from_token(batch: Batch, start: Tensor) -> Layout:
    """Each example's tokens from its `start` on, branches and all, as one sequence. Only a `Tail` can run those."""
    lengths = batch.attention_mask.sum(1)
    index = start[:, None] + torch.arange(int((lengths - start).max()), device=start.device)
    example, is_token = torch.arange(len(batch), device=start.device), index < lengths[:, None]
    return Layout(batch, example, index * is_token, is_token, with_positions=True)


def _flat(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])
