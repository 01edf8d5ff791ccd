"""The update rules, one file each. docs/rules.md is their manual."""

from bellwire_server.rules.actor_critic import ActorCritic
from bellwire_server.rules.monte_carlo import MonteCarlo
from bellwire_server.rules.off_policy import OffPolicy
from bellwire_server.rules.policy_gradient import PolicyGradient
from bellwire_server.rules.retrace import Retrace
from bellwire_server.rules.rule import Rule
from bellwire_server.rules.td import TD

RULES: dict[str, type[Rule]] = {
    "monte_carlo": MonteCarlo,
    "td": TD,
    "policy_gradient": PolicyGradient,
    "actor_critic": ActorCritic,
    "retrace": Retrace,
    "off_policy": OffPolicy,
}
