"""The SQL schema. A change here needs a revision in migrations/versions, and a test compares the two."""

from datetime import UTC, datetime
from typing import Annotated, Any

from sqlalchemy import JSON, BigInteger, DateTime, Double, ForeignKey, MetaData, String, true
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from bellwire_storage.records import Counts

RunId = Annotated[str, mapped_column(String(32), ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True)]


def in_utc(stored: datetime) -> datetime:
    """Marks a stored time as UTC, since SQLite keeps no time zone."""
    return stored if stored.tzinfo else stored.replace(tzinfo=UTC)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        int: BigInteger,
        float: Double,
        datetime: DateTime(timezone=True),
        dict[str, Any]: JSON,
    }


class Counted:
    """The columns that hold `Counts`."""

    steps: Mapped[int]
    episodes: Mapped[int]
    updates: Mapped[int]
    version: Mapped[int]
    evaluations: Mapped[int]


def count_columns(counts: Counts) -> dict[str, int]:
    return {
        "steps": counts.steps,
        "episodes": counts.episodes,
        "updates": counts.updates,
        "version": counts.version,
        "evaluations": counts.evaluations,
    }


class RunRow(Counted, Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    name: Mapped[str] = mapped_column(String(128), unique=True)
    observation_space: Mapped[dict[str, Any]]
    action_space: Mapped[dict[str, Any]]
    created_at: Mapped[datetime]
    # The version that the run gets when it is resumed. It is far ahead while the server runs, so that no
    # number is used twice after a crash.
    version_ceiling: Mapped[int]
    # Rises whenever a server resumes the run. Only the server with the latest number may write.
    writer: Mapped[int]
    # Rises with each change to the rows that the manifest copies. A database whose number is below the
    # manifest's is out of date.
    revision: Mapped[int] = mapped_column(server_default="0")
    paused: Mapped[bool]
    settings: Mapped[list["SettingRow"]] = relationship(lazy="selectin", cascade="all, delete-orphan")


class SettingRow(Base):
    __tablename__ = "settings"

    run_id: Mapped[RunId]
    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    # This is JSON in a text column, because SQLite would convert a bare number in a JSON column.
    value: Mapped[str]


class CheckpointRow(Counted, Base):
    __tablename__ = "checkpoints"

    run_id: Mapped[RunId]
    number: Mapped[int] = mapped_column(primary_key=True)
    requested: Mapped[bool]
    # The rows of experience that the checkpoint needs, and how many uploads it includes.
    first_row: Mapped[int]
    end_row: Mapped[int]
    uploads: Mapped[int]
    created_at: Mapped[datetime]
    # Whether the checkpoint has the run's whole state, and not just what was learned.
    resumable: Mapped[bool] = mapped_column(server_default=true())
    # The checkpoint's number in the series of automatic ones, or None if it is not in that series.
    serial: Mapped[int | None]
    # The checkpoint's score, if it is the peak or has been.
    score: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))


class NameRow(Base):
    __tablename__ = "checkpoint_names"

    run_id: Mapped[RunId]
    name: Mapped[str] = mapped_column(String(128), primary_key=True)
    version: Mapped[int]


class EpisodeRow(Base):
    __tablename__ = "episodes"

    run_id: Mapped[RunId]
    evaluation: Mapped[bool] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    merged: Mapped[int]
    total_reward: Mapped[float]
    length: Mapped[float]
    steps: Mapped[int]


class MetricRow(Base):
    __tablename__ = "metrics"

    run_id: Mapped[RunId]
    version: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    value: Mapped[float]
    steps: Mapped[int]
