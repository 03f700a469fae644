"""The plain forward hook: slow and obviously right. It is replay's reference, and its fallback."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import edited


def run(model: Any, batch: Batch) -> Any:
    return model(input_ids=batch.input_ids, attention_mask=batch.attention_mask)


def intervention(anatomy: Anatomy, batch: Batch, layer: int, activation: Tensor) -> AbstractContextManager:
    """Puts `activation` (rows, d) in place of the site's output at the changed positions."""
    return edited(anatomy.sites[layer], lambda output: batch.with_changed(output, activation))


def logits(anatomy: Anatomy, batch: Batch, layer: int = 0, activation: Tensor | None = None) -> Tensor:
    """(measured positions, V), from the model's own forward pass and head."""
    change = nullcontext() if activation is None else intervention(anatomy, batch, layer, activation)
    # Only those reach the output layer: the table for all positions would take gigabytes.
    only_measured = anatomy.model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: batch.at_measured(inputs[0])[:, None]
    )
    with change, only_measured:
        return run(anatomy.model, batch).logits[:, 0]


def read(anatomy: Anatomy, batch: Batch) -> tuple[list[Tensor], Tensor]:
    """Each block's activations at the changed positions, and the last block's output at every token."""
    activations, finals = list[Tensor](), list[Tensor]()
    with ExitStack() as stack:
        for site in anatomy.sites:
            stack.enter_context(edited(site, lambda output: activations.append(batch.at_changed(output))))
        stack.enter_context(edited(anatomy.blocks[-1], finals.append))
        run(anatomy.model.base_model, batch)
    return activations, finals[0]


class HookRecording:
    """Keeps only what it read, and runs every block on every token for each variant."""

    def __init__(self, anatomy: Anatomy, batch: Batch, _first_layer: int | None = None) -> None:
        self._anatomy, self._batch = anatomy, batch
        self.activations, final = read(anatomy, batch)
        self.final = batch.at_measured(final)
        self.nbytes = sum(part.nbytes for part in (*self.activations, self.final))

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        if self._batch.changed is not None:
            return torch.stack([self._final(self._batch, layer, one) for one in variants.unbind(1)], 1)
        return self._final(self._batch.repeated(variants.shape[1]), layer, variants.flatten(0, 1)).view_as(
            variants
        )

    def _final(self, batch: Batch, layer: int, activation: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with (
            intervention(self._anatomy, batch, layer, activation),
            edited(self._anatomy.blocks[-1], seen.append),
        ):
            run(self._anatomy.model.base_model, batch)
        return batch.at_measured(seen[0])
