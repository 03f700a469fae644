"""A task's rows as a batch.

A row has a **stem**, which is the prompt, and **candidates**, which are the answers and foils that may follow it. If
a candidate has several tokens, the model must read all but its last. The stem and those tokens form a tree, which
is stored depth first, so that tokens which candidates share are stored once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cdtrack_runner.engine.examples import NO_FOIL, NO_TOKEN, Batch

Name = TypeVar("Name")
Tokens = Sequence[int]


class TaskExample(Protocol):
    input_ids: Tokens  # the stem; for a masked model, the whole input
    target: int  # the position that predicts each candidate's first token
    answer_id: int
    foil_id: int | None
    # The answers and then the foils. None if those are just the single tokens `answer_id` and `foil_id`.
    candidates: Sequence[Tokens] | None
    answers: int  # how many of the candidates are answers
    counterfactual_ids: Tokens | None  # the counterfactual's stem, which stands in for `input_ids`
    document: int
    start: int
    stop: int


class _Tree(NamedTuple):
    ids: list[int]
    subtree_end: list[int]
    predicted_at: list[list[int]]  # for each token of each candidate, the index of the token that predicts it


def batches(splits: Mapping[Name, Sequence[TaskExample]], kind: str, tokens: int = 0) -> dict[Name, Batch]:
    """A batch for each split. They all have the same optional fields, and are padded to at least `tokens` tokens."""
    listed = [row.candidates for rows in splits.values() for row in rows if row.candidates]
    # A span is a candidate of several tokens.
    has_spans = any(len(candidate) > 1 for candidates in listed for candidate in candidates)
    return {name: _batch(rows, kind, tokens, bool(listed), has_spans) for name, rows in splits.items()}


def _batch(
    rows: Sequence[TaskExample], kind: str, tokens: int, has_candidates: bool, has_spans: bool
) -> Batch:
    candidates = [_candidates(row) for row in rows]
    trees = [_tree(row, of_row) for row, of_row in zip(rows, candidates, strict=True)]
    tokens = max(tokens, *(len(tree.ids) for tree in trees))

    def padded(lists: Sequence[Tokens]) -> Tensor:
        return torch.tensor([[*values, *[0] * (tokens - len(values))] for values in lists])

    columns = [
        (
            row.target,
            row.answer_id,
            row.document,
            row.start,
            row.stop,
            NO_FOIL if row.foil_id is None else row.foil_id,
        )
        for row in rows
    ]
    attention_mask = padded([[1] * len(tree.ids) for tree in trees])
    batch = Batch(padded([tree.ids for tree in trees]), attention_mask, *torch.tensor(columns).T)
    if rows[0].counterfactual_ids:
        counterfactuals = [
            [*(row.counterfactual_ids or ()), *tree.ids[len(row.input_ids) :]]
            for row, tree in zip(rows, trees, strict=True)
        ]
        batch = replace(batch, counterfactual_ids=padded(counterfactuals))
    if not has_candidates:
        return batch
    batch = replace(
        batch,
        candidates=_padded_twice(candidates, NO_TOKEN),
        predicted_at=_padded_twice([tree.predicted_at for tree in trees], 0),
        answers=torch.tensor([row.answers for row in rows]),
    )
    if not has_spans:
        return batch
    assert kind == "causal", "A masked model has a single blank."
    indices = torch.arange(tokens)
    measured = (indices >= batch.position[:, None]) & attention_mask.bool()
    branches = any(end != len(tree.ids) for tree in trees for end in tree.subtree_end)
    return replace(
        batch,
        measured=measured,
        # The first position is left alone: its activation is far larger than the others.
        changed=measured & (indices > 0),
        subtree_end=padded([tree.subtree_end for tree in trees]) if branches else None,
    )


def _candidates(row: TaskExample) -> Sequence[Tokens]:
    return row.candidates or [[token] for token in (row.answer_id, row.foil_id) if token is not None]


def _tree(row: TaskExample, candidates: Sequence[Tokens]) -> _Tree:
    root: dict[int, Any] = {}  # a trie: each node maps a token to a child node
    nodes_of_candidate = []
    for candidate in candidates:
        nodes = [root]
        for token in candidate[:-1]:
            nodes.append(nodes[-1].setdefault(token, {}))
        nodes_of_candidate.append(nodes)

    ids, index_of, waiting = list(row.input_ids), {id(root): row.target}, [*reversed(root.items())]
    while waiting:
        token, node = waiting.pop()
        index_of[id(node)] = len(ids)
        ids.append(token)
        waiting += reversed(node.items())

    predicted_at = [[index_of[id(node)] for node in nodes] for nodes in nodes_of_candidate]
    subtree_end = [len(ids)] * len(row.input_ids) + [0] * (len(ids) - len(row.input_ids))
    for path in predicted_at:
        for index in path[1:]:
            subtree_end[index] = max(subtree_end[index], path[-1] + 1)
    return _Tree(ids, subtree_end, predicted_at)


def _padded_twice(rows: Sequence[Sequence[Tokens]], padding: int) -> Tensor:
    """(n, candidates, tokens)"""
    longest = max(len(values) for row in rows for values in row)
    tables = [
        torch.tensor([[*values, *[padding] * (longest - len(values))] for values in row]) for row in rows
    ]
    return pad_sequence(tables, batch_first=True, padding_value=padding)
