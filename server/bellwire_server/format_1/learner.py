"""The learner's part of a checkpoint."""

from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Contents


def upgrade_learner(checkpoint: Contents, spec: RunSpec) -> Contents:
    return checkpoint
