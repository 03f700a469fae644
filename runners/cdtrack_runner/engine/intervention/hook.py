"""The plain forward hook: slow and obviously right. It is replay's reference, and its fallback."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import edited


def run(model: Any, batch: Batch) -> Any:
    return model(input_ids=batch.input_ids, attention_mask=batch.attention_mask)


def intervention(anatomy: Anatomy, batch: Batch, layer: int, activation: Tensor) -> AbstractContextManager:
    """Puts `activation` (n, d) in place of the site's output at each target position."""
    return edited(anatomy.sites[layer], lambda output: batch.with_target(output, activation))


def logits(anatomy: Anatomy, batch: Batch, layer: int = 0, activation: Tensor | None = None) -> Tensor:
    """(n, V), from the model's own forward pass and head."""
    change = nullcontext() if activation is None else intervention(anatomy, batch, layer, activation)
    # Only the target reaches the output layer: the table for all positions would take gigabytes.
    only_target = anatomy.model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: batch.at_target(inputs[0])[:, None]
    )
    with change, only_target:
        return run(anatomy.model, batch).logits[:, 0]


class HookRecording:
    """Keeps nothing, and runs every block on every token for each variant."""

    nbytes = 0

    def __init__(self, anatomy: Anatomy, batch: Batch) -> None:
        self._anatomy, self._batch = anatomy, batch
        seen: list[Tensor] = []
        with ExitStack() as stack:
            for module in (*anatomy.sites, anatomy.blocks[-1]):
                stack.enter_context(edited(module, lambda output: seen.append(batch.at_target(output))))
            run(anatomy.model.base_model, batch)
        *self.activations, self.final = seen

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        batch = self._batch.repeated(variants.shape[1])
        seen: list[Tensor] = []
        with (
            intervention(self._anatomy, batch, layer, variants.flatten(0, 1)),
            edited(self._anatomy.blocks[-1], seen.append),
        ):
            run(self._anatomy.model.base_model, batch)
        return batch.at_target(seen[0]).view_as(variants)
