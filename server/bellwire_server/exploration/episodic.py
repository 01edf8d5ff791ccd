"""How unlike an embedding is to those that its episode has already had  (Badia et al. 2020)."""

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.exploration.settings import ExplorationSettings
from bellwire_server.operators.novelty import NEIGHBOURS, episodic_novelty

# An abandoned episode may never say so. The oldest go once there are this many entries to spare.
SPARE_ENTRIES = 2**17
# Distances that are worked out at once.
PIECE = 2**16


class EpisodicMemory:
    """The latest embeddings of every open episode, end to end and sorted by episode."""

    def __init__(self, settings: ExplorationSettings, width: int, device: torch.device) -> None:
        self._size, self._constant = settings.episodic_memory, settings.episodic_constant
        self._episodes = np.zeros(0, np.int64)
        self._ages = np.zeros(0, np.int64)
        self._entries = torch.zeros(0, width, device=device)
        self._mean = np.zeros(2)  # Of the squared distances to neighbours, and how many it is over.

    def score(self, episodes: Array, embeddings: Tensor, last: Array, ended: Array, keep: bool) -> Tensor:
        """Each row's novelty against what came before it in its episode.

        A sequence's `last` row begins the next one too. So it is scored as a last row, and kept as a first.
        The `ended` episodes are forgotten.
        """
        known = len(self._episodes)
        episodes, kept = (
            np.concatenate([self._episodes, episodes]),
            np.concatenate([np.ones(known, bool), ~last]),
        )
        entries, order = torch.cat([self._entries, embeddings]), episodes.argsort(kind="stable")
        earlier = np.empty_like(order)
        earlier[order] = kept[order].cumsum() - kept[order]
        order = order[kept[order]]
        owners, memory = episodes[order], entries[torch.from_numpy(order)]
        # A row's neighbours are the entries just before it, back to its episode's first.
        ends = earlier[known:]
        counts = np.minimum(ends - owners.searchsorted(episodes[known:]), self._size)
        counts[np.roll(last, 1)] = 0
        distances = _nearest(embeddings, memory, ends, counts)

        found = distances.isfinite()
        count = self._mean[1] + found.sum().item()
        mean = (self._mean.prod() + distances.where(found, 0).sum().item()) / max(count, 1)
        if keep:
            self._mean = np.array([mean, min(count, 1e5)])
            ages = np.concatenate([self._ages + 1, np.zeros(len(last), np.int64)])[order]
            recent = owners.searchsorted(owners, "right") - np.arange(len(owners)) <= self._size
            rows = np.flatnonzero(recent & ~np.isin(owners, ended))
            room = SPARE_ENTRIES + 8 * self._size * int(last.sum())
            rows = np.sort(rows[ages[rows].argsort(kind="stable")[:room]]) if len(rows) > room else rows
            self._episodes, self._ages, self._entries = (
                owners[rows],
                ages[rows],
                memory[torch.from_numpy(rows)],
            )
        return episodic_novelty(distances, mean, self._constant)

    def save(self) -> dict[str, Array]:
        entries = self._entries.cpu().numpy()
        return {"episodes": self._episodes, "ages": self._ages, "entries": entries, "mean": self._mean}

    def restore(self, tensors: dict[str, Array]) -> None:
        self._episodes, self._ages, self._mean = tensors["episodes"], tensors["ages"], tensors["mean"]
        self._entries = torch.from_numpy(tensors["entries"]).to(self._entries.device)


def _nearest(embeddings: Tensor, memory: Tensor, ends: Array, counts: Array) -> Tensor:
    """The least squared distances to the `counts` entries before `ends`, filled up with ∞."""
    back = torch.arange(1, max(int(counts.max()), NEIGHBOURS) + 1, device=memory.device)
    spans = torch.from_numpy(np.stack([ends, counts], 1)).to(memory.device)
    rows, nearest = max(PIECE // len(back), 1), []
    for points, span in zip(torch.split(embeddings, rows), torch.split(spans, rows), strict=True):
        others = torch.embedding(memory, (span[:, :1] - back).clamp_(min=0))
        squares = others.sub_(points[:, None]).square_().sum(2).masked_fill_(back > span[:, 1:], torch.inf)
        nearest.append(squares.topk(NEIGHBOURS, largest=False, sorted=False).values)
    return torch.cat(nearest)
