"""A study's model, resolved to checkpoints that cannot change."""

import logging
import re
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cdtrack.errors import CdtrackError
from cdtrack.study import architecture, snapshots, spec
from cdtrack.study.architecture import Incomplete, Shape, Tokenizer
from cdtrack.study.identity import digest, file_digest
from cdtrack.study.snapshots import Snapshot

log = logging.getLogger(__name__)

_TRAINER_FOLDER = re.compile(r"checkpoint-(\d{1,18})")
_STEP = re.compile(r"(?:step|checkpoint)[-_]?(\d{1,18})(?![\dkKmM])")
_WRITTEN_LAST = "trainer_state.json"


@dataclass(frozen=True)
class Checkpoint:
    label: str
    step: int | None
    id: str  # the hub commit, or a digest of the files
    location: str
    host: str = ""  # empty for the hub
    files: dict[str, str | None] | None = None  # name: SHA-256, in a folder. None if it is already stored
    download: int | None = 0  # bytes; None if the hub does not say


@dataclass(frozen=True)
class Model:
    spec: spec.Model
    shape: Shape
    layers: list[int]
    checkpoints: list[Checkpoint]
    tokenizers: list[Tokenizer]  # the candidates, best first
    scanned: bool  # whether the checkpoints are those that a folder happened to hold

    @property
    def origin(self) -> str | None:
        return self.spec.repo or self.spec.path


def spread(count: int, blocks: int) -> list[int]:
    """floor(i (L-1) / (n-1) + ½), in integers."""
    if count >= blocks:
        return list(range(blocks))
    if count == 1:
        return [blocks - 1]
    return [(2 * i * (blocks - 1) + count - 1) // (2 * (count - 1)) for i in range(count)]


def resolve(model: spec.Model, tokens: int, folder: Path, place: str) -> Model:
    """`place` is the model's, for messages; `folder` is the study file's."""
    try:
        scanned = _scan(Path(model.path)) if model.path and not model.checkpoints else []
        found = scanned or list(_listed(model))
        if repeated := [label for label, n in Counter(label for label, _, _ in found).items() if n > 1]:
            raise CdtrackError(f"two checkpoints are called {repeated[0]!r}. Give each its own `label`.")
        files = [architecture.weight_files(snapshot) for _, _, snapshot in found]
        shapes = [architecture.shape(snapshot, model.kind) for _, _, snapshot in found]
        for (label, _, _), shape in zip(found, shapes, strict=True):
            _check_shape(shape, shapes[-1], label, tokens)
        tokenizers = _tokenizers(model, [snapshot for _, _, snapshot in found], folder)
    except CdtrackError as error:
        raise CdtrackError(f"{place} ({model.name}): {error}") from error

    blocks = shapes[-1].blocks
    layers = spread(model.layers, blocks) if isinstance(model.layers, int) else sorted(model.layers)
    if layers[-1] >= blocks:
        raise CdtrackError(f"{place}.layers has {layers[-1]}, but {model.name} has blocks 0 to {blocks - 1}.")
    checkpoints = [_pinned(*one, names) for one, names in zip(found, files, strict=True)]
    return Model(model, shapes[-1], layers, checkpoints, tokenizers, bool(scanned))


def _scan(run: Path) -> list[tuple[str, int | None, Snapshot]]:
    """The whole checkpoint-N folders, by number."""
    numbered = [
        (int(match[1]), snapshots.of_folder(path))
        for path in (run.iterdir() if run.is_dir() else ())
        if (match := _TRAINER_FOLDER.fullmatch(path.name)) and path.is_dir()
    ]
    from_trainer = any(
        name in one.sizes for _, one in numbered for name in (_WRITTEN_LAST, "training_args.bin")
    )
    whole: list[tuple[str, int | None, Snapshot]] = []
    for step, snapshot in sorted(numbered, key=lambda pair: (pair[0], pair[1].location)):
        try:
            architecture.weight_files(snapshot)
            if from_trainer and _WRITTEN_LAST not in snapshot.sizes:
                raise Incomplete(f"{snapshot.label} has no {_WRITTEN_LAST}, which Trainer writes last.")
            whole.append((Path(snapshot.location).name, step, snapshot))
        except Incomplete as error:
            log.warning("Skipped a half-written checkpoint. %s", error)
    if numbered and not whole:
        raise Incomplete(f"{run} has no completely written checkpoint. Wait for one.")
    return whole


def _listed(model: spec.Model) -> Iterator[tuple[str, int | None, Snapshot]]:
    for given in model.checkpoints or [spec.Checkpoint()]:
        entry = spec.Checkpoint(revision=given) if isinstance(given, str) else given
        if repo := None if entry.path else entry.repo or model.repo:
            if not (entry.repo or entry.revision) and model.checkpoints:
                # Taking `main` here would put the final model under an early checkpoint's label.
                raise CdtrackError(
                    f"the checkpoint {entry.label!r} names no `revision`, `repo` or `path`. Add one."
                )
            snapshot = snapshots.of_repository(repo, entry.revision or "main")
            name = entry.revision or entry.repo or "main"
        else:
            path = Path(entry.path or Path(str(model.path), entry.revision or entry.label or ""))
            snapshot, name = snapshots.of_folder(path), entry.revision or path.name
        step = _STEP.search(name)
        yield (
            entry.label or name,
            entry.step if entry.step is not None or not step else int(step[1]),
            snapshot,
        )


def _check_shape(shape: Shape, last: Shape, label: str, tokens: int) -> None:
    if replace(shape, longest_input=None) != replace(last, longest_input=None):
        raise CdtrackError(
            f"{label} is a {shape.kind} {shape.model_type} of {shape.blocks} blocks and width {shape.width}, but the "
            f"last checkpoint is a {last.kind} {last.model_type} of {last.blocks} and {last.width}. "
            "List them as two models."
        )
    if shape.longest_input and tokens > shape.longest_input:
        raise CdtrackError(
            f"data.tokens is {tokens}, but {label} takes at most {shape.longest_input}. Lower it."
        )


def _tokenizers(model: spec.Model, checkpoints: list[Snapshot], folder: Path) -> list[Tokenizer]:
    if model.tokenizer:
        path = spec.beside(folder, model.tokenizer)
        is_folder = path.exists() or model.tokenizer.startswith((".", "/", "~"))
        places = [
            snapshots.of_folder(path)
            if is_folder
            else snapshots.of_repository(model.tokenizer, "main", "tokenizer_config.json")
        ]
    else:
        runs = dict.fromkeys(
            Path(one.location).parent
            for one in checkpoints
            if _TRAINER_FOLDER.fullmatch(Path(one.location).name) and not one.commit
        )
        places = [
            *checkpoints,
            *map(snapshots.of_folder, [Path(model.path)] if model.path else []),
            *map(snapshots.of_folder, runs),
        ]
    found = {tokenizer.id: tokenizer for tokenizer in map(architecture.tokenizer, places) if tokenizer}
    if not found:
        raise CdtrackError(
            f"{places[0].label} has no tokenizer files. Set `tokenizer` to the folder or repository of the "
            "tokenizer that the model was trained with."
        )
    return list(found.values())


def _pinned(label: str, step: int | None, snapshot: Snapshot, names: list[str]) -> Checkpoint:
    if snapshot.commit:
        sizes = [snapshot.sizes[name] for name in names]
        size = None if None in sizes else sum(filter(None, sizes))
        return Checkpoint(label, step, snapshot.commit, snapshot.location, "", dict.fromkeys(names), size)
    files: dict[str, str | None] = {name: file_digest(snapshot.file(name)) for name in names}
    return Checkpoint(label, step, digest(files=files), snapshot.location, socket.gethostname(), files)
