"""The Python SDK of the Bellwire reinforcement-learning server. Start with `connect`."""

from bellwire.agents import Agent, Agents
from bellwire.client import Client, connect
from bellwire.errors import Error
from bellwire.play import Played
from bellwire.results import Checkpoint, Episode, Metric, Policy, RunInfo, Update, Values
from bellwire.run import Run
from bellwire.spaces import Box, Discrete

__all__ = [
    "Agent",
    "Agents",
    "Box",
    "Checkpoint",
    "Client",
    "Discrete",
    "Episode",
    "Error",
    "Metric",
    "Played",
    "Policy",
    "Run",
    "RunInfo",
    "Update",
    "Values",
    "connect",
]
