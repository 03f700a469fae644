"""A task: its rows as text, and as the token ids that one model reads."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from cdtrack.domain.catalogue import SPLITS
from cdtrack.domain.identity import digest, hashed_keys

if TYPE_CHECKING:
    from cdtrack.domain.plan import Dataset

# Why a row is left out, as the end of a sentence about it.
CAUSES = {
    "too_long": "is too long",
    "no_contrast": "has an answer whose tokens are those of its foil, or begin them",
    "unknown_token": "has a token that the tokenizer does not know",
    "merged": "has an answer or a foil that forms one token with the end of its prompt",
    "several_tokens": "has an answer or a foil of several tokens, where a masked model predicts one",
    "no_prompt": "has nothing before its first scored token, not even BOS, for a causal model to read",
    "several_runs": "has sentences that differ in more than one run of words, where a masked model has one blank",
    "other_length": "has a counterfactual with another number of tokens than its prompt",
    "leaked": "gives the model the same input as a row in an earlier split",
}


@dataclass(frozen=True)
class Row:
    """Prompt, answer and suffix make a text just as they stand: any separator is part of the last two.

    Two whole sentences are stored so too: the words that both begin with are the prompt, and those that both end
    with are the suffix.
    """

    prompt: str
    answer: str
    foil: str | None
    suffix: str = ""
    group: str | None = None
    left_out: str | None = None  # a cause that holds for any masked model
    place: str = field(default="", compare=False)  # in its file
    # Where the row has lists: all of its answers and foils, of which `answer` and `foil` are the first.
    answer_list: tuple[str, ...] | None = None
    foil_list: tuple[str, ...] | None = None
    counterfactual: str | None = None  # another prompt

    @property
    def text(self) -> str:
        return self.prompt + self.answer + self.suffix

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer_list or (self.answer,)

    @property
    def foils(self) -> tuple[str, ...]:
        return self.foil_list or (() if self.foil is None else (self.foil,))


Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Example:
    """A row as one model reads it. One that is left out has only its cause."""

    left_out: str | None = None
    input_ids: Tokens = ()  # for a causal model, those before the candidates
    target: int | None = None  # the position at which the answer's first token is predicted
    answer_id: int | None = None  # the first token of the first answer
    foil_id: int | None = None
    start: int = 0  # the target token is characters [start, stop) of the row's text
    stop: int = 0
    whole_token: bool = False  # whether answer_id is all of the answer
    # The answers and then the foils. None if those are just the single tokens `answer_id` and `foil_id`.
    candidates: tuple[Tokens, ...] | None = None
    answers: int = 1  # how many of the candidates are answers
    counterfactual: str | None = None
    counterfactual_ids: Tokens | None = None  # in place of `input_ids`

    @property
    def all_candidates(self) -> tuple[Tokens, ...]:
        return self.candidates or tuple(
            (token,) for token in (self.answer_id, self.foil_id) if token is not None
        )

    @property
    def length(self) -> int:
        """The most tokens that the model reads for it: each candidate's but the last follow `input_ids`."""
        return len(self.input_ids) + sum(len(tokens) - 1 for tokens in self.candidates or ())


@dataclass(frozen=True)
class Reading:
    """A task as one model reads it, for its masks or for its curve."""

    examples: dict[Row, Example]
    are_sentences: bool = False  # whether whole sentences are scored
    is_of_curve: bool = False  # The curve fits nothing, so no row can leak into it.

    @cached_property
    def id(self) -> str:
        """The worker gets these ids, so whatever made them is in a cell's identity through them."""
        defaults = vars(Example())
        contents = [
            (row.text, row.foil, hashed_keys("example", vars(example), defaults))
            for row, example in self.examples.items()
        ]
        flags = {name: True for name in ("are_sentences", "is_of_curve") if getattr(self, name)}
        return digest(examples=sorted(map(repr, contents)), **flags)

    @property
    def longest(self) -> int:
        return max(example.length for example in self.examples.values())

    def of_dataset(self, dataset: "Dataset") -> list[Example]:
        """An example for each passage. One that has the input of an example in an earlier split is left out.

        Rows are divided without a tokenizer, which may read two prompts alike, such as by dropping their accents.
        """
        examples = [self.examples[row] for row in dataset.rows]
        if self.is_of_curve:
            return examples
        splits = [SPLITS.index(passage.split) for passage in dataset.passages]
        earliest: dict[Hashable, int] = {}
        for example, split in zip(examples, splits, strict=True):
            earliest[self._input(example)] = min(split, earliest.get(self._input(example), split))
        return [
            example if example.left_out or earliest[self._input(example)] == split else Example("leaked")
            for example, split in zip(examples, splits, strict=True)
        ]

    def _input(self, example: Example) -> Hashable:
        """Sentences that only begin alike are no leak."""
        return (
            (example.input_ids, frozenset(example.all_candidates))
            if self.are_sentences
            else example.input_ids
        )

    def left_out(self, rows: list[Row]) -> Counter[str]:
        return Counter(cause for row in rows if (cause := self.examples[row].left_out))
