"""One circuit cell: from a subject to the rows of its tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.circuits import attention_scores, effects, faithfulness, fitting, verdicts
from cdtrack_runner.engine.circuits.faithfulness import CleanAndEmpty
from cdtrack_runner.engine.circuits.fitting import Circuit
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.examples import MEAN, Batch

Row = dict[str, Any]

# Measuring a component costs about half a pass over the rows, so that is done on a sample. It has _SAMPLE_WORK
# divided by the number of weights in the blocks, within the bounds _SAMPLE_ROWS. Random circuits get a quarter of it.
_SAMPLE_WORK, _SAMPLE_ROWS = 2**32, (64, 1024)
# All components are measured if components x weights is at most this. Otherwise the circuit's, and the largest of the rest.
_CHEAP = 2**31
_BY_ATTRIBUTION, _BY_DIRECT_EFFECT = 32, 8
# Attention is kept for this many prompts, at up to this many tokens around the target, for up to this many heads.
_PROMPTS, _PROMPT_TOKENS, _SHOWN_HEADS = 3, 32, 48
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Findings:
    summary: Row
    circuits: list[Row]
    components: list[Row] = field(default_factory=list)
    prompts: list[list[int]] = field(default_factory=list)  # the token ids that `attention` is of
    attention: list[Row] = field(default_factory=list)


class CircuitCell:
    def __init__(self, subject: CircuitSubject, seed: int) -> None:
        self._subject, self._seed = subject, seed
        self._components = subject.components
        self._calibration, self.test = (
            CleanAndEmpty.of(subject, subject.splits[name]) for name in ("calibration", "test")
        )
        self._weights = sum(
            weight.numel() for block in subject.anatomy.blocks for weight in block.parameters()
        )

    def find(self, settings: MaskSettings, vocabulary: Sequence[int], also: Sequence[str] = ()) -> Findings:
        """Fits circuits, and measures the components. Those in `also` are measured whatever their attribution."""
        wanted = self._components.named(also)
        circuits = self._search(torch.arange(len(self._subject.splits["train"])), settings)
        best = fitting.best(circuits)
        members = best.members if best else torch.zeros_like(wanted)
        components = self._measure_components(members, wanted)
        for number, scores in attention_scores.scores(self._subject, vocabulary, self._seed).items():
            components[number] |= scores
        rows = [self._circuit_row(circuit, circuit is best) for circuit in circuits]
        return Findings(self.summary(), rows, components, *self._attention(components))

    def measure(self, names: Sequence[str]) -> Findings:
        """A circuit that was found elsewhere."""
        members = self._components.named(names)[None]
        (circuit,) = fitting.on_calibration(self._subject, self._calibration, members, [None])
        return Findings(self.summary(), [self._circuit_row(circuit, False)])

    def fit_halves(self, settings: MaskSettings) -> Findings:
        """The best circuit of each half of train's groups, where it has one."""
        groups = self._subject.splits["train"].document.unique(return_inverse=True)[1]
        order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(self._seed))
        halves = [(order[groups] % 2 == half).nonzero()[:, 0] for half in (0, 1)]
        circuits = [fitting.best(self._search(rows, settings)) for rows in halves if len(rows)]
        return Findings(
            self.summary(), [self._circuit_row(circuit, False) for circuit in circuits if circuit]
        )

    def sample(self, split: str) -> Tensor:
        """The rows on which single components are measured. They are the same at every checkpoint."""
        count = len(self._subject.splits[split])
        return torch.randperm(count, generator=torch.Generator().manual_seed(self._seed))[: self._sample_size]

    @property
    def _sample_size(self) -> int:
        return min(max(_SAMPLE_WORK // self._weights, _SAMPLE_ROWS[0]), _SAMPLE_ROWS[1])

    def sampled(self, split: str) -> Batch:
        return self._subject.splits[split].take(self.sample(split), _CPU)

    def _search(self, rows: Tensor, settings: MaskSettings) -> list[Circuit]:
        if not self._calibration.is_clearly_positive:
            return []
        return fitting.search(self._subject, rows, self._calibration, settings, self._seed)

    def summary(self) -> Row:
        test, sample = self.test, self.sample("test")
        return {
            "engine": self._subject.intervention,
            "ablation": self._subject.ablation,
            "is_fitted": self._calibration.is_clearly_positive,
            "n_test": len(test.clean_less_empty),
            "n_sample": len(sample),
            "logit_diff_clean": float(test.clean.score.mean()),
            "logit_diff_empty": float(test.empty.score.mean()),
            "accuracy_clean": test.clean.accuracy,
            "accuracy_empty": test.empty.accuracy,
            "calibration_clean": float(self._calibration.clean.score.mean()),
            "calibration_empty": float(self._calibration.empty.score.mean()),
            "whole": float(test.clean_less_empty[sample].mean()),
            "whole_resamples": intervals.resampled_means(
                test.clean_less_empty[sample], test.groups[sample], self._seed
            ),
        }

    def _circuit_row(self, circuit: Circuit, is_best: bool) -> Row:
        rows_for_random = self.sample("test")[: self._sample_size // 4]
        return {
            "penalty": circuit.penalty,
            "is_best": is_best,
            "members": self._components.names(circuit.members),
            "calibration_faithfulness": circuit.calibration_faithfulness,
            "calibration_accuracy": circuit.calibration_accuracy,
            **faithfulness.on_test(self._subject, self.test, circuit.members, rows_for_random, self._seed),
        }

    def _measure_components(self, members: Tensor, also: Tensor) -> list[Row]:
        subject, everything = self._subject, range(len(self._components))
        calibration, test = self.sampled("calibration"), self.sampled("test")
        attributions = effects.attributions(subject, calibration)
        direct_on_calibration, direct = (
            effects.direct(subject, batch, everything) for batch in (calibration, test)
        )
        rows: list[Row] = [
            {
                "position": number,
                "component": component.name,
                **component._asdict(),
                "in_circuit": bool(members[number]),
                "attribution": float(attributions[number]),
                "direct_effect": _mean(direct, number),
                "calibration_direct_effect": _mean(direct_on_calibration, number),
                "verdict": verdicts.UNSURE,
                "mean": mean.tolist(),
            }
            for number, (component, mean) in enumerate(zip(self._components, self._means(), strict=True))
        ]

        measured = self._to_measure(members | also, attributions, direct_on_calibration)
        total = effects.total(subject, test, measured)
        under_mean = None if subject.ablation == MEAN else effects.total(subject, test, measured, MEAN)
        on_calibration = effects.total(subject, calibration, measured)
        at_target = effects.total(subject, calibration, measured, only_scored=True)
        groups, whole = test.document, float(self.test.clean_less_empty.mean())
        for place, number in enumerate(measured):
            others = _column(under_mean, place), _column(direct, number)
            rows[number] |= {
                "effect": _mean(total, place),
                **intervals.mean_interval("effect", total[:, place], groups, self._seed),
                "effect_resamples": intervals.resampled_means(total[:, place], groups, self._seed),
                "mean_effect": _mean(total if under_mean is None else under_mean, place),
                "calibration_effect": _mean(on_calibration, place),
                "calibration_target_effect": _mean(at_target, place),
                "verdict": verdicts.verdict(total[:, place], *others, groups, whole, len(measured)),
            }
        return rows

    def _means(self) -> list[Tensor]:
        return [
            mean for part, values in self._subject.means.items() for mean in values.chunk(len(part.gates))
        ]

    def _to_measure(self, wanted: Tensor, attributions: Tensor, direct: Tensor | None) -> list[int]:
        """Chosen on calibration, so that no verdict's test has seen its own rows."""
        if len(wanted) * self._weights <= _CHEAP:
            return list(range(len(wanted)))
        wanted = wanted.index_fill(0, attributions.abs().argsort(descending=True)[:_BY_ATTRIBUTION], True)
        if direct is not None:
            wanted[direct.mean(0).abs().argsort(descending=True)[:_BY_DIRECT_EFFECT]] = True
        return wanted.nonzero()[:, 0].tolist()

    def _attention(self, components: Sequence[Row]) -> tuple[list[list[int]], list[Row]]:
        """A few test prompts, with the attention of the heads that are in the circuit or have a clear effect."""
        heads = [
            row
            for row in components
            if row["head"] is not None
            and (row["in_circuit"] or row["verdict"] not in (verdicts.UNSURE, "no_effect"))
        ]
        heads = sorted(heads, key=lambda row: -abs(row["attribution"]))[:_SHOWN_HEADS]
        batch, prompts, rows = self.sampled("test").at_target_alone(), [], []
        for prompt in range(min(_PROMPTS, len(batch)) if heads else 0):
            ids, target = (
                batch.input_ids[prompt][batch.attention_mask[prompt].bool()],
                int(batch.position[prompt]),
            )
            first = max(0, min(target - _PROMPT_TOKENS // 2, len(ids) - _PROMPT_TOKENS))
            shown, patterns = (
                slice(first, first + _PROMPT_TOKENS),
                attention_scores.patterns(self._subject, ids),
            )
            prompts.append(ids[shown].tolist())
            rows += [
                {
                    "component": row["component"],
                    "prompt": prompt,
                    "target": target - first,
                    "percents": (100 * patterns[row["position"]][shown, shown])
                    .round()
                    .int()
                    .flatten()
                    .tolist(),
                }
                for row in heads
                if patterns
            ]
        return prompts, rows


def _column(table: Tensor | None, place: int) -> Tensor | None:
    return None if table is None else table[:, place]


def _mean(table: Tensor | None, place: int) -> float | None:
    return None if table is None else float(table[:, place].mean())
