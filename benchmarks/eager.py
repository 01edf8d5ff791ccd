"""Acting and a Retrace update as they are usually written in PyTorch, on networks of Bellwire's sizes."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.Hardtanh(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 18)
    )


def cnn():
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)
    layers = (layer for each in convolutions for layer in (each, nn.ReLU()))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 256), nn.ReLU(), nn.Linear(256, 18))


@torch.no_grad()
def act(network, observations, device):
    policy = torch.distributions.Categorical(logits=network(torch.from_numpy(observations).to(device) / 255))
    actions = policy.sample()
    return actions.cpu().numpy(), policy.log_prob(actions).cpu().numpy()


class Retrace:
    """Retrace with a Python loop over time. Its one batch stays on the device, so sampling costs nothing."""

    def __init__(self, network, observations, device):
        self.online = network().to(device)
        self.target = network().to(device)
        self.optimizer = torch.optim.Adam(self.online.parameters())
        self.observations = torch.from_numpy(observations).to(device)
        shape = observations.shape[:2]
        self.actions = torch.randint(18, (*shape, 1), device=device)
        self.rewards = torch.rand(shape, device=device)

    def update(self, count):
        shape = (*self.rewards.shape, 18)
        for _ in range(count):
            observations = self.observations.flatten(0, 1) / 255
            q = self.online(observations).view(shape)
            with torch.no_grad():
                target_q = self.target(observations).view(shape)
                best = q.argmax(2, keepdim=True)
                values = target_q.gather(2, best)[..., 0]
                taken = target_q.gather(2, self.actions)[..., 0]
                traces = 0.95 * (best == self.actions)[..., 0]
                targets = [taken[-1]]
                for t in reversed(range(len(taken) - 1)):
                    correction = traces[t + 1] * (targets[-1] - taken[t + 1])
                    targets.append(self.rewards[t] + 0.99 * (values[t + 1] + correction))
            loss = nn.functional.mse_loss(q.gather(2, self.actions)[:-1, :, 0], torch.stack(targets[:0:-1]))
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.online.parameters(), 0.5)
            self.optimizer.step()
        return loss.item()
