"""The sizes of a series that its time and memory go by."""

import statistics
from collections import Counter
from collections.abc import Mapping

from cdtrack.domain import methods
from cdtrack.domain.catalogue import ALL, COUNTERFACTUAL, TOPK, ZERO
from cdtrack.domain.cost import Sizes
from cdtrack.domain.plan import Dataset, PlannedMethod, PlannedSeries
from cdtrack.study.spec import Study

# No tokenizer is at hand for plain text.
_CHARACTERS_PER_TOKEN = 4


def of_series(study: Study, series: PlannedSeries, datasets: Mapping[int, Dataset], tasks: int = 1) -> Sizes:
    shape, condition, seed = series.model.shape, series.axes.condition, next(iter(series.inputs))
    passages = datasets[seed].passages
    scored = 1.0
    if series.reading:
        examples = [example for example in series.reading.examples.values() if not example.left_out]
        lengths = [example.length for example in examples]
        scored += statistics.mean(example.length - len(example.input_ids) for example in examples)
    else:
        lengths = [len(passage.text) // _CHARACTERS_PER_TOKEN + 1 for passage in passages]
    counts = Counter(passage.split for passage in passages)

    def of_method(method: PlannedMethod) -> tuple[int, int | None]:
        kind = methods.capability(next(iter(method.ids.values())))
        # A K that is still to be measured is mostly at its lower bound.
        return method.budget.k or max(2, shape.width // 8), {TOPK: study.topk.tokens, methods.SAVED: 0}.get(
            kind
        )

    return Sizes(
        shape.kind,
        shape.blocks,
        shape.width,
        *shape.weights,
        condition.site,
        condition.positions == ALL,
        bool(condition.task),
        bool(condition.task) or study.effects,
        # A batch is as long as its longest example.
        min(
            series.inputs[seed].tokens,
            statistics.quantiles(lengths * 2 if len(lengths) < 2 else lengths, n=10, method="inclusive")[-1],
        ),
        train=counts["train"],
        calibration=counts["calibration"],
        test=counts["test"],
        steps=study.mask.steps,
        batch_size=study.mask.batch_size,
        methods={method.name: of_method(method) for method in series.methods},
        objectives=study.objectives_of(condition.task),
        layers=len(series.model.layers_at(condition.site)),
        penalties=len(study.penalties),
        checkpoints=len(series.model.checkpoints),
        dtype=series.axes.dtype,
        cell_kind=series.kind,
        scored_tokens=scored,
        tasks=tasks,
        heads=shape.heads or 1,
        has_counterfactual=series.inputs[seed].ablation == COUNTERFACTUAL,
        has_zero_ablation=series.inputs[seed].ablation == ZERO,
    )
