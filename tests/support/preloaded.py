"""What a worker would spend seconds importing. `services.Worker` forks from a process that has done so."""

import gc
import os
from importlib import import_module

import sqlalchemy.orm

from cdtrack.tracking import client

gc.set_threshold(100_000)
os.environ.update(client.environment(), TRANSFORMERS_VERBOSITY="error")
for _name in (
    "cdtrack.cli",
    "cdtrack.db.connection",
    "cdtrack_runner.worker.loop",
    "cdtrack.cli.output",
    "cdtrack.db.status",
    "mlflow.store.tracking.sqlalchemy_store",
    "sqlalchemy.dialects.postgresql.psycopg",
    "torch._decomp.decompositions_for_jvp",
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt_neox.modeling_gpt_neox",
):
    import_module(_name)
sqlalchemy.orm.configure_mappers()
# Each of these is slow only the first time.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt_neox")
_device = import_module("cdtrack_runner.worker.device")
_device.matmul_rate(_device.choose("cpu"))
# These workers look again sooner than a team's, for cells and for a service that is down.
import_module("cdtrack_runner.worker.loop")._POLL_SECONDS = 0.3
import_module("cdtrack_runner.worker.retry")._LONGEST_PAUSE_SECONDS = 1
gc.freeze()
