"""Brings the settings, checkpoints and uploads that Bellwire 0.1 stored up to today's format."""

from bellwire_server.format_1.learner import upgrade_learner
from bellwire_server.format_1.run import upgrade_run, upgrade_upload
from bellwire_server.format_1.settings import upgrade_settings
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Contents

__all__ = ["upgrade_checkpoint", "upgrade_settings", "upgrade_upload"]


def upgrade_checkpoint(checkpoint: Contents, spec: RunSpec) -> Contents:
    """Takes a checkpoint of format 1, and returns it as today's code would have written it."""
    return upgrade_run(upgrade_learner(checkpoint, spec))
