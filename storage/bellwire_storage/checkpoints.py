"""A run's checkpoints: their rows, their names, their files, and which of them are kept.

Several rows may have one version. They then agree on why it is kept, and any of them gives its weights.
"""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bellwire_storage.files import Folder
from bellwire_storage.records import (
    PEAK,
    Checkpoint,
    Contents,
    Counts,
    Experience,
    Gone,
    InUse,
    Saved,
    Score,
    Stored,
    Unreadable,
)
from bellwire_storage.tables import CheckpointRow, NameRow, count_columns, in_utc

# This many of the latest checkpoints are kept with their experience, in case the last one is damaged.
RESUMABLE = 2
# This many peaks are kept. The previous peak serves a call that has just looked it up, and takes the place of
# the current one if that is damaged.
PEAKS = 2
# The most automatic checkpoints that are kept, including the latest.
SERIES = 10
# A checkpoint's file repeats the columns of its row, under this key of its metadata.
ROW = "row"


def rows(session: Session, run_id: str) -> list[CheckpointRow]:
    """Returns the rows of a run's checkpoints, the latest first."""
    query = select(CheckpointRow).filter_by(run_id=run_id).order_by(CheckpointRow.number.desc())
    return list(session.scalars(query))


def listed(session: Session, run_id: str) -> list[Checkpoint]:
    """Lists one checkpoint for each version, oldest first.

    Unless a user has assigned the name "peak", it goes to the latest version that has a score.
    """
    names = {row.name: row.version for row in session.scalars(select(NameRow).filter_by(run_id=run_id))}
    latest = {row.version: row for row in reversed(rows(session, run_id))}
    scores = {version: _score_of(row.score) for version, row in latest.items() if row.score}
    if scores:
        names.setdefault(PEAK, max(scores))
    return [
        Checkpoint(
            version,
            row.steps,
            in_utc(row.created_at),
            row.requested,
            sorted(name for name in names if names[name] == version),
            scores.get(version),
        )
        for version, row in sorted(latest.items())
    ]


def rows_of(session: Session, run_id: str, version: int) -> list[CheckpointRow]:
    """Returns the rows of one version, the latest first, or raises if there are none."""
    found = [row for row in rows(session, run_id) if row.version == version]
    if not found:
        raise Gone(f"the checkpoint of version {version} has gone")
    return found


def score_column(score: Score) -> dict[str, float]:
    return {
        "mean": score.mean,
        "deviation": score.deviation,
        "episodes": score.episodes,
        "baseline": score.baseline,
    }


def _score_of(column: dict[str, Any]) -> Score:
    return Score(column["mean"], column["deviation"], column["episodes"], column["baseline"])


def add(session: Session, folder: Folder, run_id: str, counts: Counts, saved: Saved, **columns: Any) -> None:
    """Writes a checkpoint's files and adds its row. The file repeats the row, in case that is lost."""
    taken = [row.number for row in rows(session, run_id)] + folder.numbers("checkpoint")
    number = max(taken, default=0) + 1
    first_row, end_row = saved.span
    defaults = {"requested": False, "resumable": True, "uploads": 0, "serial": None, "score": None}
    columns = count_columns(counts) | {"first_row": first_row, "end_row": end_row} | defaults | columns
    for segment in saved.segments:
        folder.write("segment", end_row, Contents(segment, {}))
    tensors, metadata = saved.checkpoint
    folder.write("checkpoint", number, Contents(tensors, metadata | {ROW: columns}))
    session.add(CheckpointRow(run_id=run_id, number=number, created_at=datetime.now(UTC), **columns))


def next_serial(session: Session, run_id: str, version: int) -> int:
    """Returns the serial number for an automatic checkpoint of `version`.

    That is one more than the latest serial, or the same if the latest is of this version too.
    """
    serials = [(row.serial, row.version) for row in rows(session, run_id) if row.serial]
    serial, latest = max(serials, default=(0, None))
    return serial + (version != latest)


def name(session: Session, run_id: str, name: str, version: int | None) -> None:
    """Moves a name to a version, which is then kept, or removes the name if `version` is None.

    Removing "peak" when no user has assigned that name clears the scores of all checkpoints.
    """
    mine = delete(NameRow).filter_by(run_id=run_id, name=name).returning(NameRow.name)
    removed = session.scalar(mine)
    if version is not None:
        for row in rows_of(session, run_id, version):
            row.requested = True
        session.add(NameRow(run_id=run_id, name=name, version=version))
    elif name == PEAK and not removed:
        for row in rows(session, run_id):
            row.score = None


def discard(session: Session, run_id: str, version: int) -> None:
    """Clears the reasons for keeping a version, so that `prune` may delete it. Raises if it has a name.

    The automatic name "peak" is no obstacle if a user also kept the version, which then stays as the peak.
    """
    found = rows_of(session, run_id, version)
    known = listed(session, run_id)
    names = next(each.names for each in known if each.version == version)
    if found[0].requested and not session.get(NameRow, (run_id, PEAK)):
        names = [each for each in names if each != PEAK]
    if names:
        raise InUse(f'the checkpoint is named "{names[0]}"; move or remove the name first')
    superseded = any(each.score and each.version > version for each in known)
    for row in found:
        row.requested = False
        row.serial = None
        row.score = None if superseded else row.score


def prune(session: Session, run_id: str) -> list[CheckpointRow]:
    """Deletes the rows of the checkpoints that are no longer needed, and returns the other rows."""
    latest_first = rows(session, run_id)
    by_version: dict[int, list[CheckpointRow]] = {}
    for row in latest_first:
        by_version.setdefault(row.version, []).append(row)
    for same in by_version.values():
        # All rows of a version share the reasons for keeping it.
        requested = any(row.requested for row in same)
        serial = next((row.serial for row in same if row.serial), None)
        score = next((row.score for row in same if row.score), None)
        for row in same:
            row.requested = requested
            row.serial = serial
            row.score = score
    versions = [by_version[version][0] for version in sorted(by_version, reverse=True)]
    series = thinned([row.serial for row in versions if row.serial])
    needed = {
        *[row for row in latest_first if row.resumable][:RESUMABLE],
        *[row for row in versions if row.score][:PEAKS],
        *[row for row in versions if row.requested or row.serial in series],
    }
    for row in set(latest_first) - needed:
        session.delete(row)
    return [row for row in latest_first if row in needed]


def thinned(serials: list[int]) -> set[int]:
    """Returns the serial numbers to keep: the first, the last, and between them ages that roughly double.

    A number is dropped when its two neighbours' ages are within a factor of three. While more than SERIES
    remain, the number whose neighbours' ages have the smallest ratio is dropped too.
    """
    kept = sorted(set(serials), reverse=True)
    while len(kept) > 2:
        ages = [kept[0] - serial + 1 for serial in kept]
        ratio, place = min((ages[place + 1] / ages[place - 1], place) for place in range(1, len(kept) - 1))
        if ratio >= 3 and len(kept) <= SERIES:
            break
        del kept[place]
    return set(kept)


def sweep(folder: Folder, kept: list[CheckpointRow]) -> None:
    """Removes the files that the `kept` checkpoints do not need. Only the latest keep their experience."""
    numbers = {row.number for row in kept}
    folder.remove("checkpoint", [number for number in folder.numbers("checkpoint") if number not in numbers])
    latest = [row for row in kept if row.resumable][:RESUMABLE]
    first_row = min((row.first_row for row in latest), default=0)
    uploads = min((row.uploads for row in latest), default=0)
    folder.remove("segment", [end for end in folder.numbers("segment") if end <= first_row])
    folder.remove("upload", [number for number in folder.numbers("upload") if number <= uploads])


def read(folder: Folder, row: CheckpointRow) -> Stored:
    stored = folder.read("checkpoint", row.number)
    stored.metadata.pop(ROW, None)
    return stored


def read_version(session: Session, folder: Folder, run_id: str, version: int) -> Stored:
    """Reads the latest intact checkpoint of that version."""
    for row in rows_of(session, run_id, version):
        try:
            return read(folder, row)
        except Unreadable as error:
            damage = error
    raise Unreadable(f"the checkpoint of version {version} is lost, as {damage}")


def read_experience(folder: Folder, row: CheckpointRow) -> tuple[Experience, list[str]]:
    """Returns what is left of a checkpoint's experience, and what is wrong with the rest.

    Each segment begins where the one before it ends, so they are found from the last backward.
    """
    segments = []
    gaps = []
    damage = []
    ends = folder.numbers("segment")
    end = row.end_row
    while end > row.first_row:
        try:
            segment = folder.read("segment", end).tensors
            start = max(end - len(next(iter(segment.values()))), row.first_row)
            segments.append({name: column[start - end :] for name, column in segment.items()})
        except Unreadable as error:
            start = max([row.first_row, *(earlier for earlier in ends if earlier < end)])
            gaps.append((start, end))
            damage.append(f"{end - start:,} rows of experience are lost, as {error}")
        end = start
    return Experience(segments[::-1], (row.first_row, row.end_row), tuple(gaps[::-1])), damage
