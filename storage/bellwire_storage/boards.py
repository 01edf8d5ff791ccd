"""Episodes and metrics as TensorBoard's event files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellwire_storage.records import Counts, Episode, Identity


class Boards:
    """A folder for each run, and a point for each time that SQL is written."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.summary import Writer

        self._folder, self._open = folder, Writer
        self._writers: dict[str, Any] = {}

    def add(
        self, identity: Identity, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        if identity.id not in self._writers:
            name = re.sub(r"[^\w-]+", "_", identity.name)[:60]
            self._writers[identity.id] = self._open(
                str(self._folder.absolute() / f"{name}-{identity.id[:8]}")
            )
        scalars = {f"learning/{name}": value for name, value in metrics.items()}
        for group, evaluation in (("training", False), ("evaluation", True)):
            if some := [each for each in episodes if each.evaluation == evaluation]:
                count = sum(each.merged for each in some)
                scalars[f"{group}/return"] = sum(each.total_reward * each.merged for each in some) / count
                scalars[f"{group}/length"] = sum(each.length * each.merged for each in some) / count
        for tag, value in scalars.items():
            self._writers[identity.id].add_scalar(tag, value, counts.steps)
        self._writers[identity.id].flush()

    def close(self, run_id: str | None = None) -> None:
        """Closes the file of that run, or those of all."""
        for each in [each for each in self._writers if run_id in (each, None)]:
            self._writers.pop(each).close()
