"""Holds the options of `bellwire serve`, and sets up logging."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    listen: str
    http: str | None
    allow_origin: tuple[str, ...]
    data_dir: Path
    database: str | None
    device: str
    checkpoint_interval: float
    idle_timeout: float
    tls_cert: Path | None
    tls_key: Path | None
    tokens: Path | None
    plaintext: bool
    attached: bool
    tensorboard: Path | None
    log_format: str
    log_level: str


def start_log(form: str, level: str = "warning") -> None:
    """Sends this process's log to stderr. `form` is "text" or "json".

    The format is also put in the environment, where the learner and export processes read it.
    """
    os.environ["BELLWIRE_LOG_FORMAT"] = form
    handler = logging.StreamHandler()
    if form == "json":
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=names, timestamp=True)
        )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("bellwire_server").setLevel(level.upper())
