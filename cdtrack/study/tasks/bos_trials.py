"""Trying a run's last checkpoint on sentence pairs with and without BOS, since no file says how its texts began."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from cdtrack.domain.identity import digest
from cdtrack.domain.plan import Model
from cdtrack.domain.tasks import Example, Row, Tokens
from cdtrack.study.models import questions
from cdtrack.study.tasks.reading import Reader

log = logging.getLogger(__name__)

# For each sentence, the log-probability of each token after its first. None if the model cannot be run here.
Scorer = Callable[[Sequence[Tokens]], list[list[float]] | None]

# The trial runs on the CPU of the machine that enqueues.
_MOST_WEIGHTS, _MOST_TOKENS = 1e9, 12_000
_SLOW_WEIGHTS = 5e7
_FEWEST_PAIRS, _MOST_PAIRS = 32, 256
# BOS does harm if it costs the good sentences this many nats a token, and the accuracy this many standard errors.
_LEAST_LOSS, _LEAST_Z = 0.05, 3
# Models that did see BOS can lose a few points of accuracy by it too, and should keep the benchmarks' score.
_LEAST_FALL_TO_OMIT = 0.1


@dataclass(frozen=True)
class Trial:
    """How one checkpoint scores some pairs after BOS, and alone."""

    right_after_bos: list[bool]
    right_alone: list[bool]
    extra_loss: float  # after BOS, in nats for each token of the good sentences

    @property
    def _net_wrong(self) -> int:
        return sum(self.right_alone) - sum(self.right_after_bos)

    @property
    def shows_harm(self) -> bool:
        """By McNemar's test. The loss must agree, since any disturbance raises an accuracy that is below chance."""
        changed = sum(a != b for a, b in zip(self.right_after_bos, self.right_alone, strict=True))
        return self.extra_loss >= _LEAST_LOSS and self._net_wrong >= _LEAST_Z * math.sqrt(changed) > 0

    @property
    def shows_much_harm(self) -> bool:
        return self.shows_harm and self._net_wrong >= _LEAST_FALL_TO_OMIT * len(self.right_alone)

    def __str__(self) -> str:
        pairs = len(self.right_alone)
        return (
            f"the last checkpoint is right on {sum(self.right_after_bos) / pairs:.0%} of {pairs} pairs after BOS, "
            f"and on {sum(self.right_alone) / pairs:.0%} without it"
        )


class Trials:
    """Of one `[[tasks]]` table. The tasks that `split_by` makes of it share a trial, and so its outcome."""

    def __init__(self, name: str, rows: Sequence[Row]) -> None:
        self.name, self._rows = name, rows
        self._done: dict[tuple[str, str], Trial | None] = {}

    @cached_property
    def _sample(self) -> list[Row]:
        """The same whatever the order of the rows. It has spare ones, since not all can be read both ways."""
        return sorted(self._rows, key=lambda row: digest(good=row.text, foil=row.foil))[: 4 * _MOST_PAIRS]

    def of(self, model: Model, tokenizer_id: str, reader: Reader, score: Scorer) -> Trial | None:
        """None if the trial cannot be made. `reader` puts BOS first."""
        if (key := (model.checkpoints[-1].id, tokenizer_id)) not in self._done:
            self._done[key] = self._make(model, reader, score)
        return self._done[key]

    def _make(self, model: Model, reader: Reader, score: Scorer) -> Trial | None:
        vocabulary_size, block_weights, _ = model.shape.weights
        weights = model.shape.blocks * block_weights + vocabulary_size * model.shape.width
        if weights > _MOST_WEIGHTS or len(pairs := self._pairs(reader)) < _FEWEST_PAIRS:
            return None
        if weights > _SLOW_WEIGHTS:
            log.info("Trying %s on %s, with and without BOS.", model.name, self.name)
        if (scores := score([sentence for four in pairs for sentence in four])) is None:
            return None
        # A sentence's first token has no probability without BOS, so it is left out after BOS too.
        good_after_bos, bad_after_bos = ([sum(tokens[1:]) for tokens in scores[start::4]] for start in (0, 1))
        good_alone, bad_alone = ([*map(sum, scores[start::4])] for start in (2, 3))
        return Trial(
            [good > bad for good, bad in zip(good_after_bos, bad_after_bos, strict=True)],
            [good > bad for good, bad in zip(good_alone, bad_alone, strict=True)],
            (sum(good_alone) - sum(good_after_bos)) / sum(map(len, scores[2::4])),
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


def scorer_of_files(model: Model) -> Scorer | None:
    """Runs the last checkpoint of a run in a folder. None for a model on the hub, which is taken to have seen BOS."""
    last = model.checkpoints[-1]

    def score(sentences: Sequence[Tokens]) -> list[list[float]] | None:
        if last.base or not last.files:
            return None
        question = {"about": "sentences", "folder": last.location, "files": [*last.files]}
        answer = questions.ask(json.dumps(question | {"sentences": sentences}))
        return answer and answer["log_probabilities"]

    return score if model.path else None
