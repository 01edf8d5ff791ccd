"""A run's policy and critic, with everything that one version consists of."""

from typing import ClassVar

import torch
from torch import Tensor

from bellwire.errors import too_much
from bellwire.tensors import Array
from bellwire_server.models.approximators import Shape
from bellwire_server.models.arms import Arms
from bellwire_server.models.critics import BoxQ, Critic, DiscreteQ
from bellwire_server.models.distributions import NEVER, Categorical, Distribution
from bellwire_server.models.encoders import Indices, Vectors
from bellwire_server.models.flat import Flat
from bellwire_server.models.layout import Layout
from bellwire_server.models.memory import Memory
from bellwire_server.models.moments import Moments
from bellwire_server.models.policies import Policy
from bellwire_server.models.ranges import ValueRange
from bellwire_server.models.torsos import Installed, Torso, built_in
from bellwire_server.operators import backups
from bellwire_server.settings.table import Settings

# How many different ε there are, with `epsilon_spread`.
LEVELS = 64
# The most rows that the gradient of a recurrent core flows through, without a replay.
MAX_LANE = 256
# The most rows of one forward pass, and the most numbers that it holds.
MAX_ROWS = 2**21
MAX_ACTIVATIONS = 2**28


class Model(Flat):
    """An encoder, perhaps a recurrent core, and over them a policy, a critic or both.

    The names of its tensors are those of a weights file, and so are part of the contract. Its `settings` are
    those of the run when the model was built, and it reads only the ones that cannot change.
    """

    wants_gpu: ClassVar[bool] = True
    # Whether less than `batch_size` of uploaded experience waits for more.
    waits_for_full_batch: ClassVar[bool] = True
    scales_advantages: ClassVar[bool] = True

    epsilon: Tensor
    exponents: Tensor  # The power to which ε is raised at each level of `epsilon_spread`.

    def __init__(
        self,
        observations: Layout,
        actions: Layout,
        settings: Settings,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.actions = actions
        self.choices = actions.choices  # The width of a mask.
        self.encoder = self.build_encoder(observations)
        self.shape = self.approximator_shape()
        self.memory = None
        self.lane = 1  # How many adjacent rows the gradient flows through.
        if settings.state_size:
            self.lane = settings.window if settings.replay else min(settings.horizon, MAX_LANE) + 1
            self.memory = Memory(
                self.shape.inputs, self.shape.lookup, settings.hidden_size, settings.state_size
            )
            self.shape = Shape(self.memory.size, False, self.shape.hidden, first=False)
        self.arms = Arms(settings.arms, settings.intrinsic_weight, settings.gamma_min)
        self.policy = self.build_policy() if settings.policy == "network" else None
        self.critic = self.build_critic()
        self.advantages = Moments(1, memory=256) if self.policy and self.scales_advantages else None
        self.value_range = ValueRange(self.critic.heads) if self.critic and settings.bound_values else None
        if self.policy is None:
            self.register_buffer("epsilon", torch.tensor([settings.epsilon_start]))
        spread = torch.linspace(0, settings.epsilon_spread, LEVELS if settings.epsilon_spread else 1)
        self.register_buffer("exponents", 1 + spread, persistent=False)
        self.max_rows = self._max_rows(observations)
        self.add_parts()
        self.flatten(device)

    def build_encoder(self, observations: Layout) -> Vectors | Indices | Torso:
        settings = self.settings
        padded = settings.images == "padded"
        if settings.model in ("mlp", "cnn"):
            return built_in(observations, settings.normalize_observations, padded)
        return Installed(observations, settings.normalize_observations, padded, settings.model, settings.seed)

    def approximator_shape(self) -> Shape:
        hidden = [self.settings.hidden_size] * self.settings.hidden_layers
        return Shape(self.encoder.size, self.encoder.lookup, hidden)

    def build_policy(self) -> Policy:
        return Policy(self.shape, self.actions, self.settings.action_scale)

    def build_critic(self) -> Critic | None:
        settings = self.settings
        common = self.shape, self.arms, settings.normalize_returns, settings.value_transform
        if settings.critic == "q" and self.actions.numbers:
            return BoxQ(*common, self.actions, settings.action_scale)
        if settings.critic == "q":
            return DiscreteQ(*common, self.actions, settings.duelling)
        return Critic(*common) if settings.critic == "v" else None

    def add_parts(self) -> None:
        """A rule's subclass adds its further modules here. Each one with parameters gets an optimiser."""

    def _max_rows(self, observations: Layout) -> int:
        """The most rows that one forward pass may have."""
        settings, hidden = self.settings, self.shape.hidden or []
        lookups = len(observations.sizes) if self.encoder.lookup else 1
        outputs = (self.actions.grid + self.actions.numbers) * settings.heads * settings.arms
        width = max(outputs, sum(hidden), lookups * (hidden[0] if hidden else outputs))
        width += 8 * settings.state_size + (
            self.encoder.activations if isinstance(self.encoder, Torso) else 0
        )
        if MAX_ACTIVATIONS // width < 2:
            raise too_much(f"the model holds {width:,} numbers for each row, which is too many to learn with")
        return min(MAX_ROWS, MAX_ACTIVATIONS // width)

    def set_epsilon(self, epsilon: float) -> None:
        """Sets the chance of a random action, if the model acts ε-greedily."""
        if self.policy is None:
            self.epsilon.fill_(epsilon)

    def holds_noise(self) -> bool:
        """Whether agents should now keep their noise for up to `noise_hold` steps."""
        return False

    def bounded(self, values: Tensor) -> Tensor:
        """Clamps the critic's estimates to what the rewards so far could add up to."""
        return values if self.value_range is None else self.value_range.clamp(values)

    def step(self, observations: Tensor, states: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """The features of one observation of each agent and, if there is memory, its next "states"."""
        features = self.encoder.forward(observations)
        if states is None or self.memory is None:
            return features, {}
        features, states = self.memory.step(features, states)
        return features, {"states": states}

    def unroll(
        self, observations: Tensor, states: Tensor | None = None, starts: Tensor | None = None
    ) -> Tensor:
        """The features of sequences that lie end to end. Only memory needs the `states` and `starts`."""
        features = self.encoder.forward(observations)
        if self.memory is None:
            return features
        assert states is not None and starts is not None  # noqa: PT018
        return self.memory.unroll(features, states, starts, self.lane)[0]

    @torch.no_grad()
    def recall(self, observations: Array, lengths: Array, first: Array) -> Array:
        """Works out every row's recurrent state, for sequences of these lengths and these first states."""
        assert self.memory is not None
        features = self.encoder.forward(torch.from_numpy(observations).to(self.flat.device))
        return self.memory.recall(features, lengths, first)

    def q(self, features: Tensor) -> Tensor:
        """Q(s, ·) of a Discrete action, as [rows, actions, heads]."""
        assert isinstance(self.critic, DiscreteQ)
        return self.critic.all(features)

    def probs(self, policy: str, features: Tensor, masks: Tensor | None, q: Tensor) -> Tensor:
        """π(·|s) as [rows, actions, arms], for the "greedy", "epsilon_greedy" or "network" policy.

        The first two follow the mix of `q`'s heads. With `epsilon_spread`, ε is the mean over its levels.
        """
        if policy == "network":
            assert self.policy is not None
            return self.policy.forward(features, masks).describe()["probs"][:, :, None]
        scores = self.arms.mix(q)
        masks = None if masks is None else masks[:, :, None]
        if policy == "greedy":
            return backups.greedy(scores, masks)
        return backups.epsilon_greedy(scores, masks, (self.epsilon**self.exponents).mean())

    def distribution(
        self, features: Tensor, masks: Tensor | None, arms: Tensor | None = None, levels: Tensor | None = None
    ) -> Distribution:
        """The policy that acts, for each row's arm and level of ε. Both are 0 if they are not given."""
        if (policy := self.policy) is not None:
            return policy.forward(features, masks)
        scores = self.arms.mix(self.q(features))
        scores = scores[:, :, 0] if arms is None else scores.take_along_dim(arms[:, None], 2)[:, :, 0]
        epsilon = self.epsilon if levels is None else self.epsilon ** self.exponents[levels]
        return Categorical(backups.epsilon_greedy(scores, masks, epsilon).log().clamp_(min=NEVER))
