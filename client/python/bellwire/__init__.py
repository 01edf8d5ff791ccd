"""The Python SDK of the Bellwire reinforcement-learning server. Start with `connect` or `connect_async`."""

from bellwire.agents import AsyncAgent, AsyncAgents
from bellwire.blocking import Agent, Agents, Client, Run, Version, connect
from bellwire.client import AsyncClient, connect_async
from bellwire.errors import Error
from bellwire.experience import Trajectory, Transitions
from bellwire.play import Played
from bellwire.results import Arm, Checkpoint, Episode, Metric, Policy, RunInfo, Targets, Update, Values
from bellwire.run import AsyncRun
from bellwire.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from bellwire.version import AsyncVersion

__version__ = "0.2.0"

__all__ = [
    "Agent",
    "Agents",
    "Arm",
    "AsyncAgent",
    "AsyncAgents",
    "AsyncClient",
    "AsyncRun",
    "AsyncVersion",
    "Box",
    "Checkpoint",
    "Client",
    "Dict",
    "Discrete",
    "Episode",
    "Error",
    "Metric",
    "MultiBinary",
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
    "Version",
    "connect",
    "connect_async",
]
