"""A network for a Box of shape [items, features], whose output does not depend on the items' order.

Install it beside the server with `pip install examples/network`, and make a run with model="set".
"""

from torch import nn


class SetNetwork(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(space.shape[1], 32), nn.ReLU(), nn.Linear(32, 32))

    def forward(self, observations):
        return self.each(observations).amax(1)
