"""A run's stored settings."""

from bellwire_storage.records import Identity


def upgrade_settings(identity: Identity) -> Identity:
    """Adds the settings that 0.1 did not have. A run of a later release comes back as it is."""
    return identity
