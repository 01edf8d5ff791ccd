"""A run's checkpoints: their rows, their names and their files."""

from datetime import UTC, datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bellwire_storage.files import Folder
from bellwire_storage.records import Checkpoint, Contents, Counts, Gone, Saved
from bellwire_storage.tables import CheckpointRow, NameRow, in_utc

# The latest checkpoints are kept with all that they need, in case the last one is damaged.
RESUMABLE = 2


def rows(session: Session, run_id: str) -> list[CheckpointRow]:
    """The latest first."""
    query = select(CheckpointRow).filter_by(run_id=run_id).order_by(CheckpointRow.number.desc())
    return list(session.scalars(query))


def listed(session: Session, run_id: str) -> list[Checkpoint]:
    """The latest of each version, oldest first."""
    names = session.scalars(select(NameRow).filter_by(run_id=run_id).order_by(NameRow.name)).all()
    oldest_first = rows(session, run_id)[::-1]
    kept = {row.version for row in oldest_first if row.requested}
    return [
        Checkpoint(
            version,
            row.steps,
            in_utc(row.created_at),
            version in kept,
            [each.name for each in names if each.version == version],
        )
        for version, row in {row.version: row for row in oldest_first}.items()
    ]


def latest_of(session: Session, run_id: str, version: int) -> CheckpointRow:
    for row in rows(session, run_id):
        if row.version == version:
            return row
    raise Gone(f"the checkpoint of version {version} has gone")


def add(
    session: Session, folder: Folder, run_id: str, counts: Counts, uploads: int, saved: Saved, requested: bool
) -> None:
    number = max((row.number for row in rows(session, run_id)), default=0) + 1
    first_row, end_row = saved.span
    for segment in saved.segments:
        folder.write("segment", end_row, Contents(segment, {}))
    folder.write("checkpoint", number, saved.checkpoint)
    needs = {"first_row": first_row, "end_row": end_row, "uploads": uploads}
    facts = {"requested": requested, "created_at": datetime.now(UTC)} | counts._asdict() | needs
    session.add(CheckpointRow(run_id=run_id, number=number, **facts))


def name(session: Session, run_id: str, name: str, version: int | None) -> None:
    session.execute(delete(NameRow).filter_by(run_id=run_id, name=name))
    if version is not None:
        latest_of(session, run_id, version).requested = True
        session.add(NameRow(run_id=run_id, name=name, version=version))


def prune(session: Session, run_id: str) -> list[CheckpointRow]:
    """Deletes the rows of those that are no longer needed, and returns the others."""
    kept, latest_first = [], rows(session, run_id)
    wanted = {row.version for row in latest_first if row.requested}
    for age, row in enumerate(latest_first):
        # A version is read from its latest checkpoint, which so stands in for the earlier ones.
        if row.version in wanted:
            wanted.remove(row.version)
            row.requested = True
            kept.append(row)
        elif age < RESUMABLE:
            kept.append(row)
        else:
            session.delete(row)
    return kept


def sweep(folder: Folder, kept: list[CheckpointRow]) -> None:
    """Removes the files that those checkpoints do not need."""
    numbers, oldest = {row.number for row in kept}, kept[:RESUMABLE][-1]
    folder.remove("checkpoint", [number for number in folder.numbers("checkpoint") if number not in numbers])
    folder.remove("segment", [end for end in folder.numbers("segment") if end <= oldest.first_row])
    folder.remove("upload", [number for number in folder.numbers("upload") if number <= oldest.uploads])


def read(folder: Folder, row: CheckpointRow) -> Saved:
    """Each segment begins where the one before it ends, so they are found from the last backward."""
    checkpoint, segments, end = folder.read("checkpoint", row.number), [], row.end_row
    while end > row.first_row:
        segments.append(folder.read("segment", end).tensors)
        end -= len(next(iter(segments[-1].values())))
    return Saved(checkpoint, segments[::-1], (row.first_row, row.end_row))
