"""Whether a run's sentence pairs are scored after BOS, where the study does not say and the tokenizer adds none.

Benchmarks score them after BOS, but a run in which no text began with that token may be thrown off by it.
"""

from collections.abc import Callable
from typing import NamedTuple

from cdtrack.domain.plan import EarlierModel, Model
from cdtrack.study.tasks.bos_trials import Trial
from cdtrack.study.tasks.reading import Reader

# The values of the column `series.bos`: BOS is left out, or it stays although it lowers the accuracy.
OMITTED, HARMFUL = "omitted", "harmful"

_TO_KEEP = "To score them after BOS, set `bos = true` under [[tasks]]."
_TO_OMIT = "If no text began with BOS in training, set `bos = false` under [[tasks]]."


class Choice(NamedTuple):
    bos: str | None = None  # the column `series.bos`
    warning: str | None = None  # the end of a sentence that begins with the task's and the model's names


def is_in_question(reader: Reader) -> bool:
    """Whether this reader puts a BOS first that neither the study nor the tokenizer asks for."""
    vocabulary = reader.vocabulary
    is_default = reader.are_sentences and reader.kind == "causal" and reader.bos is None
    return is_default and not vocabulary.adds_bos and vocabulary.first is not None


def choose(
    task: str, model: Model, earlier: EarlierModel | None, trial: Trial | None, can_omit: Callable[[], bool]
) -> Choice:
    """`can_omit` tells whether most of the task's pairs can be scored without BOS."""
    is_same_run = earlier and any(checkpoint.id in earlier.files for checkpoint in model.checkpoints)
    before = earlier.bos if earlier and is_same_run else {}
    if trial and trial.shows_much_harm:
        if before.get(task, OMITTED) != OMITTED and not all(c.files for c in model.checkpoints):
            return Choice(
                HARMFUL, f"{trial}. BOS stays, since deleted checkpoints cannot be scored again. {_TO_OMIT}"
            )
        if not can_omit():
            return Choice(
                HARMFUL, f"{trial}. BOS stays in {task}, most of whose pairs differ in their first token."
            )
        return Choice(OMITTED, f"{trial}, so sentences are scored without BOS. {_TO_KEEP}")
    if before.get(task) == OMITTED:
        return Choice(OMITTED, f"sentences are scored without BOS, as before. {_TO_KEEP}")
    if trial is None:
        return Choice(
            before.get(task),
            "sentences are scored after BOS, which the tokenizer does not add by itself. That can lower a run's "
            f"accuracy by much, and could not be tried here. {_TO_OMIT}",
        )
    return (
        Choice(HARMFUL, f"{trial}. BOS stays, as in benchmarks. {_TO_OMIT}") if trial.shows_harm else Choice()
    )
