"""A model's series, and the cells of its grid."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

from cdtrack.domain.catalogue import TRANSFER
from cdtrack.domain.cells import BEHAVIOUR, CIRCUIT, CONCEPTS
from cdtrack.domain.plan import (
    Axes,
    Budget,
    Checkpoint,
    Condition,
    Dataset,
    EarlierBudget,
    EarlierModel,
    Input,
    Model,
    PlannedCell,
    PlannedSeries,
    PlannedTask,
    Sample,
    Tokenizer,
)
from cdtrack.domain.retracted import RetractedInputs
from cdtrack.study import sizes
from cdtrack.study.dictionaries.plan import Methods
from cdtrack.study.models.checkpoints import Warn
from cdtrack.study.series_cells import SeriesCells
from cdtrack.study.spec import Study
from cdtrack.study.tasks import doubts
from cdtrack.study.tasks.bos_trials import Run
from cdtrack.study.tasks.plan import CURVE_SEED, LoadedTask, ReadTask
from cdtrack.study.tasks.summaries import TaskSummary


def choose_tokenizer(model: Model, earlier: EarlierModel | None, warn: Warn) -> Tokenizer:
    """Checkpoints may differ in their tokenizer's files. The study stays with the one that it has."""
    tokenizer = next(
        (t for t in model.tokenizers if earlier and t.id == earlier.tokenizer_id), model.tokenizers[0]
    )
    if earlier and earlier.origin == model.origin and earlier.tokenizer_id != tokenizer.id:
        warn(f"{model.name} has other tokenizer files than before, so its cells are other cells.")
    return tokenizer


@dataclass(frozen=True)
class ModelPlan:
    """What a model's series have in common."""

    study: Study
    model: Model
    tokenizer: Tokenizer
    earlier: EarlierModel | None
    former_budgets: Sequence[EarlierBudget]  # of the results that the study has set aside
    methods: Methods
    retracted: RetractedInputs = field(default_factory=RetractedInputs)
    runs: Sequence[Run] = ()  # to try with and without BOS: the model, and then its replicates

    def series(
        self, sample: Sample, tasks: Sequence[LoadedTask], warn: Warn
    ) -> tuple[list[PlannedSeries], list[TaskSummary]]:
        """A task's curve and circuits, and the series of concepts that some method serves.

        Where a search chooses a task's sites, one series at the usual site is their pattern, and is marked `is_searched`.
        """
        name, summaries = self.model.name, []
        conditions, stages = self.study.model(name).conditions, self.study.stages_of(name)
        series = [
            self._sized(self.text_series(Axes(condition, self._dtype), sample), sample.datasets)
            for condition in conditions()
            if None in self.study.measured
        ]
        # The tasks of a suite share some warnings.
        warn_once = cache(warn)
        for task in tasks:
            read = task.read(self.study, self.model, self.tokenizer, warn_once, self.runs, self.earlier)
            planned, of_task = task.planned, []
            if BEHAVIOUR in stages:
                of_task.append(
                    self._sized(self._curve_series(planned, read), {CURVE_SEED: planned.of_curve}, len(tasks))
                )
            if CIRCUIT in stages:
                of_task.append(self._sized(self._circuit_series(planned, read), planned.datasets))
            of_task += [
                self._sized(
                    self.task_series(Axes(condition, self._dtype), planned, read, sample), planned.datasets
                )
                for condition in conditions(task.spec.name)
                if CONCEPTS in stages
            ]
            choice = read.choice_of_bos
            series += [replace(each, bos=choice.bos, is_rescored=choice.is_change) for each in of_task]
            summaries.append(read.summary)
        return [planned for planned in series if planned.methods or planned.kind != CONCEPTS], summaries

    def _sized(self, series: PlannedSeries, datasets: Mapping[int, Dataset], tasks: int = 1) -> PlannedSeries:
        return replace(series, sizes=sizes.of_series(self.study, series, datasets, tasks))

    def _curve_series(self, task: PlannedTask, read: ReadTask) -> PlannedSeries:
        reading = read.readings.curve
        given = replace(
            self._inputs({CURVE_SEED: task.of_curve}, reading.longest)[CURVE_SEED],
            reading=reading.id,
            scores_sentences=reading.are_sentences,
        )
        axes = Axes(Condition.of_curve(task.name), self._dtype)
        return PlannedSeries(
            self.model, self.tokenizer, {CURVE_SEED: given}, None, {}, axes, reading=reading, kind=BEHAVIOUR
        )

    def _circuit_series(self, task: PlannedTask, read: ReadTask) -> PlannedSeries:
        """On the splits of the study's first seed."""
        reading, seed = read.readings.masks, self.study.seeds[0]
        given = replace(
            self._inputs(task.datasets, reading.longest)[seed],
            reading=reading.id,
            ablation=read.ablation,
            scores_sentences=reading.are_sentences,
        )
        inputs, axes = (
            {seed: self.retracted.to_measure(given)},
            Axes(Condition.of_circuits(task.name), self._dtype),
        )
        settings = self.study.mask.model_dump(include={"steps", "batch_size", "learning_rate"})
        return PlannedSeries(
            self.model, self.tokenizer, inputs, None, settings, axes, reading=reading, kind=CIRCUIT
        )

    @property
    def _dtype(self) -> str:
        return self.study.model(self.model.name).dtype

    def text_series(self, axes: Axes, sample: Sample) -> PlannedSeries:
        inputs = self._text_inputs(sample, self.retracted.to_measure)
        return self._series(axes, inputs, self._budget(inputs, axes.condition))

    def task_series(self, axes: Axes, task: PlannedTask, read: ReadTask, sample: Sample) -> PlannedSeries:
        reading = read.readings.masks
        on_text = self._text_inputs(sample, self.retracted.to_fit_on) if task.fit_on == "data" else {}
        inputs = {
            seed: self.retracted.to_measure(
                replace(
                    given,
                    reading=reading.id,
                    ablation=read.ablation,
                    scores_sentences=reading.are_sentences,
                    fit_input_id=on_text[seed].id if on_text else None,
                )
            )
            for seed, given in self._inputs(task.datasets, reading.longest).items()
        }
        if on_text:
            budget = self._budget(on_text, replace(axes.condition, task=None))
        else:
            budget = self._budget(inputs, axes.condition)
        return replace(
            self._series(axes, inputs, budget),
            reading=reading,
            fit_inputs=tuple(on_text.values()),
            is_searched=self.study.searches_sites(self.model.name),
            train_rows=min(
                doubts.usable(dataset, reading)["train"].total() for dataset in task.datasets.values()
            ),
        )

    def _text_inputs(self, sample: Sample, corrected: Callable[[Input], Input]) -> dict[int, Input]:
        assert self.study.data
        inputs = self._inputs(sample.datasets, self.study.data.tokens)
        return {seed: corrected(given) for seed, given in inputs.items()}

    def _inputs(self, datasets: Mapping[int, Dataset], tokens: int) -> dict[int, Input]:
        kind, generation = self.model.shape.kind, self.study.generation
        return {
            seed: Input(dataset.id, self.tokenizer.id, kind, tokens, seed, generation, dtype=self._dtype)
            for seed, dataset in datasets.items()
        }

    def _series(self, axes: Axes, inputs: dict[int, Input], budget: Budget) -> PlannedSeries:
        return PlannedSeries(
            self.model,
            self.tokenizer,
            inputs,
            budget,
            self.study.mask_settings | axes.settings,
            axes,
            methods=self.methods.of_series(self.model, axes.condition, budget),
        )

    def _budget(self, inputs: Mapping[int, Input], condition: Condition) -> Budget:
        model, first = self.model, inputs[self.study.seeds[0]]
        if model.concepts:
            return Budget(k=condition.k or model.concepts)
        # Under another name too: a task may be renamed, and one that is fitted on the text holds the text's budget.
        budgets = self.earlier.budgets if self.earlier else {}
        for other in sorted(budgets, key=lambda other: other != condition):
            pinned = budgets[other].input
            is_ours = other == condition or (
                pinned and (not pinned.reading or pinned.dataset_id == first.dataset_id)
            )
            if (
                is_ours
                and replace(other, task=condition.task) == condition
                and self._keeps(budgets[other], first)
            ):
                return budgets[other].budget
        # A change that is undone brings back the results that it set aside, and those need the K that they had.
        input_ids, checkpoint_ids = {given.id for given in inputs.values()}, {c.id for c in model.checkpoints}
        for former in self.former_budgets:
            budget = former.budget
            is_here = budget.place == condition.place
            if is_here and budget.input_id in input_ids and budget.checkpoint_id in checkpoint_ids:
                return budget
        last = next(checkpoint for checkpoint in reversed(model.checkpoints) if checkpoint.files)
        return Budget(first.id, last.id, model.layers_at(condition.site), **condition.place)

    def _keeps(self, before: EarlierBudget, first: Input) -> bool:
        """K survives a change of grid, but not a change of model, tokenizer or generation."""
        model, earlier, pinned = self.model, self.earlier, before.input
        if earlier is None or pinned is None or pinned.id in self.retracted.wrong:
            return False
        if (
            replace(pinned, dataset_id=first.dataset_id, seed=first.seed, correction=first.correction)
            != first
        ):
            return False
        if any(c.id == before.budget.checkpoint_id and c.files for c in model.checkpoints):
            return True
        # The pinned checkpoint has left the grid or was deleted, so it may no longer be there to be measured.
        now = {checkpoint.id for checkpoint in model.checkpoints}
        same_repository = model.repo is not None and model.repo == earlier.origin
        return before.is_known and (same_repository or any(old.id in now for old in earlier.checkpoints))


def cells(study: Study, planned: PlannedSeries) -> Iterator[PlannedCell]:
    """At all of the model's checkpoints."""
    if planned.kind == CONCEPTS:
        return _concept_cells(study, planned)
    [series] = _by_seed(planned)
    return (
        series.of_whole_model(planned.kind, rank) for rank in reversed(range(len(planned.model.checkpoints)))
    )


def _by_seed(planned: PlannedSeries) -> list[SeriesCells]:
    model = planned.model
    return [
        SeriesCells(model.name, model.checkpoints, planned.axes, planned.settings, given.id, seed)
        for seed, given in planned.inputs.items()
    ]


def _concept_cells(study: Study, planned: PlannedSeries) -> Iterator[PlannedCell]:
    """In the order that repeats the least work.

    The last checkpoint is first, since it gives K. Transfer is last, since it needs every dictionary.
    """
    model, ranks = planned.model, range(len(planned.model.checkpoints))
    wanted = study.objectives_of(planned.axes.condition.task)
    own = [objective for objective in wanted if objective != TRANSFER]
    stages: list[tuple[list[tuple[int, Checkpoint | None]], list[str]]] = [
        ([(rank, None)], own) for rank in reversed(ranks)
    ]
    if TRANSFER in wanted:
        controls = [(ranks[-1], untrained) for untrained in model.untrained if len(ranks) > 1]
        stages.append(([*((rank, None) for rank in ranks), *controls], [TRANSFER]))
    layers = model.layers_at(planned.axes.condition.site)
    at_layer = {layer: [method for method in planned.methods if method.layer == layer] for layer in layers}
    for (sources, objectives), series in product(stages, _by_seed(planned)):
        for (layer_rank, layer), objective, (rank, untrained) in product(
            enumerate(layers), objectives, sources
        ):
            for method, penalty in product(at_layer[layer], study.penalties):
                if cell := series.of_concepts(rank, method, layer_rank, objective, penalty, untrained):
                    yield cell
