"""Upgrades a run's stored settings."""

from google.protobuf.json_format import ParseDict

from bellwire.spaces import from_message
from bellwire.v1.space_pb2 import Space
from bellwire_server.models.layout import Layout
from bellwire_storage.records import Identity


def upgrade_settings(identity: Identity) -> Identity:
    """Adds the settings that 0.1 did not have. A later run has `outlier_ratio`, and is left as it is."""
    stored = identity.settings
    if "outlier_ratio" in stored:
        return identity
    added: dict[str, object] = {"outlier_ratio": 10_000.0}
    if stored["rule"] in ("actor_critic", "policy_gradient") and stored["model"] != "table":
        added["max_kl"] = 0.05
    space = from_message(ParseDict(identity.observation_space, Space()))
    if Layout.of_observations(space, stored["model"]).images:
        added["images"] = "cropped"
    return identity._replace(settings=stored | added)
