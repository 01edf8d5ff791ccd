"""Writes episodes and metrics as TensorBoard's event files."""

import logging
import re
import time
from collections.abc import Mapping
from pathlib import Path

from bellwire_storage.records import Counts, Episode, Identity


class Boards:
    """Keeps a folder for each run, and adds a point each time that the run's history is written to SQL.

    People delete such folders at will, so no file is held open, and a failure costs only the point.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failing = False
        self._begun = time.time()

    def add(
        self, identity: Identity, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        scalars = {f"learning/{name}": value for name, value in metrics.items()}
        for group, evaluation in (("training", False), ("evaluation", True)):
            some = [each for each in episodes if each.evaluation == evaluation]
            if some:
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
            self._failing = True
            # TensorBoard cannot read past half a record, so the next point begins a new file.
            self._begun = time.time()

    def _write(self, folder: Path, step: int, scalars: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"events.out.tfevents.{self._begun:.6f}").open("ab") as file:
            records = RecordWriter(file)
            now = time.time()
            if not file.tell():
                records.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            records.write(Event(wall_time=now, step=step, summary={"value": values}).SerializeToString())
