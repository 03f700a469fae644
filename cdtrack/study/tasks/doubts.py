"""Ways in which a task that can be measured would still mislead."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cdtrack.domain.catalogue import FEWEST_DOCUMENTS, SPLITS
from cdtrack.domain.plan import Dataset
from cdtrack.domain.tasks import Example, Reading
from cdtrack.domain.thresholds import DEFAULTS
from cdtrack.study.tasks.contrasts import Vocabulary


def usable(dataset: Dataset, reading: Reading) -> dict[str, Counter[int]]:
    """By split: how many rows each group has left."""
    found: dict[str, Counter[int]] = {split: Counter() for split in SPLITS}
    for passage, row in zip(dataset.passages, dataset.rows, strict=True):
        if not reading.examples[row].left_out:
            found[passage.split][passage.document] += 1
    return found


def of_task(
    datasets: Sequence[Dataset], reading: Reading, vocabulary: Vocabulary, kind: str
) -> Iterator[str]:
    tested = [usable(dataset, reading)["test"] for dataset in datasets]
    like_sized = min(sizes.total() ** 2 / sum(size**2 for size in sizes.values()) for sizes in tested)
    if like_sized < FEWEST_DOCUMENTS:
        yield (
            f"the test split weighs as {like_sized:.1f} groups of equal size. Most intervals need "
            f"{FEWEST_DOCUMENTS}, and will be NULL. Add rows, or make the groups smaller."
        )
    if (score := _constant_guess(datasets[0], reading)) >= DEFAULTS.min_accuracy:
        yield (
            f"a guess that ignores the prompt is right on {score:.0%} of the test rows, so a model can seem to have the "
            "behaviour without it. Add rows in which the usual answers are the wrong ones."
        )

    used = {row: one for row, one in reading.examples.items() if not one.left_out}
    contrasts = {(one.input_ids, one.answer_id, one.foil_id) for one in used.values()}
    if opposed := [
        row for row, one in used.items() if (one.input_ids, one.foil_id, one.answer_id) in contrasts
    ]:
        yield (
            f"{len(opposed):,} rows give the model the same input as a row with answer and foil swapped, so half of them "
            f"must be wrong. See {opposed[0].place}."
        )
    if kind == "causal" and 2 * sum(len(row.suffix.split()) > len(row.prompt.split()) for row in used) > len(
        used
    ):
        yield (
            "most rows have more words after the contrast than before it, and a causal model reads none of those. "
            "If they decide the answer, the task needs a masked model."
        )
    special = [one.content for one in vocabulary.tokenizer.get_added_tokens_decoder().values() if one.special]
    texts = "\n".join(row.text for row in reading.examples)
    if spelled := [token for token in special if token in texts]:
        yield (
            f"a row spells the special token {spelled[0]}, which is read as plain text. "
            "cdtrack puts the mask token in by itself, and `bos` sets the first token."
        )


def _constant_guess(dataset: Dataset, reading: Reading) -> float:
    """The test accuracy of preferring the token that was more often right in the other splits. A tie counts half."""
    seen, tested = list[Example](), list[Example]()
    for passage, row in zip(dataset.passages, dataset.rows, strict=True):
        if not (one := reading.examples[row]).left_out:
            (tested if passage.split == "test" else seen).append(one)
    wins = Counter(one.answer_id for one in seen)
    if tested[0].foil_id is None:
        ((commonest, _),) = wins.most_common(1)
        return sum(one.answer_id == commonest for one in tested) / len(tested)
    wins.subtract(one.foil_id for one in seen)
    gaps = [wins[one.answer_id] - wins[one.foil_id] for one in tested]
    return sum((gap > 0) + (gap == 0) / 2 for gap in gaps) / len(tested)
