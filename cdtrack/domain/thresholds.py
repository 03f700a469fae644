"""The judgements that a report or an export has to make for the functions that take them as arguments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    min_recovered: float = 0.5
    max_occupancy: float = 0.75
    min_correlation: float = 0.5
    # Of tasks. The view task_onset has the same.
    min_accuracy: float = 0.75
    min_site_share: float = 0.1
    min_faithfulness: float = 0.5


DEFAULTS = Thresholds()
