"""The least and the most that any return can be, given the rewards that have been seen."""

import torch
from torch import Tensor

from bellwire_server.experience.tape import TERMINAL, Tape, following
from bellwire_server.models.arms import Arms


def extremes(known: Tensor, tape: Tape) -> Tensor:
    """[least and most, of steps that go on and of those that terminate, heads], with the tape's taken in."""
    rewards, ends = tape.rewards * tape.weights(), following(tape.roles == TERMINAL)
    kinds = torch.stack([rewards * ~ends, rewards * ends])
    return torch.stack([known[0].minimum(kinds.amin(1)), known[1].maximum(kinds.amax(1))])


def bounded(targets: Tensor, rewards: Tensor, arms: Arms, gamma: float) -> Tensor:
    """V ≤ max(r + γV, r_end), and so V ≤ max(r / (1 − γ), r_end). The same holds from below.

    A standardised critic's noise grows with its values, and a greedy backup turns noise into more value.
    Where rewards are rare, nothing else stops that.
    """
    going, ending = (arms.by_head(each) for each in rewards.unbind(1))
    for_ever = going / (1 - arms.gammas(gamma) + 1e-12)
    return targets.clamp(for_ever[0].minimum(ending[0]), for_ever[1].maximum(ending[1]))
