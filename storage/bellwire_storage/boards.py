"""Episodes and metrics as TensorBoard's event files."""

import logging
import re
import time
from collections.abc import Mapping
from pathlib import Path

from bellwire_storage.records import Counts, Episode, Identity


class Boards:
    """A folder for each run, and a point for each time that SQL is written.

    People delete such folders at will, so no file is held open, and a failure costs only the point.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._failing = folder, False
        self._begun = time.time()

    def add(
        self, identity: Identity, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        scalars = {f"learning/{name}": value for name, value in metrics.items()}
        for group, evaluation in (("training", False), ("evaluation", True)):
            if some := [each for each in episodes if each.evaluation == evaluation]:
                count = sum(each.merged for each in some)
                scalars[f"{group}/return"] = sum(each.total_reward * each.merged for each in some) / count
                scalars[f"{group}/length"] = sum(each.length * each.merged for each in some) / count
        name = re.sub(r"[^\w-]+", "_", identity.name)[:60]
        try:
            self._write(self._folder / f"{name}-{identity.id[:8]}", counts.steps, scalars)
            self._failing = False
        except OSError as error:
            if not self._failing:
                logging.getLogger(__name__).warning("TensorBoard's files cannot be written: %s", error)
            # Nothing after half a record could be read, so a new file follows.
            self._failing, self._begun = True, time.time()

    def _write(self, folder: Path, step: int, scalars: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"events.out.tfevents.{self._begun:.6f}").open("ab") as file:
            records, now = RecordWriter(file), time.time()
            if not file.tell():
                records.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            records.write(Event(wall_time=now, step=step, summary={"value": values}).SerializeToString())
