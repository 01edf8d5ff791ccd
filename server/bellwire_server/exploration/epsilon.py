"""The schedule of ε-greedy exploration."""

from bellwire_server.settings.table import Settings


def epsilon_after(transitions: int, settings: Settings) -> float:
    """ε once that many transitions have been learned from. It falls in a straight line, and then stays."""
    left = max(1 - transitions / settings.epsilon_steps, 0)
    return settings.epsilon + left * (settings.epsilon_start - settings.epsilon)
