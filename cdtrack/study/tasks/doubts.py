"""Warnings about a task that can be measured, but whose results could mislead."""

from collections import Counter
from collections.abc import Iterator

from cdtrack.domain.catalogue import FEWEST_DOCUMENTS, SPLITS
from cdtrack.domain.plan import Dataset, PlannedTask
from cdtrack.domain.tasks import Reading, Row
from cdtrack.domain.thresholds import DEFAULTS


def usable(dataset: Dataset, reading: Reading) -> dict[str, Counter[int]]:
    """For each split, how many rows of each group are not left out."""
    group_sizes: dict[str, Counter[int]] = {split: Counter() for split in SPLITS}
    for passage, example in zip(dataset.passages, reading.of_dataset(dataset), strict=True):
        if not example.left_out:
            group_sizes[passage.split][passage.document] += 1
    return group_sizes


def of_task(task: PlannedTask, reading: Reading, kind: str) -> Iterator[str]:
    """Each warning, as the end of a sentence that begins with the task's and the model's names."""
    datasets = task.datasets.values()
    leaked = max(
        sum(example.left_out == "leaked" for example in reading.of_dataset(dataset)) for dataset in datasets
    )
    if leaked:
        yield f"{leaked:,} rows are left out, since the tokenizer reads them as it reads a row in an earlier split."
    test_groups = [usable(dataset, reading)["test"] for dataset in datasets]
    # Kish's effective number of groups: a few large ones outweigh many small ones.
    effective_groups = min(
        sizes.total() ** 2 / sum(size**2 for size in sizes.values()) for sizes in test_groups
    )
    if effective_groups < FEWEST_DOCUMENTS:
        yield (
            f"the test split weighs as {effective_groups:.1f} groups of equal size. Most intervals need "
            f"{FEWEST_DOCUMENTS}, and will be NULL. Add rows, or make the groups smaller."
        )
    if (accuracy := blind_accuracy(task.of_curve, reading) or 0) >= DEFAULTS.min_accuracy:
        yield (
            f"a guess that ignores the prompt is right on {accuracy:.0%} of the test rows, so a model can seem to have the "
            "behaviour without it. Add rows in which the usual answers are the wrong ones."
        )

    used = {row: example for row, example in reading.examples.items() if not example.left_out}
    contrasts = {(example.input_ids, example.all_candidates) for example in used.values()}
    contradicted = [
        row
        for row, example in used.items()
        if example.foil_id is not None and (example.input_ids, example.all_candidates[::-1]) in contrasts
    ]
    if contradicted:
        yield (
            f"{len(contradicted):,} rows give the model the same input as a row with answer and foil swapped, so half of them "
            f"must be wrong. See {contradicted[0].place}."
        )
    long_suffixes = sum(len(row.suffix.split()) > len(row.prompt.split()) for row in used)
    if kind == "causal" and not reading.are_sentences and 2 * long_suffixes > len(used):
        yield (
            "most rows have more words after the answer than before it, and a causal model reads none of those. "
            "If they decide the answer, give whole sentences as `good` and `bad`."
        )


def blind_accuracy(dataset: Dataset, reading: Reading | None = None) -> float | None:
    """The test accuracy of preferring the answer that was more often right in the other splits. A tie counts half.

    With a `reading`, only the rows that the model can read count. None for lists, where one candidate is often an
    answer in every row by design.
    """
    seen, tested = list[Row](), list[Row]()
    for passage, row in zip(dataset.passages, dataset.rows, strict=True):
        if reading is None or not reading.examples[row].left_out:
            (tested if passage.split == "test" else seen).append(row)
    if not (seen and tested) or any(len(row.answers + row.foils) > 2 for row in dataset.rows):
        return None
    wins = Counter(row.answer.strip() for row in seen)
    if tested[0].foil is None:
        ((commonest, _),) = wins.most_common(1)
        return sum(row.answer.strip() == commonest for row in tested) / len(tested)
    wins.subtract(foil.strip() for row in seen for foil in row.foils)
    gaps = [wins[row.answer.strip()] - wins[row.foils[0].strip()] for row in tested]
    return sum((gap > 0) + (gap == 0) / 2 for gap in gaps) / len(tested)
