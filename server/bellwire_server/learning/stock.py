"""Sets up where a learner keeps its experience."""

import numpy as np
import torch

from bellwire.errors import too_much
from bellwire_server import devices
from bellwire_server.experience.queue import Queue
from bellwire_server.experience.replay import Replay
from bellwire_server.settings.spec import RunSpec


def stock_for(
    spec: RunSpec, max_rows: int, device: torch.device, random: np.random.Generator
) -> Queue | Replay:
    """A draw has `max_rows` at most. A replay lives on the learner's device if it fits there."""
    run, rows = spec.run, spec.replay_rows
    if not run.replay:
        return Queue(run.batch_size, run.experience_bytes, max_rows, eager=spec.settings.model == "table")
    if (sample := spec.settings.replay_sequences * spec.replay.window) > max_rows:
        raise too_much(
            f"a sample of the replay would have {sample:,} rows, and this run's limit is {max_rows:,}"
        )
    home = device if devices.has_room(device, rows * spec.blank_tape(1).nbytes) else torch.device("cpu")
    select = devices.Graphs(home).wrap(
        lambda columns, places: {str(n): column.index_select(0, places) for n, column in enumerate(columns)},
    )
    gather = select if home == device else select.fetch
    return Replay(spec.replay, rows, spec.blank_tape(0), home, lambda *a: list(gather(*a).values()), random)
