"""Works out the answers to GetPolicy and GetValues, under the names of the replies' fields."""

import torch
from torch import Tensor

from bellwire_server.models.critics import DiscreteQ
from bellwire_server.models.model import Model
from bellwire_server.models.twin_critic import TwinQ
from bellwire_server.operators import backups


def policy(model: Model, arm: int, features: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
    """The best action of the policy that acts, and that policy's distribution."""
    if model.policy is not None:
        return model.policy.forward(features, masks).describe()
    q = model.q(features)
    greedy = model.probs("greedy", features, masks, q)[:, :, arm].argmax(1, keepdim=True)
    return {"actions": greedy, "probs": model.probs("epsilon_greedy", features, masks, q)[:, :, arm]}


def values(
    model: Model, evaluated: str, arm: int, features: Tensor, masks: Tensor | None, actions: Tensor | None
) -> dict[str, Tensor]:
    """V, and for a Q critic also Q and advantages. V is then the mean of Q under the `evaluated` policy."""
    critic = model.critic
    assert critic is not None
    if isinstance(critic, DiscreteQ | TwinQ) and model.actions.one_choice:
        q = critic.all(features)
        probs = model.probs(evaluated, features, masks, q)[:, :, arm]
        if model.value_range is not None:
            greedy = probs if evaluated == "greedy" else model.probs("greedy", features, masks, q)[:, :, arm]
            q = model.value_range.clamp_q(q, greedy[:, :, None])
        heads = {"v": backups.expectation(q, probs), "q": q}
    elif model.settings.critic == "q":
        heads = {"v": model.bounded(critic.expected(features, model.distribution(features, masks)))}
        if actions is not None:
            heads["q"] = model.bounded(critic.forward(features, actions))
    else:
        heads = {"v": model.bounded(critic.forward(features))}
    answer = {}
    for name, column in heads.items():
        for label, head in by_head(model, arm, name, column).items():
            answer[label] = head.where(masks, -torch.inf) if masks is not None and head.ndim == 2 else head
    if "q" in answer:
        answer["advantages"] = (answer["q"].t() - answer["v"]).t()
    return answer


def by_head(model: Model, arm: int, name: str, column: Tensor) -> dict[str, Tensor]:
    """One arm's mixed value under `name`, and its extrinsic and intrinsic values if it has two heads."""
    answer = {name: model.arms.mix(column)[..., arm]}
    if model.arms.heads == 2:
        answer |= {
            f"extrinsic_{name}": column[..., arm],
            f"intrinsic_{name}": column[..., model.arms.count + arm],
        }
    return answer
