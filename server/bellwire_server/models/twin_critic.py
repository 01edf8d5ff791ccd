"""The critic of the off-policy actor-critic: two Q networks, for any action space."""

import torch
from torch import Tensor, nn

from bellwire_server.models.approximators import Shape
from bellwire_server.models.arms import Arms
from bellwire_server.models.critics import Critic, fixed_draws
from bellwire_server.models.distributions import Distribution, choices_and_floats
from bellwire_server.models.ensembles import Ensemble
from bellwire_server.models.layout import Layout
from bellwire_server.models.policies import bounds_of
from bellwire_server.operators import histograms
from bellwire_server.operators.histograms import ATOMS

# The two kinds of value that each network learns.
PLAIN, CONTROL = 0, 1


class TwinQ(Critic):
    """Q(s, a) = B(s, floats) + Σ_i A_i(s, floats)[choice i], by each of two networks.

    An action's floats are inputs, and each value of each of its choices has an output. So the mean of Q
    over a policy's choices is exact, however many there are.

    Each network learns two kinds of value on one trunk. The PLAIN one is the policy's expected return, and
    its mean over the two networks answers queries. The CONTROL one is what the policy climbs, and may be
    biased where that makes learning faster or safer. If there are floats, its B is the mean of a histogram.
    That is steadier than a linear output, but it is neither as precise nor unbounded.
    """

    atoms: Tensor
    positions: Tensor
    bounds: Tensor
    draws: Tensor
    offsets: Tensor

    def __init__(
        self, shape: Shape, arms: Arms, normalize: bool, transform: bool, actions: Layout, scale: float | None
    ) -> None:
        self._actions = actions
        super().__init__(
            shape, arms, normalize, transform, outputs=1 + actions.choices, extra=actions.numbers
        )
        self.register_buffer("atoms", histograms.atoms(), persistent=False)
        self.register_buffer("positions", histograms.positions(), persistent=False)
        self.register_buffer("offsets", torch.from_numpy(actions.offsets), persistent=False)
        if actions.numbers:
            self.register_buffer("bounds", bounds_of(actions, scale), persistent=False)
            self.register_buffer("draws", fixed_draws(actions.numbers), persistent=False)

    def build_approximator(self, shape: Shape, arms: Arms, outputs: int, extra: int) -> Ensemble:
        """Its outputs are the terms in order. A histogram's logits come last, in place of their term."""
        return Ensemble(
            shape, (2 * outputs + (ATOMS - 1 if extra else 0)) * arms.heads, members=2, extra=extra
        )

    def terms(self, features: Tensor, floats: Tensor | None) -> Tensor:
        """B and then every A, as [networks, rows, 1 + choices, kinds, heads], in the approximator's units."""
        if floats is None:
            return torch.unflatten(self.approximator.forward(features), 2, (-1, 2, self.heads))
        return self._joined(*self._outputs(features, floats))

    def losses(self, features: Tensor, actions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's loss for `targets` of [rows, kinds, heads], and the `terms` for these actions.

        A histogram learns the CONTROL target by cross-entropy, and the A's learn what it leaves.
        """
        chosen, floats = self.split(actions)
        targets = self.inside(targets)
        cross_entropy: Tensor | float = 0.0
        if floats is None:
            terms = self.terms(features, None)
        else:
            linear, logits = self._outputs(features, floats)
            terms = self._joined(linear, logits.detach())
            probs = histograms.histograms(targets[:, CONTROL], self.positions)
            cross_entropy = -(probs * logits.log_softmax(3)).sum((0, 2, 3))
        squares = (self.total(terms, chosen) - targets).square().sum((0, 2, 3))
        return (squares / 2 + cross_entropy)[:, None], terms.detach()

    def _outputs(self, features: Tensor, floats: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the linear outputs, and the logits as [networks, rows, heads, atoms]."""
        _, _, centre, radius = self.bounds.unbind()
        outputs = self.approximator.forward(features, (floats - centre) / radius)
        linear, logits = outputs.tensor_split([outputs.shape[2] - ATOMS * self.heads], 2)
        return linear, torch.unflatten(logits, 2, (self.heads, ATOMS))

    def _joined(self, linear: Tensor, logits: Tensor) -> Tensor:
        plain, advantages = linear.tensor_split([self.heads], 2)
        terms = torch.cat([plain, logits.softmax(3) @ self.atoms, advantages], 2)
        return torch.unflatten(terms, 2, (-1, 2, self.heads))

    def total(self, terms: Tensor, probs: Tensor | None) -> Tensor:
        """The mean of Q over choices with these probabilities, as [networks, rows, kinds, heads]."""
        if probs is None:
            return terms.squeeze(2)
        shares = nn.functional.pad(probs, (1, 0), value=1.0)
        return (terms * shares[:, :, None, None]).sum(2)

    def split(self, actions: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Returns the actions' choices as probabilities of 0 and 1, and their floats."""
        count = len(self.offsets)
        if not count:
            return None, actions
        chosen = torch.zeros(actions.shape[0], self._actions.choices, device=actions.device)
        chosen = chosen.scatter(1, actions[:, :count].long() + self.offsets, 1.0)
        return chosen, actions[:, count:] if self._actions.numbers else None

    def raw(self, features: Tensor, actions: Tensor | None) -> Tensor:
        assert actions is not None
        chosen, floats = self.split(actions)
        return self.total(self.terms(features, floats), chosen)[:, :, PLAIN].mean(0)

    def all(self, features: Tensor) -> Tensor:
        """Q of every value of a Discrete action, as [rows, actions, heads]."""
        terms = self.terms(features, None)[:, :, :, PLAIN].mean(0)
        return self.in_reward_units(terms[:, :1] + terms[:, 1:])

    def expected(self, features: Tensor, policy: Distribution) -> Tensor:
        choices, floats = choices_and_floats(policy)
        probs = None if choices is None else choices.probs()
        drawn = [None] if floats is None else [floats.sample(noise) for noise in self.draws]
        raw = [self.total(self.terms(features, each), probs)[:, :, PLAIN].mean(0) for each in drawn]
        return self.in_reward_units(torch.stack(raw)).mean(0)

    def _shared_error(self, errors: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
        """The two kinds of value share their moments but not their errors, so no bias is moved for them."""
        return errors.new_zeros(self.heads)

    def _rescale(self, gain: Tensor, shift: Tensor) -> None:
        """A histogram cannot be rescaled. It follows the moments, which are those of the PLAIN targets."""
        bases = 1 if self._actions.numbers else 2
        self.approximator.rescale(gain.repeat(bases + 2 * self._actions.choices), shift.repeat(bases))
