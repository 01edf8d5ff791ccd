"""The part of a checkpoint that is not the learner's."""

from bellwire_storage.records import Contents


def upgrade_run(checkpoint: Contents) -> Contents:
    return checkpoint
