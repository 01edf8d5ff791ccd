"""The update rules, one file each."""

from bellwire_server.rules.actor_critic import ActorCritic
from bellwire_server.rules.rule import Rule

RULES: dict[str, type[Rule]] = {"actor_critic": ActorCritic}
