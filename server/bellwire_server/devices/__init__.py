"""Runs tensor code on a CPU, or as CUDA graphs on a GPU."""

from bellwire_server.devices.device import choose, enter, failure, has_room, to_array
from bellwire_server.devices.graphs import Graphs

__all__ = ["Graphs", "choose", "enter", "failure", "has_room", "to_array"]
