"""Whether a run's sentence pairs are scored after BOS, where the study does not say and the tokenizer adds none.

Benchmarks score them after BOS, but a run in which no text began with that token may be thrown off by it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cdtrack.domain.plan import EarlierModel, Model
from cdtrack.study.tasks.bos_trials import Trial, Untried
from cdtrack.study.tasks.reading import Reader, Readings

# The values of the column `series.bos`: BOS is left out, or it stays although it lowers the accuracy.
OMITTED, HARMFUL = "omitted", "harmful"

_TO_KEEP = "To score them after BOS, set `bos = true` under [[tasks]]."
_TO_OMIT = "If no text began with BOS in training, set `bos = false` under [[tasks]]."


class Choice(NamedTuple):
    bos: str | None = None  # the column `series.bos`
    warning: str | None = None  # the end of a sentence that begins with the task's and the model's names
    is_change: bool = False  # whether the study has scored the task after BOS until now


@dataclass(frozen=True)
class Past:
    """How the study has scored a task on this very run."""

    bos: str | None = None  # the column `series.bos`
    had_bos: bool = False
    has_deleted_checkpoints: bool = False

    @staticmethod
    def of(model: Model, earlier: EarlierModel | None, content: str, after_bos: Readings) -> "Past":
        """The task is known by its content, and so under any name."""
        if not (earlier and any(checkpoint.id in earlier.files for checkpoint in model.checkpoints)):
            return Past()
        if content in earlier.bos:
            had_bos = earlier.bos[content] != OMITTED
        else:
            # Undoing an edit must bring back the results that the edit set aside.
            had_bos = any(reading.id in earlier.dropped_readings for reading in after_bos)
        return Past(earlier.bos.get(content), had_bos, not all(c.files for c in model.checkpoints))


def is_in_question(reader: Reader) -> bool:
    """Whether this reader puts a BOS first that neither the study nor the tokenizer asks for."""
    vocabulary = reader.vocabulary
    is_default = reader.are_sentences and reader.kind == "causal" and reader.bos is None
    return is_default and not vocabulary.adds_bos and vocabulary.first is not None


def choose(task: str, past: Past, trial: Trial | Untried, can_omit: Callable[[], bool]) -> Choice:
    """`can_omit` tells whether most of the task's pairs can be scored without BOS."""
    if past.bos == OMITTED:
        return Choice(OMITTED, f"sentences are scored without BOS, as before. {_TO_KEEP}")
    if isinstance(trial, Untried):
        return Choice(
            past.bos,
            "sentences are scored after BOS, which the tokenizer does not add by itself. That can lower a run's "
            f"accuracy by much, and was not tried, since {trial.reason}. {_TO_OMIT}",
        )
    if trial.shows_no_harm:
        return Choice()
    if not trial.shows_harm:
        return Choice(past.bos, f"{trial}. That does not show whether BOS does harm, so it stays. {_TO_OMIT}")
    if not trial.shows_much_harm:
        reason = f"as in benchmarks. {_TO_OMIT}"
    elif past.had_bos and past.has_deleted_checkpoints:
        reason = f"since deleted checkpoints cannot be scored again. {_TO_OMIT}"
    elif not can_omit():
        reason = f"since most pairs of {task} differ in their first token."
    else:
        return Choice(OMITTED, f"{trial}, so sentences are scored without BOS. {_TO_KEEP}", past.had_bos)
    return Choice(HARMFUL, f"{trial}. BOS stays, {reason}")
