"""What a cell takes to compute, from the sizes of its model and examples alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cdtrack.domain import objectives
from cdtrack.domain.cells import BEHAVIOUR, CIRCUIT, CONCEPTS, HALVES, LAST_CIRCUIT
from cdtrack.domain.objectives import TRANSFER, Workload

# The shares of a device's rate on large square matrices that passes over all tokens reach, and resumed ones.
_READING, _RESUMING = 0.85, 0.55
# Seconds that no faster device saves: for a cell's run and rows, for a step of its fit, and to load a checkpoint.
_CELL, _STEP, _LOAD = 0.3, 0.002, 3
# The same for reading one row of a curve.
_ROW = 0.0002
# The concepts of a dictionary whose effect the engine measures.
_EFFECTS = 32
# The circuits that a cell fits at first, and about how many components of a large model it measures.
_CIRCUITS, _MEASURED_COMPONENTS = 2, 48
_RUNTIME, _BUSY_ROWS = 2**30, 128


class Cost(NamedTuple):
    operations: float  # as many as on large square matrices in the same time
    host_seconds: float

    def seconds(self, matmul_rate: float) -> float:
        return self.operations / matmul_rate + self.host_seconds


@dataclass(frozen=True)
class Sizes:
    """Of a series. The database keeps them, so a new field needs a default."""

    kind: str
    blocks: int
    width: int
    vocabulary: int
    block_weights: int
    active_weights: int  # of those, the ones that a token passes through
    site: str
    all_positions: bool
    is_task: bool
    has_effects: bool
    tokens: float  # of an example
    train: int
    calibration: int
    test: int
    steps: int
    batch_size: int
    # By method: K, and for an autoencoder the tokens that it is trained on.
    methods: dict[str, tuple[int, int | None]]
    objectives: list[str]
    layers: int
    penalties: int
    checkpoints: int
    dtype: str = "float32"
    cell_kind: str = CONCEPTS
    scored_tokens: float = 1  # of an example: the positions whose predictions are scored
    tasks: int = 1  # that share one loading of a checkpoint
    heads: int = 1  # of a block
    has_counterfactual: bool = False
    has_zero_ablation: bool = True  # as plain text has, and a task under the paper's rule

    def cost(self, layer: Any, method: Any, objective: Any) -> Cost:
        """Of the series' cell with these coordinates, which are None for a cell of the whole model."""
        if self.cell_kind == CIRCUIT:
            return self._of_circuit(objective)
        return (
            self._of_curve() if self.cell_kind == BEHAVIOUR else self._of_concepts(layer, method, objective)
        )

    def _of_circuit(self, objective: str | None) -> Cost:
        """Counted in passes of one row through all blocks, by the engine's rules, and without further penalties."""
        weights, other = self.blocks * self.block_weights, int(self.has_counterfactual)
        sample = min(max(2**32 // weights, 64), 1024)
        test, calibration = min(sample, self.test), min(sample, self.calibration)
        # A circuit on calibration, with its complement on test, and 32 random ones.
        measuring = self.calibration + (2 + other) * self.test + 32 * min(sample // 4, self.test)
        fitting = self.steps * max(1, self.batch_size // 4) * (other + 2 * _CIRCUITS)
        passes = (2 + other) * (self.calibration + self.test) + self.train * (objective is None or not other)
        if objective == LAST_CIRCUIT:
            passes += measuring
        elif objective == HALVES:
            passes += 2 * (fitting + _CIRCUITS * self.calibration + measuring)
        else:
            components = self.blocks * (self.heads + 1)
            measured = components if components * weights <= 2**31 else min(components, _MEASURED_COMPONENTS)
            effects = measured // 2 * ((1 + other) * test + calibration)
            # Attributions take five passes with their gradients, and direct effects a few more.
            passes += fitting + _CIRCUITS * measuring + effects + 16 * calibration + 6 * test
        steps = self.steps * _CIRCUITS * {HALVES: 2, LAST_CIRCUIT: 0}.get(objective or "", 1)
        return Cost(
            passes * self._blocks(self.blocks, self.tokens) / _READING,
            _LOAD + 2 * _STEP * steps * self.blocks,
        )

    def _of_curve(self) -> Cost:
        rows = self.train + self.calibration + self.test
        return Cost(
            rows * (self._blocks(self.blocks, self.tokens) + self._head) / _READING,
            _ROW * rows + _LOAD / self.tasks,
        )

    def _of_concepts(self, layer: int, method: str, objective: str) -> Cost:
        """With its share of what the cells of a dictionary, layer or checkpoint compute once."""
        (k, trained_on), width = self.methods[method], self.width
        changed, head = self.tokens if self.all_positions else self.scored_tokens, self._head
        precedes_mlp = self.site not in ("mlp", "residual")
        rest = self._blocks(self.blocks - 1 - layer + 2 / 3 * precedes_mlp, self._resumed)
        work = Workload(
            later_blocks=rest,
            all_blocks=self._blocks(self.blocks, self._resumed),
            head=head,
            head_per_token=2 * self.vocabulary * width,
            changed_tokens=changed,
            width=width,
            k=k if trained_on is None else None,
            calibration=self.calibration,
            all_positions=self.all_positions,
            has_zero_ablation=self.has_zero_ablation,
            cells_per_dictionary=self.penalties,
            cells_per_site=self.penalties * len(self.methods),
            cells_per_checkpoint=self.penalties * len(self.methods) * self.layers,
        )
        record = objectives.BY_NAME[objective]
        decoding = 4 * changed * width * (k if trained_on is None else 64)
        fitting = self.steps * min(self.batch_size, self.calibration) * (record.step_cost(work) + decoding)
        # The mask and its controls on test, and the mask on calibration.
        measuring = (8 * self.test + self.calibration) * (rest + head)
        if self.is_task:
            # These need no logits: the random masks, four removals of concepts, and the concepts in order of variance.
            measuring += ((3 if self.has_zero_ablation else 32) + 5) * self.test * rest
        resumed = record.setup_cost(work) + fitting + measuring

        examples, whole = self.train + self.calibration + self.test, self._blocks(self.blocks, self.tokens)
        rows = (self.calibration + self.test) * changed + min(self.train * changed, max(self.train, 16_384))
        # Fitting or encoding, and the tokens that its atoms promote.
        dictionary = (200 if trained_on is None else 2) * rows * k * width + 2 * k * self.vocabulary * width
        if trained_on:
            read = min(self.train, trained_on / self.tokens) * self._blocks(layer + 1, self.tokens)
            dictionary += read + 4 * trained_on * k * width
        if self.has_effects:
            dictionary += min(k, _EFFECTS) * self.test * (rest + head * (not self.is_task))

        per_dictionary = len(self.objectives) * self.penalties
        per_checkpoint = per_dictionary * len(self.methods) * self.layers
        # Transfer is claimed apart, and reads the last checkpoint again.
        readings = 1 + (TRANSFER in self.objectives) / self.checkpoints
        return Cost(
            (resumed + dictionary / per_dictionary) / _RESUMING
            + readings * examples * whole / _READING / per_checkpoint,
            _CELL + _STEP * self.steps + _LOAD / per_checkpoint,
        )

    @property
    def least_memory(self) -> int:
        """Bytes: the runtime and the weights."""
        size = 4 if self.dtype == "float32" else 2
        return _RUNTIME + size * self.blocks * self.block_weights + 8 * self.vocabulary * self.width

    @property
    def ample_memory(self) -> int:
        """Bytes with which a worker records each example once, and has room for whole batches."""
        if self.cell_kind == BEHAVIOUR:
            return self.least_memory + 16 * _BUSY_ROWS * 20 * self.vocabulary
        stream = 4 * self.tokens * self.width * self.blocks
        if self.cell_kind == CIRCUIT:
            # Half of what is spare holds the graph of a step's rows.
            return self.least_memory + int(2 * 48 * stream * max(1, self.batch_size // 4))
        recordings = (
            (self.calibration + self.test) * stream * (1 + (self.kind == "causal" or self.all_positions))
        )
        # A row of a pass: its gradient's graph, and five tables of logits.
        row = 4 * (24 * self.width * self.blocks * max(2, self._resumed) + 5 * self.vocabulary)
        # A worker gives half of what is spare to recordings, and a quarter to a pass.
        rows = max(self.batch_size, _BUSY_ROWS / self._resumed)
        # At all positions, a quarter of that holds the logits.
        logits = 16 * _BUSY_ROWS * 20 * self.vocabulary * self.all_positions
        return self.least_memory + int(max(2 * recordings, 4 * rows * row, logits))

    @property
    def _resumed(self) -> float:
        """The tokens that see a change."""
        return self.scored_tokens if self.kind == "causal" and not self.all_positions else self.tokens

    @property
    def _head(self) -> float:
        is_measured_throughout = self.all_positions and self.kind == "causal" and not self.is_task
        return (
            2 * self.vocabulary * self.width * (self.tokens if is_measured_throughout else self.scored_tokens)
        )

    def _blocks(self, count: float, tokens: float) -> float:
        return 2 * count * tokens * (self.active_weights + 2 * self.tokens * self.width)
