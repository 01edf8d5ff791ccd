"""A run's manifest: a copy, in its folder, of the rows that say what it is and which checkpoints it has.

It lets a run be resumed when the database is lost, or is older than the files.
"""

import json
import zlib
from datetime import datetime
from typing import Any

from sqlalchemy import DateTime, Table, delete, insert, select, update
from sqlalchemy.orm import Session

from bellwire_storage import files
from bellwire_storage.records import Unreadable
from bellwire_storage.tables import Base, in_utc

# A run's rows, by the name of their table.
type Rows = dict[str, list[dict[str, Any]]]

TABLES = Base.metadata.tables
DESCRIBED = "runs", "settings", "checkpoints", "checkpoint_names"


def select_rows(session: Session, run_id: str, names: tuple[str, ...] = DESCRIBED) -> Rows:
    queries = {name: select(TABLES[name]).filter_by(**_key(TABLES[name], run_id)) for name in names}
    return {name: list(map(dict, session.execute(query).mappings())) for name, query in queries.items()}


def replace_rows(session: Session, run_id: str, rows: Rows) -> None:
    """Replaces the run's rows in each table that `rows` names. Its rows in other tables stay."""
    runs, (run,) = TABLES["runs"], rows["runs"]
    values = run | {"id": run_id}
    # Deleting the run's own row would take its history with it.
    if not session.scalar(update(runs).filter_by(id=run_id).values(values).returning(runs.c.id)):
        session.execute(insert(runs).values(values))
    for name in rows.keys() - {"runs"}:
        session.execute(delete(TABLES[name]).filter_by(run_id=run_id))
        if rows[name]:
            session.execute(insert(TABLES[name]), [row | {"run_id": run_id} for row in rows[name]])
    session.expire_all()


def stage(session: Session, folder: files.Folder, run_id: str) -> None:
    """Writes the run's manifest in the staging subfolder. The caller then publishes it."""
    session.flush()
    rows = json.loads(json.dumps(select_rows(session, run_id), default=lambda at: in_utc(at).isoformat()))
    manifest = {"format": files.FORMAT, "crc32": _checksum(rows), "rows": rows}
    folder.stage(files.MANIFEST, json.dumps(manifest).encode())


def read(folder: files.Folder) -> Rows:
    path = folder.path / files.MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        files.check_format(path, manifest["format"])
        if manifest["crc32"] != _checksum(manifest["rows"]):
            raise ValueError("its checksum has changed")
        return {name: [_decoded(TABLES[name], row) for row in manifest["rows"][name]] for name in DESCRIBED}
    except files.DAMAGE as error:
        raise files.damaged(path, error) from error


def read_if_intact(folder: files.Folder) -> Rows | None:
    try:
        return read(folder)
    except Unreadable:
        return None


def _key(table: Table, run_id: str) -> dict[str, str]:
    return {"run_id" if "run_id" in table.c else "id": run_id}


def _decoded(table: Table, row: dict[str, Any]) -> dict[str, Any]:
    return {
        name: datetime.fromisoformat(value) if isinstance(table.c[name].type, DateTime) else value
        for name, value in row.items()
    }


def _checksum(rows: Rows) -> int:
    return zlib.crc32(json.dumps(rows).encode())
