"""The engine's one kind of error."""

import torch
from torch import Tensor


class EngineError(Exception):
    """The model or the data rule this computation out. Another attempt would fail too, so a worker does not retry."""


def require_finite(values: Tensor, what: str) -> Tensor:
    # Any NaN or infinity shows in the minimum or the maximum, which need no copy of a table that may outgrow memory.
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise EngineError(f"Non-finite values in {what}. If training diverged, leave this checkpoint out.")
    return values
