"""Trying a run's last checkpoint on sentence pairs with and without BOS, since no file says how its texts began."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain

from cdtrack.domain.identity import digest
from cdtrack.domain.plan import Checkpoint, Model
from cdtrack.domain.tasks import Example, Row, Tokens
from cdtrack.study.models import questions
from cdtrack.study.tasks.reading import Reader

log = logging.getLogger(__name__)

# For each sentence, the log-probability of each token after its first. None if the model cannot be run here.
Scorer = Callable[[Sequence[Tokens]], list[list[float]] | None]

# The trial runs on the CPU of the machine that enqueues.
_MOST_WEIGHTS, _MOST_TOKENS = 1e9, 20_000
_SLOW_WEIGHTS = 5e7
_FEWEST_PAIRS, _MOST_PAIRS = 32, 256
# A difference counts as clear from this many nats a token in the loss, and this many standard errors in accuracy.
_CLEAR_LOSS, _CLEAR_Z = 0.05, 3
# Falls in accuracy, as shares of the pairs. BOS is left out only for a large one, since on a single task it can cost a
# few points even in a model that was trained with it.
_LEAST_FALL_TO_OMIT, _NEGLIGIBLE_FALL = 0.1, 0.05


@dataclass(frozen=True)
class Run:
    """A model, and the means to run its last checkpoint."""

    model: Model
    score: Scorer


@dataclass(frozen=True)
class Untried:
    reason: str


@dataclass(frozen=True)
class Trial:
    """How a run's last checkpoint scores some pairs after BOS, and alone."""

    model: str
    right_after_bos: list[bool]
    right_alone: list[bool]
    extra_loss: float  # after BOS, in nats for each token of the good sentences
    is_of_suite: bool = False

    @property
    def _net_wrong(self) -> int:
        return sum(self.right_alone) - sum(self.right_after_bos)

    @property
    def shows_harm(self) -> bool:
        """By McNemar's test. The loss must agree, since any disturbance raises an accuracy that is below chance."""
        changed = sum(a != b for a, b in zip(self.right_after_bos, self.right_alone, strict=True))
        return self.extra_loss >= _CLEAR_LOSS and self._net_wrong >= _CLEAR_Z * math.sqrt(changed) > 0

    @property
    def shows_much_harm(self) -> bool:
        """Whether the harm is enough to leave BOS out. In a suite any is, since unharmed tasks lower the mean fall."""
        is_large = self._net_wrong >= _LEAST_FALL_TO_OMIT * len(self.right_alone)
        return self.shows_harm and (is_large or self.is_of_suite)

    @property
    def shows_use(self) -> bool:
        """Whether BOS helps to predict the sentences, as it does in a run that was trained with it."""
        return self.extra_loss <= -_CLEAR_LOSS

    @property
    def shows_no_harm(self) -> bool:
        """Equal accuracies show this only if they are above chance, where there is something to lose."""
        pairs = len(self.right_alone)
        is_above_chance = 2 * sum(self.right_after_bos) - pairs >= _CLEAR_Z * math.sqrt(pairs)
        falls_little = self._net_wrong < _NEGLIGIBLE_FALL * pairs and not self.shows_harm
        return self.shows_use or (is_above_chance and falls_little)

    def __str__(self) -> str:
        pairs = len(self.right_alone)
        return (
            f"the last checkpoint of {self.model} is right on {sum(self.right_after_bos) / pairs:.0%} of {pairs} pairs "
            f"after BOS, and on {sum(self.right_alone) / pairs:.0%} without it"
        )


class Trials:
    """Makes and keeps the trials of one `[[tasks]]` table. The tasks that `split_by` makes of that table share them."""

    def __init__(self, name: str, rows_by_task: Sequence[Sequence[Row]]) -> None:
        self.name, self._rows_by_task = name, rows_by_task
        self._done: dict[tuple[str, str, str], Trial | Untried] = {}

    @cached_property
    def _sample(self) -> list[Row]:
        """The same whatever the order of the rows. It has spare ones, since not all can be read both ways."""
        rows = chain.from_iterable(self._rows_by_task)
        return sorted(rows, key=lambda row: digest(good=row.text, foil=row.foil))[: 4 * _MOST_PAIRS]

    def deciding(self, runs: Sequence[Run], tokenizer_id: str, reader: Reader) -> Trial | Untried:
        """The trial that decides for `runs[0]`. It may be that of a harmed replicate, so that all are scored alike."""
        own = self._of(runs[0], tokenizer_id, reader)
        if isinstance(own, Trial) and (own.shows_much_harm or own.shows_use):
            return own
        others = (self._of(run, tokenizer_id, reader) for run in runs[1:])
        return next((trial for trial in others if isinstance(trial, Trial) and trial.shows_much_harm), own)

    def _of(self, run: Run, tokenizer_id: str, reader: Reader) -> Trial | Untried:
        if (key := (run.model.name, run.model.checkpoints[-1].id, tokenizer_id)) not in self._done:
            self._done[key] = self._make(run, reader)
        return self._done[key]

    def _make(self, run: Run, reader: Reader) -> Trial | Untried:
        shape = run.model.shape
        vocabulary_size, block_weights, _ = shape.weights
        if (weights := shape.blocks * block_weights + vocabulary_size * shape.width) > _MOST_WEIGHTS:
            return Untried("the model is too large")
        if len(pairs := self._pairs(reader)) < _FEWEST_PAIRS:
            return Untried(f"it takes {_FEWEST_PAIRS} short pairs whose sentences have the same first token")
        if weights > _SLOW_WEIGHTS:
            log.info("Trying %s on %s, with and without BOS.", run.model.name, self.name)
        if (scores := run.score([sentence for four in pairs for sentence in four])) is None:
            return Untried("the last checkpoint cannot be run here")
        # `scores` has four entries for each pair, in the order that `_pairs` gives them.
        # A sentence's first token has no probability without BOS, so it is left out after BOS too.
        good_after_bos, bad_after_bos = ([sum(tokens[1:]) for tokens in scores[start::4]] for start in (0, 1))
        good_alone, bad_alone = ([*map(sum, scores[start::4])] for start in (2, 3))
        return Trial(
            run.model.name,
            [good > bad for good, bad in zip(good_after_bos, bad_after_bos, strict=True)],
            [good > bad for good, bad in zip(good_alone, bad_alone, strict=True)],
            (sum(good_alone) - sum(good_after_bos)) / sum(map(len, scores[2::4])),
            len(self._rows_by_task) > 1,
        )

    def _pairs(self, reader: Reader) -> list[list[Tokens]]:
        """For each row that can be read both ways: its good and its bad sentence after BOS, and then both alone."""
        after_bos, alone = (
            each.read(self._sample).masks.examples for each in (reader, replace(reader, bos=False))
        )
        pairs = [
            [*_sentences(after_bos[row]), *_sentences(alone[row])]
            for row in after_bos
            if not (after_bos[row].left_out or alone[row].left_out)
            # A sentence that spells BOS itself is read alike either way.
            and after_bos[row].input_ids[1:] == alone[row].input_ids
        ][:_MOST_PAIRS]
        totals = accumulate(sum(map(len, four)) for four in pairs)
        return [four for four, total in zip(pairs, totals, strict=True) if total <= _MOST_TOKENS]


def _sentences(example: Example) -> list[Tokens]:
    return [example.input_ids + candidate for candidate in example.all_candidates]


def runs_to_try(model: Model, models: Sequence[Model]) -> list[Run]:
    """The model and then its replicates, if they are in folders. A model on the hub is taken to have seen BOS."""
    if not model.path:
        return []
    original = model.replicate_of or model.name
    replicates = [
        other
        for other in models
        if (other.replicate_of or other.name) == original
        and other.name != model.name
        and other.shape == model.shape
        and other.path
    ]
    return [Run(each, partial(_score_files, each.checkpoints[-1])) for each in (model, *replicates)]


def _score_files(checkpoint: Checkpoint, sentences: Sequence[Tokens]) -> list[list[float]] | None:
    if checkpoint.base or not checkpoint.files:
        return None
    question = {"about": "sentences", "folder": checkpoint.location, "files": [*checkpoint.files]}
    answer = questions.ask(json.dumps(question | {"sentences": sentences}))
    return answer and answer["log_probabilities"]
