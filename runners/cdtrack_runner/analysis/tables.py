"""An analysis's results in the columns of the database's views. A test holds the two equal."""

import logging
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

import numpy as np
import pandas as pd

from cdtrack.api.cell import Cell
from cdtrack.db.results import SCORES
from cdtrack.domain.plan import PlannedCell
from cdtrack.export import cell_files
from cdtrack_runner.analysis.compute import Computed, Done, Fitted
from cdtrack_runner.analysis.plan import Plan
from cdtrack_runner.engine import examples
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary

log = logging.getLogger(__name__)

_AXES = "series_id condition_id task site positions series_k dtype"
_PLACE = "study cell_id model checkpoint layer method objective penalty seed"
_OF_DICTIONARY = "study model checkpoint layer method seed concept"
CELLS = f"""{_PLACE} model_kind family parameters step checkpoint_rank layer_rank k soft_occupancy hard_occupancy nmse kl kl_se
    relative_kl delta_ce accuracy_damage kl_hard kl_full kl_centred kl_shuffled kl_mean kl_zero kl_recovered
    calibration_kl_recovered entropy cross_entropy accuracy mlflow_run_id replicate_of dictionary_id kl_quadratic kl_low kl_high
    kl_mean_low kl_mean_high kl_recovered_low kl_recovered_high shuffle_gap_low shuffle_gap_high live_concepts leaked_examples
    retracted tokens_seen {_AXES} compared_occupancy compared_k pooled
    logit_diff_clean logit_diff logit_diff_full logit_diff_ablated logit_diff_removed task_accuracy
    task_accuracy_clean faithfulness faithfulness_low faithfulness_high faithfulness_random faithfulness_random_low
    faithfulness_random_high necessity necessity_low necessity_high necessity_random necessity_random_low necessity_random_high
    faithfulness_centred calibration_faithfulness site_share logit_diff_clean_low logit_diff_clean_high task_accuracy_clean_low
    task_accuracy_clean_high ce_recovered ce_recovered_full l0 kl_closed logit_diff_closed live_occupancy dead_share
    kl_rounding""".split()
_EFFECTS = ["effect", "effect_low", "effect_high", "attribution"]
CONCEPTS = [
    *f"{_PLACE} concept gate selected energy tau omega checkpoint_rank layer_rank {_AXES}".split(),
    *_EFFECTS,
]
SUMMARIES = f"""{_OF_DICTIONARY} checkpoint_rank layer_rank dictionary_id frequency mean lowest highest histogram promoted
    promoted_logits suppressed suppressed_logits {_AXES}""".split()
EXAMPLES = f"""{_OF_DICTIONARY} place checkpoint_rank layer_rank dictionary_id quantile code position before token after marked
    {_AXES}""".split()
# Characters around a token.
_BEFORE, _AFTER = 80, 40


class Tables:
    def __init__(self, plan: Plan, computed: Computed) -> None:
        self._plan, self._computed, self._model = plan, computed, plan.series[0].model
        self._ids = {
            identity: number
            for number, identity in enumerate(dict.fromkeys(cell.identity for cell in plan.cells), 1)
        }
        self._series = {one.axes: (number, one) for number, one in enumerate(plan.series, 1)}
        self._rows = [(self._place(cell), computed.cells[cell.identity]) for cell in plan.cells]

    def cells(self) -> pd.DataFrame:
        table = _sorted(pd.DataFrame([place | _results(done) for place, done in self._rows], columns=CELLS))
        if dead := int((table.live_concepts < table.k).sum()):
            log.warning(
                "In %d cells some concepts are dead, which lowers soft_occupancy and is no sparsity. Read live_occupancy.",
                dead,
            )
        numbers = [
            name
            for name in CELLS
            if name in self._rows[0][1].measures or name in ("step", "series_k", "kl_rounding")
        ]
        return table.apply(lambda column: pd.to_numeric(column) if column.name in numbers else column)

    def concepts(self) -> pd.DataFrame:
        parts = []
        for place, done in self._rows:
            stored = done.source.dictionary.stored.cpu()
            scores = {name: done.scores[name][stored].double().numpy() for name in SCORES}
            effects = {
                name: np.array([getattr(one, name) for one in done.source.effects], dtype=float)
                for name in _EFFECTS
                if done.source.effects
            }
            parts.append(
                pd.DataFrame(
                    place | scores | effects | {"concept": stored.numpy(), "selected": scores["gate"] > 0.5}
                )
            )
        return _sorted(pd.concat(parts).reindex(columns=CONCEPTS))

    def summaries(self) -> pd.DataFrame:
        rows = [
            place | profile._asdict() | tokens | {"positions": place["positions"]}
            for place, fitted in self._dictionaries()
            for profile, tokens in zip(fitted.profiles, fitted.tokens, strict=True)
        ]
        return _sorted(pd.DataFrame(rows, columns=SUMMARIES))

    def examples(self) -> pd.DataFrame:
        rows = []
        for place, fitted in self._dictionaries():
            for one in fitted.profiles:
                for number, (quantile, code, row, start, stop) in enumerate(
                    zip(one.quantiles, one.codes, one.positions, one.starts, one.stops, strict=True)
                ):
                    passage = fitted.reading.train[row]
                    before, token, after = (
                        passage.text[max(0, start - _BEFORE) : start],
                        passage.text[start:stop],
                        passage.text[stop : stop + _AFTER],
                    )
                    marked = (
                        f"{before}⟦{token}⟧{after * (self._model.shape.kind == 'masked')}" if stop else after
                    )
                    shown = {
                        "before": before,
                        "token": token if stop else None,
                        "after": after,
                        "marked": marked,
                    }
                    rows.append(
                        place
                        | shown
                        | {
                            "concept": one.concept,
                            "place": number,
                            "quantile": quantile,
                            "code": code,
                            "position": passage.position,
                        }
                    )
        return _sorted(pd.DataFrame(rows, columns=EXAMPLES))

    def cell(self, cell_id: int) -> Cell:
        planned = next(one for one in self._plan.cells if self._ids[one.identity] == cell_id)
        done, place = self._computed.cells[planned.identity], self._place(planned)
        splits = done.source.reading.examples
        changed = {
            f"changed.{split}": one.changed for split, one in splits.items() if one.changed is not None
        }
        files = {
            "cell": done.artifacts,
            "dictionary": done.source.dictionary.pack() | changed,
            "target_dictionary": done.target.dictionary.pack(),
            "token_ids": examples.pack(splits),
        }
        arrays = {name: {key: one.cpu().numpy() for key, one in held.items()} for name, held in files.items()}
        about = {name: place[name] for name in (*_PLACE.split(), "task", "positions")}
        about |= {"site": done.source.module, "site_kind": place["site"], "kind": place["model_kind"]}
        about |= {"method_id": planned.method_id, "keep_error": self._plan.study.mask.keep_error}
        metadata = {name: str(value) for name, value in about.items() if value is not None}
        return Cell(metadata, cell_files.tensors_of(arrays, [one._asdict() for one in done.source.effects]))

    def _place(self, cell: PlannedCell) -> dict[str, Any]:
        number, series = self._series[cell.axes]
        task, site, positions, _ = astuple(cell.axes.condition)
        named = (
            "model",
            "checkpoint",
            "layer",
            "method",
            "objective",
            "penalty",
            "seed",
            "step",
            "checkpoint_rank",
            "layer_rank",
        )
        return {
            **{name: getattr(cell, name) for name in named},
            **{
                "study": self._plan.study.name,
                "pooled": cell.method not in self._plan.study.unpooled_methods,
                "cell_id": self._ids[cell.identity],
                "series_id": number,
                "condition_id": number,
            },
            **{"model_kind": self._model.shape.kind, "family": self._model.family, "dtype": cell.axes.dtype},
            **{
                "task": task,
                "site": site,
                "positions": positions,
                "series_k": series.budget.k or self._computed.ks.get(series.budget.id),
            },
        }

    def _dictionaries(self) -> Iterator[tuple[dict[str, Any], Fitted]]:
        distinct = {(place["series_id"], place["method"], done.source): place for place, done in self._rows}
        return ((place | {"dictionary_id": fitted.id}, fitted) for (*_, fitted), place in distinct.items())


def _results(done: Done) -> dict[str, Any]:
    quality, k, measures = done.source.quality, len(done.scores["gate"]), done.measures
    is_sparse = isinstance(done.source.dictionary, SparseDictionary)
    return measures | {
        "k": k,
        "parameters": done.parameters,
        "dictionary_id": done.source.id,
        "live_concepts": quality.rank,
        "leaked_examples": done.source.reading.leaked,
        "dead_share": 1 - quality.rank / k if quality.dead_share is None else quality.dead_share,
        "compared_occupancy": (measures["live_occupancy"] or 0) if is_sparse else measures["soft_occupancy"],
        "compared_k": quality.rank if is_sparse else k,
    }


def _sorted(table: pd.DataFrame) -> pd.DataFrame:
    order = [name for name in ("cell_id", "dictionary_id", "series_id", "concept", "place") if name in table]
    return table.sort_values(order, kind="stable", ignore_index=True)
