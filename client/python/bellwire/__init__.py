"""The Python SDK of the Bellwire reinforcement-learning server. Start with `connect`."""

from bellwire.agents import Agent, Agents
from bellwire.client import Client, connect
from bellwire.errors import Error
from bellwire.experience import Trajectory, Transitions
from bellwire.play import Played
from bellwire.results import Checkpoint, Episode, Metric, Policy, RunInfo, Targets, Update, Values
from bellwire.run import Run
from bellwire.spaces import Box, Discrete, MultiDiscrete, Tuple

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
    "MultiDiscrete",
    "Played",
    "Policy",
    "Run",
    "RunInfo",
    "Targets",
    "Trajectory",
    "Transitions",
    "Tuple",
    "Update",
    "Values",
    "connect",
]
