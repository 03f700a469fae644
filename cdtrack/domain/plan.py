"""What a study file comes to: the values that `study` works out and `db` stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cdtrack.domain.axes import Place
from cdtrack.domain.catalogue import ALL, METHOD_VERSION, ZERO
from cdtrack.domain.cells import CONCEPTS, Where
from cdtrack.domain.cost import Sizes
from cdtrack.domain.identity import digest, hashed_fields
from cdtrack.domain.tasks import Reading, Row


@dataclass(frozen=True)
class Passage:
    split: str
    position: int
    source: int
    document: int
    text: str


@dataclass(frozen=True)
class Dataset:
    id: str
    passages: list[Passage]
    rows: list[Row] = field(default_factory=list)  # of a task: one for each passage


@dataclass(frozen=True)
class PlannedTask:
    name: str
    content: str  # a digest of its rows, and of the keys that decide how they are used
    has_foil: bool
    fit_on: str
    datasets: dict[int, Dataset]  # by seed
    of_curve: Dataset
    blind_accuracy: float | None  # of a guess that ignores the prompt


@dataclass(frozen=True)
class Sample:
    datasets: dict[int, Dataset]  # by seed
    sources: list[str]  # a digest of each one's documents


@dataclass(frozen=True)
class Shape:
    model_type: str
    kind: str
    blocks: int
    width: int
    longest_input: int | None
    # Roughly: the vocabulary, a block's weights, and those of them that a token passes through.
    weights: tuple[int, int, int] = field(default=(0, 0, 0), compare=False)
    # The attention heads of a block, and the width of one, where the config gives them.
    heads: int | None = field(default=None, compare=False)
    head_width: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Tokenizer:
    id: str
    files: dict[str, bytes]
    # If it has a file of its own. It decides a task's token ids, and so needs no part in `id`.
    chat_template: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    label: str
    step: int | None
    id: str  # the hub commit, with ":bin" where the study chose that format over another; or a digest of the files
    location: str
    host: str = ""  # empty for the hub
    # Each file's SHA-256 by its name, in a folder. None if only the database knows the checkpoint.
    files: dict[str, str | None] | None = None
    download: int | None = 0  # bytes; None if the hub does not say
    # A digest of the weight files alone. None if the hub does not give their hashes.
    weights: str | None = None
    tokens_seen: int | None = None
    base: "Checkpoint | None" = None  # the model that a LoRA adapter is merged into
    untrained_seed: int | None = None  # of a control, whose files are only a config


@dataclass(frozen=True)
class Model:
    """A study's model, pinned to checkpoints that cannot change."""

    name: str
    repo: str | None
    path: str | None
    family: str | None
    replicate_of: str | None
    concepts: int | None  # the largest, of a list
    shape: Shape
    layers: list[int]
    checkpoints: list[Checkpoint]
    tokenizers: list[Tokenizer]  # the candidates, best first
    scanned: bool  # whether the checkpoints are those that a folder happened to hold
    # The labels of that folder's checkpoints that a rollback of the training left behind. They are not in `checkpoints`.
    abandoned: tuple[str, ...] = ()
    # Whether the training logs in `checkpoints` show that each continues the one before.
    logs_agree: bool = False

    heads: dict[str, list[int]] = field(default_factory=dict)  # the layers of each site that is a head
    untrained: Sequence[Checkpoint] = ()  # the sources of transfer's controls

    @property
    def origin(self) -> str | None:
        return self.repo or self.path

    def layers_at(self, site: str) -> list[int]:
        return self.heads.get(site, self.layers)


@dataclass(frozen=True)
class Input:
    dataset_id: str
    tokenizer_id: str
    kind: str
    tokens: int
    seed: int
    generation: int
    method_version: int = METHOD_VERSION
    correction: int = 0  # raised where the input of that id is retracted: see domain/retracted.py
    reading: str | None = None  # of a task: the digest of its token ids
    fit_input_id: str | None = None  # whose dictionaries a task uses, if it fits none of its own
    dtype: str = "float32"
    ablation: str = ZERO
    # Whether a task's candidates are whole sentences, which have no `probability_diff`.
    scores_sentences: bool = False

    @property
    def id(self) -> str:
        return digest(**hashed_fields("input", self))


@dataclass(frozen=True)
class Budget(Place):
    """Either the sites whose dimension gives K, or K itself."""

    input_id: str | None = None
    checkpoint_id: str | None = None
    layers: list[int] | None = None
    k: int | None = None

    @cached_property
    def id(self) -> str:
        return digest(**hashed_fields("budget", self))


@dataclass(frozen=True)
class Condition(Place):
    """What models have in common when a statistic pools them."""

    task: str | None = None
    k: int | None = None  # where K is an axis of the grid, rather than each model's own

    @staticmethod
    def of_curve(task: str) -> "Condition":
        return Condition(task, site="", positions="")

    @staticmethod
    def of_circuits(task: str) -> "Condition":
        return Condition(task, site="", positions=ALL)


@dataclass(frozen=True)
class EarlierBudget:
    budget: Budget
    input: Input | None
    is_known: bool


@dataclass(frozen=True)
class EarlierModel:
    """A model as the study has it in the database, or had it before some of its checkpoints left."""

    name: str
    origin: str | None
    size: tuple[int, int]  # blocks, width
    tokenizer_id: str
    checkpoints: list[Checkpoint]  # the missed ones too
    files: dict[str, dict[str, str | None]]  # of each checkpoint, by its id
    budgets: dict[Condition, EarlierBudget] = field(default_factory=dict)  # of its series
    abandoned: frozenset[str] = frozenset()  # ids of the checkpoints that a rollback left behind
    is_current: bool = False
    # What was chosen about BOS, as in the column `series.bos`. The keys are the tasks' digests, `PlannedTask.content`.
    bos: dict[str, str | None] = field(default_factory=dict)
    dropped_readings: frozenset[str] = frozenset()  # of the results that an edit of the study has set aside


class LeavingResult(NamedTuple):
    """A finished cell that a study has, and that its new grid lacks."""

    cell_id: int
    model: str
    checkpoint: str
    checkpoint_id: str
    target_id: str
    objective: str | None
    is_retracted: bool
    # Whether it is a control or a search's choice, and so may leave only because the run has gone on.
    is_derived: bool


@dataclass(frozen=True)
class Axes:
    """What tells the series of one model apart."""

    condition: Condition = Condition()
    dtype: str = "float32"

    @property
    def settings(self) -> dict[str, Any]:
        """For its cells. A task is only a name here, and K is the budget's."""
        unusual = hashed_fields("axes", self.condition) | hashed_fields("axes", self)
        return {key: value for key, value in unusual.items() if key not in ("condition", "task", "k")}


@dataclass(frozen=True)
class PlannedMethod:
    """A method at one layer of a series."""

    name: str
    layer: int
    budget: Budget  # the series', unless the method has a K of its own
    # For each checkpoint that it serves, by label; under None, for all others.
    ids: dict[str | None, str]

    def id_at(self, checkpoint: Checkpoint) -> str | None:
        return self.ids.get(checkpoint.label, self.ids.get(None))


@dataclass(frozen=True)
class PlannedSeries:
    model: Model
    tokenizer: Tokenizer
    inputs: dict[int, Input]  # by seed
    budget: Budget | None  # None unless its cells are of concepts
    settings: dict[str, Any]  # of each of its cells
    axes: Axes = Axes()
    missed: tuple[Checkpoint, ...] = ()
    in_use: frozenset[str] = frozenset()  # deleted checkpoints whose cells a worker is running
    reading: Reading | None = None  # of a task
    fit_inputs: tuple[Input, ...] = ()  # those that its inputs name
    methods: tuple[PlannedMethod, ...] = ()
    sizes: Sizes | None = None
    kind: str = CONCEPTS  # of its cells
    is_searched: bool = False  # whether a search chose its site and K
    train_rows: int = 0  # of a task: the fewest usable ones that a seed has
    bos: str | None = None  # "omitted" or "harmful", where BOS lowers the accuracy: see study/tasks/bos.py
    is_rescored: bool = False  # whether cdtrack has just chosen to leave BOS out, and so replaces its cells


@dataclass(frozen=True)
class PlannedSearch:
    """A row of the table `searches`."""

    model: str
    plan: dict[str, Any]
    stage: str | None
    waits_for: list[str] | None
    patterns: list[
        PlannedSeries
    ]  # for each task, a series of concepts with the inputs that chosen ones will have


class PlannedCell(NamedTuple):
    identity: str
    group_key: str
    input_id: str
    checkpoint_id: str
    target_id: str
    model: str
    checkpoint: str
    checkpoint_rank: int
    step: int | None
    axes: Axes
    kind: str = CONCEPTS
    # A cell of the whole model lacks these, but may have an objective to tell it from others at its checkpoint.
    budget_id: str | None = None
    layer: int | None = None
    layer_rank: int | None = None
    method_id: str | None = None
    method: str | None = None
    objective: str | None = None
    penalty: float | None = None
    seed: int | None = None
    own_settings: dict[str, Any] | None = None  # beside those of its series


@dataclass(frozen=True)
class Remains:
    done: set[str]  # identities of cells
    dictionaries: set[tuple[str, str, Where, str]]  # input, checkpoint, where, method's id
    in_use: set[str]  # checkpoints on which a worker runs cells, and so may hold in memory


@dataclass(frozen=True)
class PlannedStudy:
    name: str
    owner: str
    priority: int
    definition: dict[str, Any]  # the study file, with its defaults
    unpooled_methods: list[str]
    sample: Sample
    series: list[PlannedSeries]
    cells: list[PlannedCell]
    tasks: list[PlannedTask] = field(default_factory=list)
    has_first_defaults: bool = False
    searches: list[PlannedSearch] = field(default_factory=list)
