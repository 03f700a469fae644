"""A whole study: the keys above the file's first table, and what follows from all of its tables together."""

# Pydantic copies defaults, but ruff cannot see that a base class from another file is a model.
# ruff: noqa: RUF012

from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from cdtrack.domain import catalogue, cells, methods
from cdtrack.domain.errors import suggestion
from cdtrack.domain.identity import hashed_keys
from cdtrack.study.spec import limits
from cdtrack.study.spec.tables import Data, MaskOptions, ModelEntry, SavedDictionary, Table, Task, TopK
from cdtrack.study.spec.values import (
    LARGEST_INTEGER,
    Count,
    Name,
    Several,
    as_list,
    normalised,
    one_of,
)


def _method(value: Any, info: ValidationInfo) -> Any:
    """A built-in method may be spelt loosely. A plug-in or a saved dictionary must be named exactly."""
    if "dictionaries" not in info.data:
        # A [[dictionaries]] table failed its own checks, so its name is unknown. That error is reported.
        return value
    if value in catalogue.METHODS:
        # Looking for plug-ins reads every installed package's metadata.
        return value
    others = [
        *(entry.name for entry in info.data["dictionaries"]),
        *(plug_in.name for plug_in in methods.plug_ins().values()),
    ]
    if value in others:
        return value
    if normalised(value) not in catalogue.METHODS:
        raise ValueError(
            f"is {value!r}, which is unknown. {suggestion(str(normalised(value)), [*catalogue.METHODS, *others])} "
            "Another package's method must be installed here, and a saved autoencoder needs a [[dictionaries]] table."
        )
    return normalised(value)


def _stage(value: Any) -> Any:
    return {"behavior": cells.BEHAVIOUR}.get(normalised(value), value) if isinstance(value, str) else value


class Study(Table):
    name: Name
    dictionaries: Annotated[list[SavedDictionary], BeforeValidator(as_list)] = []
    methods: Several[Annotated[str, BeforeValidator(_method)]] = list(catalogue.DEFAULT_METHODS)
    objectives: Several[Annotated[str, one_of(*catalogue.OBJECTIVES)]] = list(catalogue.DEFAULT_OBJECTIVES)
    penalties: Several[Annotated[float, Field(ge=0, le=1e6), AfterValidator(abs)]] = [0.001]
    seeds: Several[Count] = [0]
    priority: Annotated[int, Field(ge=-LARGEST_INTEGER, le=LARGEST_INTEGER)] = 0
    generation: Count = 0
    effects: bool = False
    stages: Several[Annotated[str, one_of(*cells.KINDS), BeforeValidator(_stage)]] | None = None
    search: bool = True
    controls: Annotated[int, Field(ge=0, le=16)] = 3
    data: Data | None = None
    tasks: Annotated[list[Task], BeforeValidator(as_list)] = []
    mask: MaskOptions = MaskOptions()
    topk: TopK = TopK()
    models: Several[ModelEntry]
    _has_first_defaults: bool = False

    def with_first_defaults(self) -> "Study":
        """As a study that 0.3.0 or an earlier release enqueued: it keeps that release's defaults, and so its cells."""
        tasks = [task.model_copy(update={"ablation": task.ablation or catalogue.ZERO}) for task in self.tasks]
        controls = self.controls if "controls" in self.model_fields_set else 0
        study = self.model_copy(update={"tasks": tasks, "controls": controls})
        study._has_first_defaults = True
        return study

    @property
    def has_first_defaults(self) -> bool:
        return self._has_first_defaults

    def _has_grid(self, model: str) -> bool:
        has_dictionaries = any(entry.model == model for entry in self.dictionaries)
        return self.has_first_defaults or has_dictionaries or self.model(model).names_its_sites

    def stages_of(self, model: str) -> list[str]:
        """The kinds of cell that the model's tasks get."""
        default = [cells.BEHAVIOUR, cells.CONCEPTS] if self._has_grid(model) else cells.KINDS
        wanted = self.stages or ([cells.CONCEPTS] if self.has_first_defaults or not self.tasks else default)
        return [kind for kind in cells.KINDS if kind in wanted]

    @property
    def task_stages(self) -> list[str]:
        """Those of any model."""
        return [
            kind for kind in cells.KINDS if any(kind in self.stages_of(model.name) for model in self.models)
        ]

    def searches_sites(self, model: str) -> bool:
        """Whether its tasks get concepts at the components of their last circuits, and not on a grid."""
        return not self._has_grid(model) and {cells.CIRCUIT, cells.CONCEPTS} <= set(self.stages_of(model))

    def chooses_checkpoints(self, model: str) -> bool:
        has_task_grid = cells.CONCEPTS in self.stages_of(model) and not self.searches_sites(model)
        return self.search and not (has_task_grid or self._has_grid(model))

    def has_search(self, model: str) -> bool:
        """Whether some of its cells follow from finished ones."""
        return self.chooses_checkpoints(model) or cells.CIRCUIT in self.stages_of(model)

    @property
    def searched_methods(self) -> list[str]:
        return self.methods if "methods" in self.model_fields_set else ["svd"]

    @property
    def task_objectives(self) -> list[str]:
        if "objectives" in self.model_fields_set:
            return self.objectives
        if self.has_first_defaults:
            # As in 0.3.0.
            return ["task", "downstream", catalogue.TRANSFER]
        return [*catalogue.DEFAULT_TASK_OBJECTIVES]

    @property
    def mask_settings(self) -> dict[str, Any]:
        return hashed_keys("mask", self.mask.model_dump(), MaskOptions().model_dump())

    @property
    def unpooled_methods(self) -> list[str]:
        """The methods that statistics over all methods leave out.

        Those statistics pool only like with like: the study's factorisations; without any, its autoencoders;
        without either, its baselines.
        """
        sparse = {catalogue.TOPK, *(entry.name for entry in self.dictionaries)}
        kinds = {name: 2 if name in catalogue.BASELINES else int(name in sparse) for name in self.methods}
        return [name for name, kind in kinds.items() if kind > min(kinds.values())]

    def objectives_of(self, task: str | None) -> list[str]:
        """The objectives of a task's cells or, with None, of the plain text's."""
        if cells.CONCEPTS not in self.task_stages:
            return []
        if task is None:
            return [
                name for name in self.objectives if name not in catalogue.TASK_ONLY_OBJECTIVES and self.data
            ]
        return self.task_objectives

    def model(self, name: str) -> ModelEntry:
        return next(model for model in self.models if model.name == name)

    @property
    def fitted_methods(self) -> set[str]:
        """The methods whose K is the model's `concepts`."""
        own_k = {
            catalogue.NEURONS,
            *[catalogue.TOPK] * bool(self.topk.concepts),
            *(entry.name for entry in self.dictionaries),
        }
        return set(self.methods) - own_k

    @property
    def measured(self) -> list[str | None]:
        """What has cells of concepts: None for the plain text, and then each task's name."""
        return [name for name in (None, *(task.name for task in self.tasks)) if self.objectives_of(name)]

    @pydantic.model_validator(mode="after")
    def _has_something_to_measure(self) -> Self:
        if not self.data and not self.tasks:
            raise ValueError("has nothing to measure. Add a [[data.sources]] table or a [[tasks]] table.")
        for objective in self.objectives:
            if objective in catalogue.TASK_ONLY_OBJECTIVES and not self.tasks:
                raise ValueError(f"has the objective {objective!r}, and no task. Add a [[tasks]] table.")
        if not self.tasks and set(self.stages or ()) - {cells.CONCEPTS}:
            raise ValueError(
                "has `stages` that need a task, and no task. Add a [[tasks]] table, or remove `stages`."
            )
        if len({task.name for task in self.tasks}) < len(self.tasks):
            raise ValueError("has two tasks with one name. Rename one.")
        if not self.data and (shared := [task.name for task in self.tasks if task.fit_on == "data"]):
            raise ValueError(
                f"fits the task {shared[0]!r} on data, and has none. Add a [[data.sources]] table."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        originals = {model.name: model.replicate_of for model in self.models}
        if len(originals) < len(self.models):
            raise ValueError("has two models with one name. Rename one.")
        for name, original in originals.items():
            if original and originals.get(original, "absent") is not None:
                raise ValueError(
                    f"says that {name} is a replicate of {original!r}. "
                    "Name another model of this study, which is no replicate itself."
                )
        total = sum(self.data.sizes.values()) * self.data.tokens * len(self.seeds) if self.data else 0
        if total > limits.MOST_TOKENS_IN_ALL:
            raise ValueError(
                f"asks for {total:,} tokens over all examples and seeds; the limit is {limits.MOST_TOKENS_IN_ALL:,}. "
                "Lower one of the three."
            )
        return self
