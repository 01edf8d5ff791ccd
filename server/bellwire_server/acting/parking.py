"""Open episodes that wait, after a stop, for their agents to come back."""

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.roster import NONE, Roster


class Parking(dict[str, Array]):
    """For each simulator, a row of sorted agent ids over a row of their episodes."""

    def add(self, simulator: str, roster: Roster) -> None:
        both = np.hstack([self.get(simulator, NONE.reshape(2, 0)), [roster.ids, roster.episodes]])
        if both.size:
            self[simulator] = both[:, both[0].argsort()]

    def release(self, simulator: str, ids: Array | None = None) -> Array:
        """Gives up those agents of a simulator, or all of them, and returns their episodes."""
        both = self.pop(simulator, NONE.reshape(2, 0))
        gone = np.isin(both[0], both[0] if ids is None else ids)
        if not gone.all():
            self[simulator] = both[:, ~gone]
        return both[1, gone]
