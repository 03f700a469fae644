"""Passages as a model reads them: token ids, a target position and a gold label."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.errors import EngineError

SPLITS = ("train", "calibration", "test")
NO_FOIL = NO_TOKEN = -1
# The names of the ablations, which say what a closed gate gives. ZERO is the paper's rule, and the other two are
# for tasks. MEAN is also the name under which a dictionary keeps the codes of the mean activation.
ZERO, MEAN, COUNTERFACTUAL = "zero", "mean", "counterfactual"
# The fewest examples that a split must still have after `held_out` has dropped its leaked ones.
_FEWEST_HELD_OUT = 2


@dataclass(frozen=True)
class Batch:
    """n examples, as tensors.

    It may be a whole split. The fields that default to None serve tasks, or all positions.
    """

    input_ids: Tensor  # (n, T), padded on the right
    attention_mask: Tensor  # (n, T)
    position: Tensor  # (n,): the target, which is the position whose prediction counts
    gold: Tensor  # (n,): the token that should be predicted there
    document: Tensor  # (n,): the number of each example's document or, in a task, of its group
    start: Tensor  # (n,): the target token is characters [start, stop) of the passage
    stop: Tensor
    foil: Tensor | None = None  # (n,): a task's wrong token; all NO_FOIL in a task without foils
    # (n, T): where the activation is replaced, and where the prediction is read. None stands for the target alone.
    changed: Tensor | None = None
    measured: Tensor | None = None
    # (n,): the index of each example's passage in its split. None if every passage gave an example.
    passage: Tensor | None = None
    # A task's answers followed by its foils: see `task_examples`. None if they are just the tokens `gold` and `foil`.
    candidates: Tensor | None = None  # (n, candidates, tokens), padded with NO_TOKEN
    predicted_at: Tensor | None = None  # like `candidates`: the position at which each token is predicted
    answers: Tensor | None = None  # (n,): how many of the candidates are answers
    # (n, T): where candidates branch, an example's tokens are a tree in depth-first order. Token i then attends to
    # token j if j <= i < subtree_end[j]. None if no example branches.
    subtree_end: Tensor | None = None
    # (n, T): `input_ids`, with the counterfactual in place of the prompt
    counterfactual_ids: Tensor | None = None

    @property
    def is_task(self) -> bool:
        return self.foil is not None

    @property
    def has_foil(self) -> bool:
        return self.foil is not None and bool(self.foil[0] != NO_FOIL)

    def __len__(self) -> int:
        return len(self.position)

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def inputs(self) -> list[tuple[int, ...]]:
        """The ids that the model reads of each example, without padding, and then those of any candidates."""
        lengths = self.attention_mask.sum(1).tolist()
        read = [ids[:length] for ids, length in zip(self.input_ids, lengths, strict=True)]
        if self.candidates is not None:
            read = [
                torch.cat([ids, tokens[tokens != NO_TOKEN]])
                for ids, tokens in zip(read, self.candidates, strict=True)
            ]
        return [tuple(ids.tolist()) for ids in read]

    def take(self, rows: slice | Tensor, device: torch.device) -> "Batch":
        """Some examples, without the padding that none of them needs."""
        longest = int(self.attention_mask[rows].sum(1).max())
        taken = {name: value[rows] for name, value in self.tensors().items()}
        return Batch(**{name: (v[:, :longest] if v.ndim == 2 else v).to(device) for name, v in taken.items()})

    def counterfactual(self) -> "Batch":
        assert self.counterfactual_ids is not None
        return replace(self, input_ids=self.counterfactual_ids, counterfactual_ids=None)

    def at_target_alone(self) -> "Batch":
        """Changed and measured only at the target, and without the tokens of candidates."""
        batch = replace(
            self, changed=None, measured=None, candidates=None, predicted_at=None, subtree_end=None
        )
        if self.candidates is None or self.measured is None:
            return batch
        return replace(
            batch,
            attention_mask=self.with_target(self.attention_mask * ~self.measured, self.position.new_ones(())),
        )

    def all_candidates(self) -> tuple[Tensor, Tensor, Tensor]:
        """A task's `candidates`, `predicted_at` and `answers`.

        If those are None, they are made from `gold` and `foil`.
        """
        if self.candidates is not None and self.predicted_at is not None and self.answers is not None:
            return self.candidates, self.predicted_at, self.answers
        assert self.foil is not None
        candidates = torch.stack([self.gold, self.foil], 1)[..., None]
        return candidates, self.position[:, None, None].expand_as(candidates), torch.ones_like(self.gold)

    def depths(self) -> Tensor:
        """(n, T): each token's position id. In a tree, that is its distance from the root and not its index."""
        indices = torch.arange(self.input_ids.shape[1], device=self.position.device).expand_as(self.input_ids)
        if self.subtree_end is None:
            return indices * self.attention_mask
        ended = indices.new_zeros(len(self), indices.shape[1] + 1).scatter_add(
            1, self.subtree_end, self.attention_mask
        )
        return (indices - ended.cumsum(1)[:, :-1]) * self.attention_mask

    def is_changed(self) -> Tensor:
        return self._or_target(self.changed)

    def is_measured(self) -> Tensor:
        return self._or_target(self.measured)

    def _or_target(self, chosen: Tensor | None) -> Tensor:
        indices = torch.arange(self.input_ids.shape[1], device=self.position.device)
        return indices == self.position[:, None] if chosen is None else chosen

    def at_target(self, values: Tensor) -> Tensor:
        """(n, T, ...) -> (n, ...)"""
        return values[torch.arange(len(self), device=values.device), self.position]

    def with_target(self, values: Tensor, new: Tensor) -> Tensor:
        """`values` (n, T, d), with `new` (n, d) at each target position."""
        return values.index_put((torch.arange(len(self), device=values.device), self.position), new)

    def at_changed(self, values: Tensor) -> Tensor:
        """(n, T, d) -> a row for each changed position, example by example."""
        return self._by_token(values)[self._changed_at]

    def with_changed(self, values: Tensor, rows: Tensor) -> Tensor:
        """`values` (n, T, d), with `rows` (changed rows, d) at the changed positions."""
        return self._by_token(values).index_put(self._changed_at, rows).view_as(values)

    # A `Layout` sums a gradient over each token's copies. In a `Batch` each token appears once.
    summed_at_changed = at_changed

    def at_measured(self, values: Tensor) -> Tensor:
        return values[self._measured_at]

    @cached_property
    def labels(self) -> Tensor:
        """The gold label at each measured position. Where candidates branch, it is the first candidate's token."""
        if self.measured is None:
            return self.gold
        if self.candidates is not None and self.predicted_at is not None:
            tokens = self.candidates.flatten(1)
            order = (
                torch.arange(tokens.shape[1], device=tokens.device)
                .expand_as(tokens)
                .masked_fill(tokens == NO_TOKEN, tokens.shape[1] - 1)
            )
            first = torch.full_like(self.input_ids, tokens.shape[1] - 1)
            return self.at_measured(
                tokens.gather(1, first.scatter_reduce(1, self.predicted_at.flatten(1), order, "amin"))
            )
        return self.at_measured(self.with_target(self.input_ids.roll(-1, 1), self.gold))

    def _by_token(self, values: Tensor) -> Tensor:
        """Reshapes to (n, T, d). OPT's MLP gives its output flattened to (n * T, d)."""
        return values.reshape(*self.input_ids.shape, -1)

    @cached_property
    def _changed_at(self) -> tuple[Tensor, ...]:
        return self._indices(self.changed)

    @cached_property
    def _measured_at(self) -> tuple[Tensor, ...]:
        return self._indices(self.measured)

    def _indices(self, chosen: Tensor | None) -> tuple[Tensor, ...]:
        if chosen is None:
            return torch.arange(len(self), device=self.position.device), self.position
        return chosen.nonzero(as_tuple=True)

    def repeated(self, times: int) -> "Batch":
        return Batch(**{name: value.repeat_interleave(times, 0) for name, value in self.tensors().items()})


Examples = Mapping[str, Batch]  # by split


def counterfactual_of(split: str) -> str:
    """The name under which a split's counterfactual prompts are kept, as a split of their own."""
    return f"{COUNTERFACTUAL}.{split}"


def pack(examples: Examples) -> dict[str, Tensor]:
    return {f"{split}.{name}": v for split, batch in examples.items() for name, v in batch.tensors().items()}


def unpack(tensors: Mapping[str, Tensor]) -> Examples:
    def of(split: str) -> Batch:
        keys = {field.name: f"{split}.{field.name}" for field in fields(Batch)}
        return Batch(**{name: tensors[key] for name, key in keys.items() if key in tensors})

    return {split: of(split) for split in SPLITS}


def held_out(examples: Examples) -> Examples:
    """Leaves out each leaked example: one whose input ids are also those of an example in an earlier split.

    Passages that differ can still give equal ids, such as two that differ only after the last token that is read.
    Train is never changed, and neither is a split without leaks.
    """
    earlier: set[tuple[int, ...]] = set()
    kept = {}
    for split in SPLITS:
        batch, inputs = examples[split], examples[split].inputs()
        rows = [row for row, ids in enumerate(inputs) if ids not in earlier]
        earlier.update(inputs)
        if len(rows) < len(batch):
            if len(rows) < _FEWEST_HELD_OUT:
                raise EngineError(
                    f"{len(batch) - len(rows)} of the {len(batch)} {split} examples have the very token ids of an example "
                    "in an earlier split, so too few are held out. Raise data.tokens, or use more varied text."
                )
            if batch.passage is None:
                batch = replace(batch, passage=torch.arange(len(batch)))
            batch = Batch(**{name: value[rows] for name, value in batch.tensors().items()})
        kept[split] = batch
    return kept


def tokenize(
    tokenizer: Any, texts: Sequence[str], documents: Sequence[int], kind: str, tokens: int, seed: int
) -> Batch:
    """Makes one example of each passage. A passage with no token to predict, such as a single token, is left out.

    For a masked model, a random token is masked. For a causal model, the passage is cut just before its label,
    which `_label_place` chooses. `tokens` is the most that the model reads.
    """
    if kind == "masked" and tokenizer.mask_token_id is None:
        raise EngineError(
            "The tokenizer has no mask token. Set `tokenizer` to the one that the model was trained with."
        )
    tokenizer.truncation_side = "right"
    encoded = tokenizer(
        list(texts),
        truncation=kind == "masked",
        max_length=tokens if kind == "masked" else None,
        padding=False,
        return_special_tokens_mask=True,
        return_offsets_mapping=tokenizer.is_fast,
        # A passage that spells "[MASK]" is still plain text.
        split_special_tokens=True,
        verbose=False,
    )
    _require_known_tokens(encoded["input_ids"], encoded["special_tokens_mask"], tokenizer.unk_token_id)

    input_ids = torch.full((len(texts), tokens), tokenizer.pad_token_id or 0)
    attention_mask = torch.zeros_like(input_ids)
    position, gold, spans, kept = [], [], [], []
    for row, (text, ids, added) in enumerate(
        zip(texts, encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
    ):
        text_places = [place for place, is_added in enumerate(added) if not is_added]
        if len(text_places) < (1 if kind == "masked" else 2):
            continue
        kept.append(row)
        # Seeded by the passage's text, so that an example does not depend on which other passages there are.
        draw = random.Random(f"{seed}:{text}").random()
        if kind == "masked":
            known = [place for place in text_places if ids[place] != tokenizer.unk_token_id] or text_places
            target = known[int(draw * len(known))]
            label, ids[target] = ids[target], tokenizer.mask_token_id
        else:
            cut = _label_place(text_places, tokens, draw)
            ids, target, label = ids[:cut], cut - 1, ids[cut]
        input_ids[row, : len(ids)] = torch.tensor(ids)
        attention_mask[row, : len(ids)] = 1
        position.append(target)
        gold.append(label)
        # Only fast tokenizers report which characters a token covers.
        spans.append(encoded["offset_mapping"][row][target] if tokenizer.is_fast else (0, 0))
    if 2 * len(kept) <= len(texts):
        short = texts[min(set(range(len(texts))) - set(kept))]
        raise EngineError(
            f"The tokenizer finds too few tokens in most passages, such as {short[:60]!r}. Check `tokenizer` and the text."
        )
    start, stop = torch.tensor(spans).T
    return Batch(
        input_ids[kept],
        attention_mask[kept],
        torch.tensor(position),
        torch.tensor(gold),
        torch.tensor(documents)[kept],
        start,
        stop,
        passage=torch.tensor(kept) if len(kept) < len(texts) else None,
    )


def token_texts(tokenizer: Any, ids: Sequence[int] | None = None) -> list[str]:
    """The text of each token, by default of the whole vocabulary.

    Some decoders drop the space before a text's first word. So each token is decoded twice in a row, and its text
    is what the second copy adds.
    """
    ids = range(len(tokenizer)) if ids is None else ids
    once, twice = (
        tokenizer.batch_decode([[token] * n for token in ids], clean_up_tokenization_spaces=False)
        for n in (1, 2)
    )
    names = tokenizer.convert_ids_to_tokens(list(ids))
    return [
        # A token that holds only some bytes of a character has no text, and is shown by its name in the vocabulary.
        (str(name) if "\ufffd" in doubled else doubled.removeprefix(single)).replace("\0", "\\0")
        for name, single, doubled in zip(names, once, twice, strict=True)
    ]


def _label_place(text_places: list[int], tokens: int, draw: float) -> int:
    """The index of a causal model's label: just after the first `tokens` tokens, if the passage is that long.

    `text_places` are the indices of the tokens that are not special, and `draw` is uniform in [0, 1).
    """
    if text_places[-1] >= tokens:
        return tokens
    # A shorter passage's label is drawn from its second half. Its last token would nearly always be a full stop.
    second_half = text_places[len(text_places) // 2 :]
    return second_half[int(draw * len(second_half))]


def _require_known_tokens(ids: list[list[int]], added: list[list[int]], unknown: int | None) -> None:
    text_ids = [
        i
        for row, flags in zip(ids, added, strict=True)
        for i, flag in zip(row, flags, strict=True)
        if not flag
    ]
    if 2 * sum(token != unknown for token in text_ids) <= len(text_ids):
        raise EngineError(
            "The tokenizer does not know most of the text. Set `tokenizer` to the one that the model was "
            "trained with, and use text in the model's language."
        )
