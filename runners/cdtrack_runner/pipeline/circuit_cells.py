"""Cells of the kind `circuit`: each fits or measures circuits of heads and MLPs, for one task at one checkpoint."""

from cdtrack.domain.cells import HALVES, LAST_CIRCUIT, CellDefinition, TableResult
from cdtrack_runner.engine import examples
from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.circuits.run import CircuitCell, Findings
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.pipeline.group import Group
from cdtrack_runner.pipeline.model_cache import ModelCache
from cdtrack_runner.pipeline.store import ResultStore


class CircuitCells:
    def __init__(self, group: Group, store: ResultStore, model_cache: ModelCache) -> None:
        self._group, self._inputs, self._model_cache = group, store.inputs, model_cache

    def run(self) -> None:
        self._group.finish_one_by_one(self._result)

    def _result(self, cell: CellDefinition) -> TableResult:
        """A cell finds its checkpoint's circuit, unless its objective asks for `HALVES` or the `LAST_CIRCUIT`."""
        tokenized = self._inputs.get(cell.input_id)
        tokenizer = self._inputs.tokenizer(tokenized.definition)
        settings = MaskSettings(*(cell.settings[name] for name in ("steps", "batch_size", "learning_rate")))

        def compute(subject: CircuitSubject) -> Findings:
            circuits = CircuitCell(subject, tokenized.definition.seed)
            if cell.objective == HALVES:
                return circuits.fit_halves(settings)
            if cell.objective == LAST_CIRCUIT:
                return circuits.measure(cell.settings["components"])
            # Induction scores are measured on random tokens, which are drawn from all but the special ones.
            added = tokenizer.added_tokens_decoder
            special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
            return circuits.find(
                settings, sorted(set(tokenizer.get_vocab().values()) - special), cell.settings.get("also", ())
            )

        findings = self._model_cache.circuits(cell.target_id, tokenized, compute)
        prompts = [examples.token_texts(tokenizer, ids) for ids in findings.prompts]
        return TableResult(
            {
                "circuit_results": [findings.summary],
                "circuit_masks": [row | {"position": place} for place, row in enumerate(findings.circuits)],
                "circuit_components": findings.components,
                "circuit_attention": [row | {"tokens": prompts[row["prompt"]]} for row in findings.attention],
            }
        )
