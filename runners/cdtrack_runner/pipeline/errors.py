"""The error with which a worker declines a checkpoint."""

from cdtrack.domain.errors import CdtrackError


class CannotRunHere(CdtrackError):
    """This machine cannot run a checkpoint. Another machine may be able to, so no cell counts as failed."""

    def __init__(self, checkpoint_id: str, reason: str) -> None:
        super().__init__(reason)
        self.checkpoint_id = checkpoint_id
