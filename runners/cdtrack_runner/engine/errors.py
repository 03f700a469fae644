import torch
from torch import Tensor


class EngineError(Exception):
    """The model or the data rule this computation out, so another attempt would fail too."""


def require_finite(values: Tensor, what: str) -> Tensor:
    if not torch.isfinite(values).all():
        raise EngineError(f"Non-finite values in {what}. If training diverged, leave this checkpoint out.")
    return values
