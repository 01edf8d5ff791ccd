"""Brings the database and a run's files into agreement, and finds the state that the run goes on from."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from bellwire_storage import checkpoints, manifests
from bellwire_storage.files import Folder
from bellwire_storage.records import RESERVED_VERSIONS, Counts, Identity, Stored, Unreadable
from bellwire_storage.tables import CheckpointRow, RunRow, count_columns, in_utc

OLD_DATABASE = (
    "the database lacked the run or was older than its files, so the run was taken up from its files, and "
    "its episodes and metrics may be incomplete (if this is the wrong database, restart with the right one)"
)


def identity(session: Session, run_id: str, name: str) -> Identity:
    """Reads a run's identity. If its rows cannot be decoded, the identity's `damage` says so."""
    try:
        run = session.get_one(RunRow, run_id)
        settings = {setting.name: json.loads(setting.value) for setting in run.settings}
        spaces = dict(run.observation_space), dict(run.action_space)
        return Identity(run_id, name, *spaces, settings, in_utc(run.created_at), run.paused)
    except (TypeError, ValueError) as error:
        damage = f"the run's rows in the database are damaged: {error}"
        return Identity(run_id, name, {}, {}, {}, datetime.fromtimestamp(0, UTC), damage=damage)


def register(session: Session, folder: Folder) -> None:
    """Recreates a run's rows from its manifest. If another run has its name, a suffix is added.

    The revision is set to -1, so that resuming the run reports that the database had lost it.
    """
    run_id = folder.path.name
    if not re.fullmatch("[0-9a-f]{32}", run_id):
        raise Unreadable("its name is not a run's id")
    rows = manifests.read(folder)
    (run,) = rows["runs"]
    if session.scalar(select(RunRow.id).filter_by(name=run["name"]).where(RunRow.id != run_id)):
        run["name"] = f"{run['name'][:119]}-{run_id[:8]}"
    run["revision"] = -1
    manifests.replace_rows(session, run_id, rows)


def reconcile(session: Session, folder: Folder, run: RunRow) -> bool:
    """Adds to the database what only the run's files record, and returns whether it was out of date."""
    manifest = manifests.read_if_intact(folder)
    behind = False
    if manifest and manifest["runs"][0]["revision"] > run.revision:
        described = manifest["runs"][0]
        ceiling = max(described["version_ceiling"], run.version_ceiling)
        described.update(name=run.name, writer=run.writer, version_ceiling=ceiling)
        manifests.replace_rows(session, run.id, manifest)
        behind = True
    listed = {row.number for row in checkpoints.rows(session, run.id)}
    found = _unlisted(folder, run.id, listed)
    newer = [row for row in found if row.number > max(listed, default=0)]
    session.add_all(found)
    # A crash between a file and its row leaves one such file. Any more mean that rows were lost.
    if len(newer) > 1 or any(not manifest or row.version >= run.version_ceiling for row in newer):
        behind = True
        # It is not known which checkpoints a user has named since, so all are kept.
        present = folder.numbers("checkpoint")
        for row in checkpoints.rows(session, run.id):
            row.requested |= row.number in present
    for row in newer:
        run.version_ceiling = max(run.version_ceiling, row.version + RESERVED_VERSIONS)
    return behind


def latest_intact(session: Session, folder: Folder, run_id: str) -> tuple[CheckpointRow, Stored, list[str]]:
    """Returns the latest intact checkpoint's row and contents, and a message for each damaged one tried.

    A checkpoint that holds only weights is returned only if no resumable one is intact. The rows of the
    damaged ones are removed or made unusable.
    """
    damage: list[str] = []
    for row in sorted(checkpoints.rows(session, run_id), key=lambda row: not row.resumable):
        try:
            return row, checkpoints.read(folder, row), damage
        except Unreadable as error:
            damage.append(str(error))
            _set_aside(session, row)
    raise Unreadable("; ".join(damage) or "the run has no checkpoint")


def check_peak(session: Session, folder: Folder, run_id: str) -> list[str]:
    """Replaces a damaged peak with the one before it, and returns what was wrong."""
    damage = []
    for row in sorted(checkpoints.rows(session, run_id), key=lambda row: row.version, reverse=True):
        if row.score:
            try:
                checkpoints.read(folder, row)
                break
            except Unreadable as error:
                damage.append(f"the peak of version {row.version} is lost, as {error}")
                _set_aside(session, row)
    return damage


def later_uploads(folder: Folder, taken: int) -> tuple[list[Stored], list[str]]:
    """Returns the intact uploads numbered above `taken`, and messages about missing or damaged ones."""
    uploads = []
    damage = []
    for number in folder.numbers("upload"):
        if number > taken + 1:
            damage.append(f"uploads {taken + 1} to {number - 1} are missing")
        if number > taken:
            taken = number
            try:
                uploads.append(folder.read("upload", number))
            except Unreadable as error:
                damage.append(f"an upload is lost, as {error}")
    return uploads, damage


def _set_aside(session: Session, row: CheckpointRow) -> None:
    """Deletes a damaged checkpoint's row, unless it is the only row of a version that a user kept.

    That row stays, with no score and not resumable, so that its file can be put back from a backup.
    """
    if row.requested and len(checkpoints.rows_of(session, row.run_id, row.version)) == 1:
        row.resumable = False
        row.score = None
    else:
        session.delete(row)


def _unlisted(folder: Folder, run_id: str, listed: set[int]) -> list[CheckpointRow]:
    """Returns new rows for the intact checkpoint files that have none."""
    found = []
    for number in sorted(set(folder.numbers("checkpoint")) - listed):
        try:
            metadata = folder.read("checkpoint", number).metadata
            columns = metadata.get(checkpoints.ROW) or _columns_of_format_1(folder, metadata)
        except (Unreadable, KeyError, TypeError):
            continue
        written = datetime.fromtimestamp(folder.file("checkpoint", number).stat().st_mtime, UTC)
        found.append(CheckpointRow(run_id=run_id, number=number, created_at=written, **columns))
    return found


def _columns_of_format_1(folder: Folder, metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the SQL columns for a checkpoint file of format 1, which holds no copy of its row."""
    progress = metadata["progress"]
    experience = metadata["experience"]
    counts = Counts(**metadata["history"]["counts"], updates=progress["updates"], version=progress["version"])
    # Format 1 does not record a replay buffer's first row, so all remaining segments are taken to be in it.
    first_row, end_row = experience.get("span") or (_first_row(folder), experience["added"])
    needs = {"first_row": min(first_row, end_row), "end_row": end_row, "uploads": metadata["uploads"]}
    return count_columns(counts) | needs | {"requested": True, "resumable": True}


def _first_row(folder: Folder) -> int:
    try:
        end = min(folder.numbers("segment"))
        return end - len(folder.read("segment", end).tensors["roles"])
    except (Unreadable, ValueError):
        return 0
