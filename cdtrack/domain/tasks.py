"""A task: its rows as text, and as the token ids that one model reads."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from cdtrack.domain.identity import digest

# Why a row is left out, as the end of a sentence about it.
CAUSES = {
    "too_long": "is too long",
    "no_contrast": "has no pair of tokens that differ",
    "unknown_token": "has a token that the tokenizer does not know",
    "several_tokens": "has an answer or a foil of several tokens, where a masked model predicts one",
    "no_prompt": "has no text before the contrast for a causal model to read",
    "several_runs": "has sentences that differ in more than one run of words",
}


@dataclass(frozen=True)
class Row:
    """Prompt, answer and suffix make a text just as they stand: any separator is part of the last two."""

    prompt: str
    answer: str
    foil: str | None
    suffix: str = ""
    group: str | None = None
    left_out: str | None = None  # a cause that holds for any tokenizer
    place: str = field(default="", compare=False)  # in its file

    @property
    def text(self) -> str:
        return self.prompt + self.answer + self.suffix


@dataclass(frozen=True)
class Example:
    """A row as one model reads it. One that is left out has only its cause."""

    left_out: str | None = None
    input_ids: tuple[int, ...] = ()
    target: int | None = None  # the position at which the answer is predicted
    answer_id: int | None = None
    foil_id: int | None = None
    start: int = 0  # the target token is characters [start, stop) of the row's text
    stop: int = 0
    whole_token: bool = False  # whether answer_id is all of the answer


@dataclass(frozen=True)
class Reading:
    """A task as one model reads it."""

    examples: dict[Row, Example]

    @cached_property
    def id(self) -> str:
        """The worker gets these ids, so whatever made them is in a cell's identity through them."""
        held = [(row.text, row.foil, vars(one)) for row, one in self.examples.items()]
        return digest(examples=sorted(map(repr, held)))

    @property
    def longest(self) -> int:
        return max(len(one.input_ids) for one in self.examples.values())

    def left_out(self, rows: list[Row]) -> Counter[str]:
        return Counter(cause for row in rows if (cause := self.examples[row].left_out))
