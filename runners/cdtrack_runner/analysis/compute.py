"""A plan's cells, one group after another, with one checkpoint at a time."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch

from cdtrack.audit import token_ids
from cdtrack.db.shared import DictionaryKey
from cdtrack.domain import methods
from cdtrack.domain.catalogue import ALL, SPLITS
from cdtrack.domain.plan import Budget, Passage, PlannedCell
from cdtrack_runner.analysis import models
from cdtrack_runner.analysis.plan import Plan
from cdtrack_runner.engine import examples, positions
from cdtrack_runner.engine import run as engine_run
from cdtrack_runner.engine.cells import CellRequest, MaskSettings, Outcome
from cdtrack_runner.engine.decompose import Given, decompose
from cdtrack_runner.engine.dictionaries import budget
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary, Quality
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.evaluation import concept_effects, concepts, logit_lens
from cdtrack_runner.engine.intervention.activations import Activations
from cdtrack_runner.engine.model import loading
from cdtrack_runner.worker.display import Display

log = logging.getLogger(__name__)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Reading:
    """An input at some positions."""

    examples: examples.Examples
    train: list[Passage]  # those that are used
    spans: torch.Tensor | None
    leaked: int


@dataclass(eq=False)
class Fitted:
    id: int
    dictionary: AnyDictionary
    quality: Quality
    reading: Reading
    module: str
    profiles: list[concepts.Profile] = field(default_factory=list)
    tokens: list[dict[str, Any]] = field(default_factory=list)  # for each profile
    effects: list[concept_effects.ConceptEffect] = field(default_factory=list)


@dataclass(frozen=True)
class Done:
    measures: dict[str, float | None]
    scores: dict[str, torch.Tensor]
    artifacts: dict[str, torch.Tensor]
    source: Fitted
    target: Fitted
    parameters: int


@dataclass(frozen=True)
class Computed:
    cells: dict[str, Done]  # by identity
    ks: dict[str, int]  # by budget


class Computation:
    def __init__(
        self, plan: Plan, checkpoints: Mapping[str, Any], device: torch.device, memory: int, display: Display
    ) -> None:
        self._plan, self._checkpoints, self._device, self._memory, self._display = (
            plan,
            checkpoints,
            device,
            memory,
            display,
        )
        self._model = plan.series[0].model
        self._tokenizer = loading.tokenizer_of_files(plan.series[0].tokenizer.files)
        self._texts = examples.token_texts(self._tokenizer)
        self._inputs = {
            one.id: (one, series.reading)
            for series in plan.series
            for one in (*series.fit_inputs, *series.inputs.values())
        }
        self._reading, self._saved = cache(self._read), cache(self._load_saved)
        self._ks: dict[str, int] = {}
        self._fitted: dict[DictionaryKey, Fitted] = {}
        self._loaded: tuple[str, Any] | None = None
        self._latest: tuple[tuple[str, ...], Activations] | None = None

    def run(self) -> Computed:
        budgets = {one.budget.id: one.budget for series in self._plan.series for one in series.methods}
        groups: dict[str, dict[str, PlannedCell]] = defaultdict(dict)
        for cell in self._plan.cells:
            groups[cell.group_key][cell.identity] = cell
        done: dict[str, Done] = {}
        for group in groups.values():
            cells = list(group.values())
            done |= self._run_group(cells, self._k(budgets[cells[0].budget_id]))
        return Computed(done, self._ks)

    def _run_group(self, cells: list[PlannedCell], k: int) -> dict[str, Done]:
        first, at = cells[0], cells[0].axes.condition
        keys = {
            cell: [
                DictionaryKey(cell.input_id, checkpoint, cell.layer, method, k, at.site, at.positions)
                for checkpoint, method in zip(
                    (cell.checkpoint_id, cell.target_id), methods.sides(cell.method_id), strict=True
                )
            ]
            for cell in cells
        }
        # Checkpoint by checkpoint, and the target last.
        needed = sorted(
            dict.fromkeys(key for pair in keys.values() for key in pair),
            key=lambda key: (key.checkpoint_id == first.target_id, key.checkpoint_id),
        )
        for key in needed:
            self._given(key)
        fitted = {key: self._dictionary(key) for key in needed}

        activations = self._activations(first.target_id, first.input_id, at.site, at.positions)
        placed = {
            key: one.dictionary.to(self._device, activations.all_positions) for key, one in fitted.items()
        }
        asked = {
            CellRequest(cell.layer, cell.objective, cell.penalty, *(placed[key] for key in keys[cell])): cell
            for cell in cells
        }
        settings = MaskSettings(**self._plan.study.mask.model_dump())
        parameters = sum(weight.numel() for weight in activations.network.anatomy.model.parameters())
        done = {}
        for wave in engine_run.run(activations, list(asked), settings, first.seed):
            for outcome in wave:
                source, target = (fitted[key] for key in keys[asked[outcome.cell]])
                done[asked[outcome.cell].identity] = Done(*_on_cpu(outcome), source, target, parameters)
            self._display.finished(len(wave))
        return done

    def _k(self, wanted: Budget) -> int:
        if wanted.id not in self._ks and wanted.k is None:
            assert wanted.checkpoint_id and wanted.input_id  # noqa: PT018
            activations = self._activations(
                wanted.checkpoint_id, wanted.input_id, wanted.site, wanted.positions
            )
            trains = [activations.activation("train", layer) for layer in self._model.layers]
            dimensions = [budget.dimension(train, activations.all_positions) for train in trains]
            self._ks[wanted.id] = budget.choose(dimensions, trains[0].shape[1], len(trains[0])).k
        return self._ks.setdefault(wanted.id, wanted.k or 0)

    def _given(self, key: DictionaryKey) -> Given | None:
        if digests := methods.saved_digests(key.method):
            return self._saved(digests[0])
        if of_text := self._inputs[key.input_id][0].fit_input_id:
            found = self._dictionary(replace(key, input_id=of_text))
            return found.dictionary, found.quality
        return None

    def _dictionary(self, key: DictionaryKey) -> Fitted:
        if key in self._fitted:
            return self._fitted[key]
        given, seed, reading = (
            self._given(key),
            self._inputs[key.input_id][0].seed,
            self._reading(key.input_id, key.positions),
        )
        activations = self._activations(key.checkpoint_id, key.input_id, key.site, key.positions)
        made, quality = decompose(activations, key.layer, key.method, key.k, seed, given)
        profiles, effects = concepts.profiles(made, reading.examples["train"], reading.spans), []
        try:
            tokens = logit_lens.tokens(
                activations, made.atoms[[one.concept for one in profiles]], self._texts
            )
        except EngineError as error:
            log.warning("The concepts of layer %d get no promoted tokens. %s", key.layer, error)
            tokens = [logit_lens.Tokens([], [], [], [])] * len(profiles)
        if reading.examples["test"].is_task or self._plan.study.effects:
            effects = concept_effects.measure(activations, key.layer, made, seed)
        kept = made if isinstance(given, Autoencoder) else made.to(_CPU)
        module = activations.network.anatomy.site_path(key.layer)
        self._fitted[key] = Fitted(
            len(self._fitted) + 1,
            kept,
            quality,
            reading,
            module,
            profiles,
            [one._asdict() for one in tokens],
            effects,
        )
        return self._fitted[key]

    def _load_saved(self, digest: str) -> Autoencoder:
        found = next(one for one in self._plan.methods.saved if one.id == digest)
        return Autoencoder.unpack(safetensors.torch.load(found.serialised())).to(self._device)

    def _activations(self, *key: str) -> Activations:
        checkpoint, input_id, site, at = key
        if self._latest is None or self._latest[0] != key:
            self._latest = None
            if self._loaded is None or self._loaded[0] != checkpoint:
                self._loaded = None
                self._loaded = (
                    checkpoint,
                    models.private_copy(self._checkpoints[checkpoint], self._model.shape.kind, self._device),
                )
            given = self._model.shape.kind, self._reading(input_id, at).examples, self._model.layers
            self._latest = key, Activations(self._loaded[1], *given, self._memory, self._display.stage, site)
        return self._latest[1]

    def _read(self, input_id: str, at: str) -> Reading:
        given, of_task = self._inputs[input_id]
        if at == ALL:
            plain, special = self._reading(input_id, "target"), positions.special_ids(self._tokenizer)
            spans = positions.spans(
                self._tokenizer, [one.text for one in plain.train], plain.examples["train"]
            )
            return replace(
                plain, examples=positions.at_all(plain.examples, given.kind, special, given.seed), spans=spans
            )
        dataset, made, used = self._plan.datasets[given.dataset_id], {}, {}
        for split in SPLITS:
            if given.reading and of_task:
                read = [
                    (one, of_task.examples[row])
                    for one, row in zip(dataset.passages, dataset.rows, strict=True)
                    if one.split == split
                ]
                used[split] = [one for one, example in read if not example.left_out]
                rows: Any = [
                    SimpleNamespace(**vars(example), document=one.document)
                    for one, example in read
                    if not example.left_out
                ]
                made[split] = examples.of_task(rows, given.tokens)
            else:
                used[split] = [one for one in dataset.passages if one.split == split]
                texts, documents = [one.text for one in used[split]], [one.document for one in used[split]]
                made[split] = examples.tokenize(
                    self._tokenizer, texts, documents, given.kind, given.tokens, given.seed
                )
        if left_out := sum(len(used[split]) - len(made[split]) for split in SPLITS):
            log.warning("%d passages are left out, since they have no token to predict.", left_out)
        if (kept := made["train"].passage) is not None:
            used["train"] = [used["train"][place] for place in kept.tolist()]
        repeats = token_ids.count_repeats({name: one.numpy() for name, one in examples.pack(made).items()})
        if repeats["leaked_test"] or repeats["leaked_calibration"]:
            log.warning(
                "%d test and %d calibration examples have the very token ids of an example in an earlier split, so the results may look too good.",
                repeats["leaked_test"],
                repeats["leaked_calibration"],
            )
        return Reading(made, used["train"], None, repeats["leaked_test"])


def _on_cpu(
    outcome: Outcome,
) -> tuple[dict[str, float | None], dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    if name := outcome.not_finite():
        raise EngineError(f"A cell's {name} came out non-finite, at layer {outcome.cell.layer}.")
    return (
        outcome.measures,
        {name: one.cpu() for name, one in outcome.scores.items()},
        {name: one.detach().cpu() for name, one in outcome.artifacts.items()},
    )
