"""An objective is one record in the service and one module in the engine."""

import pkgutil

from cdtrack.domain import catalogue, objectives
from cdtrack_runner.engine.masks import objectives as losses


def test_every_record_has_a_loss_and_every_loss_a_record():
    assert {module.name for module in pkgutil.iter_modules(losses.__path__)} == set(objectives.BY_NAME)


def test_no_two_objectives_share_a_colour_or_a_rank():
    records = objectives.BY_NAME.values()
    assert (
        len({record.colour for record in records}) == len({record.rank for record in records}) == len(records)
    )


def test_no_objective_joins_the_defaults_since_it_would_grow_stored_studies():
    assert catalogue.DEFAULT_OBJECTIVES == ("reconstruction", "fixed_head", "downstream", "transfer")
    assert catalogue.DEFAULT_TASK_OBJECTIVES == ("task", "transfer")
