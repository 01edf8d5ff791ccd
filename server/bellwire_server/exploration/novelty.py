"""The networks that measure how new an observation is. They are not part of a published version."""

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.tensors import Array
from bellwire_server.models.approximators import Network, Shape
from bellwire_server.models.flat import Flat
from bellwire_server.models.layout import Layout
from bellwire_server.models.moments import Moments
from bellwire_server.models.policies import Policy
from bellwire_server.models.torsos import Composite, built_in
from bellwire_server.operators.novelty import lifelong_novelty
from bellwire_server.settings.table import Settings

HIDDEN = 64
WIDTH = 16


class Embedding(nn.Module):
    def __init__(self, observations: Layout, padded: bool) -> None:
        super().__init__()
        self.encoder = built_in(observations, normalize=True, padded=padded)
        self.network = Network([self.encoder.size, HIDDEN, HIDDEN, WIDTH], self.encoder.lookup, 0)

    def forward(self, observations: Tensor) -> Tensor:
        return self.network.forward(self.encoder.forward(observations))


class Novelty(Flat):
    """Inverse dynamics for episodic novelty, and random network distillation for lifelong novelty.

    `guess` predicts the action from the `embedding` of the observations before and after it, which trains
    the embedding to keep what an agent can control. `predictor` learns to match the `fixed` random network,
    and its error is greatest on observations that it has seldom seen.
    """

    def __init__(
        self, observations: Layout, actions: Layout, settings: Settings, device: torch.device
    ) -> None:
        super().__init__()
        self._settings = settings
        padded = settings.images == "padded"
        if settings.episodic:
            self.embedding = Embedding(observations, padded)
            self.guess = Policy(Shape(3 * WIDTH, False, [HIDDEN]), actions)
        if settings.lifelong:
            self.predictor = Embedding(observations, padded)
            self.fixed = Embedding(observations, padded).requires_grad_(False)
            self.errors = Moments(1, memory=5000)
        self.flatten(device)

    def initialize(self, random: np.random.Generator) -> None:
        for name, module in self.named_modules():
            if isinstance(module, Composite):
                module.initialize(random)
            elif isinstance(module, Network):
                module.initialize(random, last=not name.startswith("guess"))

    def rate(self, part: str) -> float:
        """A part's learning rate. The embedding's is lower, or it would soon confuse new states with old."""
        return self._settings.novelty_learning_rate * (0.1 if part == "embedding" else 1)

    def embed(self, observations: Array) -> Tensor:
        return self.embedding.forward(torch.from_numpy(observations).to(self.flat.device))

    def observe(self, observations: Tensor, weights: Tensor) -> None:
        for module in self.children():
            if isinstance(module, Embedding):
                module.encoder.observe(observations, weights, pace=weights.new_ones(()))

    def lifelong(self, observations: Tensor, weights: Tensor | None) -> Tensor:
        """Each row's lifelong novelty. With `weights`, the rows also update the errors' moments."""
        # The root is taken, or the few largest errors would dominate the deviation and hide all the others.
        errors = self._squared_errors(observations).sqrt()
        if weights is not None:
            self.errors.observe(errors, weights)
        return lifelong_novelty(self.errors.standardize(errors))

    def losses(self, observations: Tensor, actions: Tensor, following: Tensor) -> dict[str, Tensor]:
        losses = {}
        if self._settings.episodic:
            before, after = self.embedding.forward(torch.cat([observations, following])).chunk(2)
            guessed = self.guess.forward(torch.cat([before, after, after - before], 1), None)
            losses["inverse_loss"] = -guessed.log_prob(actions).mean()
        if self._settings.lifelong:
            losses["distillation_loss"] = self._squared_errors(following).mean()
        return losses

    def _squared_errors(self, observations: Tensor) -> Tensor:
        return (
            (self.predictor.forward(observations) - self.fixed.forward(observations))
            .square()
            .sum(1, keepdim=True)
        )
