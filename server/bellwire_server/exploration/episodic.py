"""Episodic novelty: how far an observation is from the earlier ones of its episode  (Badia et al. 2020)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.operators.novelty import NEIGHBOURS, episodic_novelty
from bellwire_server.settings.table import Settings

# How many entries the memory may hold beyond its allowance for the episodes in the latest batch. Past that,
# the oldest entries are dropped, because an abandoned episode is never reported as ended.
SPARE_ENTRIES = 2**17
# How many distances are worked out at once.
PIECE = 2**16


class EpisodicMemory:
    """Holds the latest observations of every open episode, sorted by episode.

    They are embedded afresh for each batch, because the embedding changes as it learns. `blank` is an
    array of no observations, which gives their width and dtype.
    """

    def __init__(
        self, settings: Settings, blank: Array, max_bytes: int, embed: Callable[[Array], Tensor]
    ) -> None:
        self._size = settings.episodic_memory
        self._constant = settings.episodic_constant
        self._embed = embed
        self._most = max_bytes // (blank.shape[1] * blank.itemsize)
        self._episodes = self._ages = np.zeros(0, np.int64)
        self._observations = blank
        self._mean = np.zeros(2)  # The mean squared distance to neighbours, and the count behind it.

    def score(self, episodes: Array, observations: Array, last: Array, ended: Array, keep: bool) -> Tensor:
        """Returns each row's novelty against the earlier observations of its episode.

        With `keep`, the rows are stored and the `ended` episodes are forgotten. A sequence's `last` row is
        scored but not stored, as it comes again at the start of the episode's next sequence.
        """
        earlier = np.isin(self._episodes, episodes)
        known = np.count_nonzero(earlier)
        owners = np.concatenate([self._episodes[earlier], episodes])
        kept, order = np.concatenate([np.ones(known, bool), ~last]), owners.argsort(kind="stable")
        # A row's neighbours are the kept ones just before it, back to its episode's first.
        ends = np.empty_like(order)
        ends[order] = kept[order].cumsum() - kept[order]
        order, ends = order[kept[order]], ends[known:]
        counts = np.minimum(ends - owners[order].searchsorted(episodes), self._size)
        counts[np.roll(last, 1)] = 0
        embeddings = self._embed(np.concatenate([self._observations[earlier], observations]))
        distances = _nearest(embeddings[known:], embeddings[torch.from_numpy(order)], ends, counts)

        found = distances.isfinite()
        count = self._mean[1] + found.sum().item()
        mean = (self._mean.prod() + distances.where(found, 0).sum().item()) / max(count, 1)
        if keep:
            self._mean = np.array([mean, min(count, 1e5)])
            self._add(episodes[~last], observations[~last], ended, going=int(last.sum()))
        return episodic_novelty(distances, mean, self._constant)

    def save(self) -> dict[str, Array]:
        return {
            "episodes": self._episodes,
            "ages": self._ages,
            "observations": self._observations,
            "mean": self._mean,
        }

    def restore(self, tensors: dict[str, Array]) -> None:
        self._episodes, self._ages = tensors["episodes"], tensors["ages"]
        self._observations, self._mean = tensors["observations"], tensors["mean"]

    def _add(self, episodes: Array, observations: Array, ended: Array, going: int) -> None:
        ages = np.concatenate([self._ages + 1, np.zeros_like(episodes)])
        episodes = np.concatenate([self._episodes, episodes])
        rows = episodes.argsort(kind="stable")
        owners = episodes[rows]
        recent = owners.searchsorted(owners, "right") - np.arange(len(rows)) <= self._size
        rows = rows[recent & ~np.isin(owners, ended)]
        if len(rows) > (room := min(SPARE_ENTRIES + 8 * self._size * going, self._most)):
            rows = rows[np.sort(ages[rows].argsort(kind="stable")[:room])]
        self._episodes, self._ages = episodes[rows], ages[rows]
        self._observations = np.concatenate([self._observations, observations])[rows]


def _nearest(embeddings: Tensor, memory: Tensor, ends: Array, counts: Array) -> Tensor:
    """Returns [rows, NEIGHBOURS]: each embedding's squared distances to its nearest entries in `memory`.

    Row i is compared with the `counts[i]` entries just before `memory[ends[i]]`. If those are fewer than
    NEIGHBOURS, the remaining distances are ∞. A row's distances are in no order.
    """
    back = torch.arange(1, max(int(counts.max()), NEIGHBOURS) + 1, device=memory.device)
    spans = torch.from_numpy(np.stack([ends, counts], 1)).to(memory.device)
    rows, nearest = max(PIECE // len(back), 1), []
    for points, span in zip(torch.split(embeddings, rows), torch.split(spans, rows), strict=True):
        others = torch.embedding(memory, (span[:, :1] - back).clamp_(min=0))
        squares = others.sub_(points[:, None]).square_().sum(2).masked_fill_(back > span[:, 1:], torch.inf)
        nearest.append(squares.topk(NEIGHBOURS, largest=False, sorted=False).values)
    return torch.cat(nearest)
