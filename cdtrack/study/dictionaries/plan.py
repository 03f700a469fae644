"""A study's methods at each layer of a series: their ids, and their K."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from cdtrack.domain import methods
from cdtrack.domain.catalogue import METHODS, NEURONS, TOPK
from cdtrack.domain.errors import CdtrackError, suggestion
from cdtrack.domain.plan import Budget, Condition, Model, PlannedMethod
from cdtrack.study import spec
from cdtrack.study.dictionaries import hook_points, saved
from cdtrack.study.dictionaries.saved import Saved
from cdtrack.study.models.checkpoints import Warn

# topk's K in widths, where the study gives none.
EXPANSION = 4


class Methods:
    def __init__(self, path: Path, study: spec.Study, warn: Warn) -> None:
        """Reads each saved dictionary. `path` is the study file's."""
        self._path, self._study = path, study
        self.saved: list[Saved] = []
        for index, entry in enumerate(study.dictionaries):
            try:
                self._check_place(entry)
                self.saved.append(saved.find(entry))
                self._check_others(*reversed(self.saved))
            except CdtrackError as error:
                raise self._error(index, error) from None

    @cached_property
    def _plug_ins(self) -> dict[str, str]:
        """Their ids, by name."""
        return {entry.name: key for key, entry in methods.plug_ins().items()}

    def check(self, model: Model, is_growing: bool = False) -> None:
        """A model that is being trained may still get the checkpoint that an entry names."""
        own = [index for index, autoencoder in enumerate(self.saved) if autoencoder.entry.model == model.name]
        for index in own:
            try:
                _check_fit(self.saved[index], model, is_growing)
                self.saved[index] = self.saved[index].for_model(model.shape.model_type)
            except CdtrackError as error:
                raise self._error(index, error) from None
        if not own and set(self._study.methods) <= {autoencoder.entry.name for autoencoder in self.saved}:
            raise CdtrackError(
                f"{self._path}: no method serves {model.name}. Add one, or a [[dictionaries]] table for it."
            )

    def of_series(self, model: Model, condition: Condition, budget: Budget) -> tuple[PlannedMethod, ...]:
        return tuple(
            method
            for layer in model.layers_at(condition.site)
            for name in self._study.methods
            for method in self._at(name, layer, model, condition, budget)
        )

    def _at(
        self, name: str, layer: int, model: Model, condition: Condition, budget: Budget
    ) -> Iterator[PlannedMethod]:
        if any(autoencoder.entry.name == name for autoencoder in self.saved):
            if here := [
                autoencoder
                for autoencoder in self.saved
                if _place(autoencoder.entry) == (name, model.name, condition.site, layer)
            ]:
                ids = {autoencoder.entry.checkpoint: methods.of_saved(autoencoder.id) for autoencoder in here}
                yield PlannedMethod(name, layer, Budget(k=here[0].k), ids)
        elif name == NEURONS:
            yield PlannedMethod(name, layer, Budget(k=model.shape.width), {None: name})
        elif name == TOPK:
            given = self._study.topk
            k = given.concepts or budget.k or EXPANSION * model.shape.width
            if given.active > k:
                raise CdtrackError(
                    f"{self._path}: topk.active is {given.active}, but {model.name} has K = {k}. Lower it, or set `concepts` under [topk]."
                )
            yield PlannedMethod(
                name, layer, Budget(k=k), {None: methods.of_topk(given.model_dump(exclude={"concepts"}))}
            )
        else:
            yield PlannedMethod(
                name, layer, budget, {None: name if name in METHODS else self._plug_ins[name]}
            )

    def _check_place(self, entry: spec.SavedDictionary) -> None:
        names = [model.name for model in self._study.models]
        if entry.name not in self._study.methods:
            raise CdtrackError(f"it is not among the study's methods. Add {entry.name!r} to `methods`.")
        if entry.model not in names:
            raise CdtrackError(f"the study has no model {entry.model!r}. {suggestion(entry.model, names)}")
        if entry.site not in self._study.model(entry.model).sites:
            raise CdtrackError(
                f"{entry.model} is not measured at that site. Add {entry.site!r} to its `sites`."
            )

    @staticmethod
    def _check_others(new: Saved, *others: Saved) -> None:
        for other in (
            autoencoder for autoencoder in others if _place(autoencoder.entry) == _place(new.entry)
        ):
            if other.entry.checkpoint == new.entry.checkpoint:
                raise CdtrackError(
                    "another entry has the same name, model, site, layer and checkpoint. Rename one."
                )
            if other.k != new.k:
                raise CdtrackError(
                    f"it has {new.k:,} concepts, and another checkpoint's has {other.k:,}. Give them two names."
                )

    def _error(self, index: int, error: CdtrackError) -> CdtrackError:
        entry = self._study.dictionaries[index]
        return CdtrackError(f"{self._path}: dictionaries[{index}] ({entry.name}): {error}")


def _place(entry: spec.SavedDictionary) -> tuple[str, str, str, int]:
    return entry.name, entry.model, entry.site, entry.layer


def _check_fit(autoencoder: Saved, model: Model, is_growing: bool) -> None:
    entry, labels = autoencoder.entry, [checkpoint.label for checkpoint in model.checkpoints]
    if autoencoder.width != model.shape.width:
        raise CdtrackError(
            f"{autoencoder.origin} reads a width of {autoencoder.width}, but {model.name} has {model.shape.width}. Check `model`."
        )
    if autoencoder.hook_point:
        try:
            site, layer = hook_points.site_of(autoencoder.hook_point, model.shape.model_type)
        except CdtrackError as error:
            raise CdtrackError(f"{autoencoder.origin} cannot be used: {error}.") from None
        layer = entry.layer if layer is None else layer
        if (site, layer) != (entry.site, entry.layer):
            raise CdtrackError(
                f'its hook point is {autoencoder.hook_point}. Write site = "{site}" and layer = {layer}, or name another autoencoder.'
            )
    if entry.layer not in model.layers:
        raise CdtrackError(
            f"{model.name} is measured at the layers {model.layers}. List {entry.layer} in its `layers`."
        )
    if entry.checkpoint and entry.checkpoint not in labels and not is_growing:
        raise CdtrackError(
            f"{model.name} has no checkpoint {entry.checkpoint!r}. {suggestion(entry.checkpoint, labels)}"
        )
