"""A study's tasks, read and divided once, and then tokenised and checked for each model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cdtrack.domain.catalogue import CENTRED_METHODS, COUNTERFACTUAL, LOW_RANK_METHODS, MEAN, SPLITS
from cdtrack.domain.cells import BEHAVIOUR, CONCEPTS
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.identity import digest
from cdtrack.domain.plan import Dataset, EarlierModel, Model, PlannedTask, Tokenizer
from cdtrack.domain.tasks import Reading, Row
from cdtrack.study import spec
from cdtrack.study.models.checkpoints import Warn
from cdtrack.study.tasks import bos, chats, doubts, rows, splits, summaries, vocabulary
from cdtrack.study.tasks.bos_trials import Run, Trials
from cdtrack.study.tasks.reading import Reader, Readings
from cdtrack.study.tasks.summaries import TaskSummary

_FEWEST_ROWS = {"train": 4, "calibration": 2, "test": 2}
# The curve has all rows, whatever the study's seeds. They are stored in this seed's splits.
CURVE_SEED = 0
_ADVICE = {
    "merged": "Move the end of the prompt into the answer and the foil, or check `separator`",
    "several_tokens": "Choose words that are one token, or a causal model",
    "several_runs": "Use a causal model, which scores whole sentences",
    "no_prompt": "Give each row a prompt or, for whole sentences, set `bos = true`",
    "other_length": 'Make each counterfactual as long as its prompt, or set ablation = "mean"',
    "unknown_token": "Check the model's `tokenizer`",
}


@dataclass(frozen=True)
class ReadTask:
    """A task as one model reads it."""

    readings: Readings
    ablation: str
    summary: TaskSummary
    choice_of_bos: bos.Choice


class LoadedTask:
    """A task's rows, with their splits and their token ids for each tokenizer."""

    def __init__(self, given: spec.Task, rows: list[Row], study: spec.Study, trials: Trials) -> None:
        self.spec, self.rows, self._seeds, self._trials = given, rows, study.seeds, trials
        # 0.3.0 kept sentences that begin alike in one split, and its studies keep their splits.
        self._by_sentence = bool(given.good) and not study.has_first_defaults
        self.ablation = given.ablation or (MEAN if rows[0].counterfactual is None else COUNTERFACTUAL)
        if self.ablation == COUNTERFACTUAL and rows[0].counterfactual is None:
            raise CdtrackError(
                f"The task {given.name} has no counterfactual prompts. Name their column with `counterfactual`, or remove `ablation`."
            )
        self._readings: dict[tuple[str | int | None, ...], tuple[Reader, Readings]] = {}

    @cached_property
    def planned(self) -> PlannedTask:
        given = self.spec
        datasets = {seed: self._dealt(seed) for seed in self._seeds}
        keys = given.model_dump(include={"bos", "tokens", "splits", "fit_on"})
        keys |= given.model_dump(include={"chat", "token_ids"}, exclude_defaults=True)
        if self.ablation == COUNTERFACTUAL:
            keys[COUNTERFACTUAL] = sorted((row.prompt, row.counterfactual) for row in self.rows)
        content = digest(rows=splits.content(self.rows, self._by_sentence), **keys)
        of_curve = datasets.get(CURVE_SEED) or self._dealt(CURVE_SEED)
        has_foil = self.rows[0].foil is not None
        return PlannedTask(
            given.name, content, has_foil, given.fit_on, datasets, of_curve, doubts.blind_accuracy(of_curve)
        )

    def _dealt(self, seed: int) -> Dataset:
        return splits.deal(self.rows, self.spec.splits, seed, self._by_sentence)

    def read(
        self,
        study: spec.Study,
        model: Model,
        tokenizer: Tokenizer,
        warn: Warn,
        runs: Sequence[Run],
        earlier: EarlierModel | None = None,
    ) -> ReadTask:
        """The rows as this model's token ids. Raises if too few are usable, and warns of what could mislead."""
        given, ablation, has_masks = self.spec, self.ablation, study.stages_of(model.name) != [BEHAVIOUR]
        place = f"In {given.name}, for {model.name},"
        try:
            choice = self._choose_bos(model, tokenizer, runs, earlier)
            if choice.warning:
                warn(f"In {self._trials.name}, for {model.name}, {choice.warning}")
            reader, readings = self._read(model, tokenizer, ablation, omits_bos=choice.bos == bos.OMITTED)
            if (
                given.builtin
                and not given.ablation
                and self._mostly_left_out(readings.masks) == "other_length"
            ):
                # The user did not write these prompts, and so cannot mend them.
                warn(
                    f"{place} most counterfactuals have another number of tokens than their prompts, so the ablation is the mean."
                )
                ablation = MEAN
                reader, readings = self._read(model, tokenizer, ablation)
            reading = readings.masks if has_masks else readings.curve
            self._check_rows(reading, reader)
            if has_masks:
                self._check_splits(study, model, reading)
        except CdtrackError as error:
            raise CdtrackError(f"{model.name} cannot read the task {given.name}: {error}") from None
        datasets = list(self.planned.datasets.values())
        if left_out := summaries.left_out(self.rows, reading):
            warn(
                f"{place} {summaries.describe(left_out, len(self.rows), readings.curve.left_out(self.rows))}"
            )
        for doubt in doubts.of_task(self.planned, reading, model.shape.kind) if has_masks else ():
            warn(f"{place} {doubt}")
        shown = readings if has_masks else Readings(readings.curve, readings.curve)
        summary = summaries.of_task(
            given.name,
            model.name,
            datasets[0],
            self.rows,
            shown,
            reader.vocabulary,
            ablation if has_masks else None,
        )
        return ReadTask(readings, ablation, summary, choice)

    def _choose_bos(
        self, model: Model, tokenizer: Tokenizer, runs: Sequence[Run], earlier: EarlierModel | None
    ) -> bos.Choice:
        if not (runs and self.spec.good):
            return bos.Choice()
        reader, after_bos = self._read(model, tokenizer, self.ablation)
        if not bos.is_in_question(reader):
            return bos.Choice()

        def can_omit() -> bool:
            _, readings = self._read(model, tokenizer, self.ablation, omits_bos=True)
            return not self._mostly_left_out(readings.masks)

        past = bos.Past.of(model, earlier, self.planned.content, after_bos)
        return bos.choose(self.spec.name, past, self._trials.deciding(runs, tokenizer.id, reader), can_omit)

    def _read(
        self, model: Model, tokenizer: Tokenizer, ablation: str, omits_bos: bool = False
    ) -> tuple[Reader, Readings]:
        given, kind = self.spec, model.shape.kind
        longest = min(given.tokens, model.shape.longest_input or given.tokens)
        key = tokenizer.id, tokenizer.chat_template, kind, longest, ablation, omits_bos
        if key not in self._readings:
            rendered, has_bos = None, False if omits_bos else given.bos
            if given.chat:
                prompts = {
                    prompt
                    for row in self.rows
                    for prompt in (row.prompt, row.counterfactual)
                    if prompt is not None
                }
                # A template writes its own first token.
                rendered, has_bos = chats.render(tokenizer, sorted(prompts)), bool(given.bos)
            wants_bos = bool(given.good) and kind == "causal" and has_bos is None
            of_model = vocabulary.load(tokenizer, kind, has_bos, wants_bos)
            reader = Reader(
                of_model, kind, has_bos, longest, bool(given.good), bool(given.token_ids), rendered
            )
            self._readings[key] = reader, reader.read(self.rows, ablation == COUNTERFACTUAL)
        return self._readings[key]

    def _mostly_left_out(self, reading: Reading) -> str | None:
        """The commonest cause, if most rows are left out."""
        causes = reading.left_out(self.rows)
        return causes.most_common(1)[0][0] if 2 * causes.total() > len(self.rows) else None

    def _check_rows(self, reading: Reading, reader: Reader) -> None:
        if cause := self._mostly_left_out(reading):
            advice = (
                f"The limit is {reader.longest:,} tokens"
                if cause == "too_long"
                else _ADVICE.get(cause, "Check the columns and `separator`")
            )
            left_out = summaries.left_out(self.rows, reading)
            raise CdtrackError(
                f"{summaries.describe(left_out, len(self.rows), reading.left_out(self.rows))} {advice}."
            )
        # Candidates are padded to the most, and to the longest.
        listed = [example.candidates or [()] for example in reading.examples.values()]
        per_row = reading.longest + max(map(len, listed)) * max(
            len(tokens) for candidates in listed for tokens in candidates
        )
        if (total := len(self.rows) * per_row * len(self._seeds)) > spec.MOST_TOKENS_IN_ALL:
            raise CdtrackError(
                f"rows x the longest input x seeds is {total:,} tokens; the limit is {spec.MOST_TOKENS_IN_ALL:,}. "
                "Set `tokens` to leave the longest rows out, or `max_documents`."
            )

    def _check_splits(self, study: spec.Study, model: Model, reading: Reading) -> None:
        for dataset in self.planned.datasets.values():
            sizes = {split: groups.total() for split, groups in doubts.usable(dataset, reading).items()}
            if short := [split for split in SPLITS if sizes[split] < _FEWEST_ROWS[split]]:
                raise CdtrackError(
                    f"its {short[0]} split gets {sizes[short[0]]} usable rows, and needs {_FEWEST_ROWS[short[0]]}. Rows with one "
                    f"group or one prompt stay together, and its {len(self.rows):,} rows make "
                    f"{len(splits.groups(self.rows, self._by_sentence)):,} such sets. Add rows, change `group` or `splits`, "
                    'or set stages = ["behaviour"], which needs no splits.'
                )
            # A factorisation of n activations has at most n concepts, or n - 1 if it subtracts their mean.
            most = sizes["train"] - bool(set(study.methods) & set(CENTRED_METHODS))
            at_target = "target" in study.model(model.name).positions
            needs_rank = (
                CONCEPTS in study.stages_of(model.name)
                and at_target
                and study.fitted_methods & set(LOW_RANK_METHODS)
            )
            if self.spec.fit_on == "task" and needs_rank and (model.concepts or 0) > most:
                raise CdtrackError(
                    f"`concepts` is {model.concepts}, but its {sizes['train']} train rows allow at most {most}. "
                    'Lower it, add rows, or set fit_on = "data".'
                )


def read_all(study: spec.Study, records: Iterable[Any] | None = None) -> list[LoadedTask]:
    """`records` stand in for the rows of the tasks' files. A task with `split_by` gives several."""
    tasks = []
    for given in study.tasks:
        by_name = rows.read(given, records)
        trials = Trials(given.name, [*by_name.values()])
        tasks += [
            LoadedTask(given.model_copy(update={"name": name}), own_rows, study, trials)
            for name, own_rows in by_name.items()
        ]
    if repeated := [name for name, count in Counter(task.spec.name for task in tasks).items() if count > 1]:
        raise CdtrackError(
            f"`split_by` gives a task the name {repeated[0]!r}, which another has. Rename one."
        )
    return tasks
