"""Keeps episodes and metrics in SQL. Old ones are merged or thinned, so that they stay few."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, delete, func, insert, select
from sqlalchemy.orm import Session

from bellwire_storage.records import Counts, Episode, Metric
from bellwire_storage.tables import EpisodeRow, MetricRow

RECENT_EPISODES = 10_000
OLDER_EPISODES = 1000
RECENT_METRICS = 1000


def add(
    session: Session, run_id: str, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
) -> None:
    """Adds episodes and metrics. It is safe to repeat, as after a commit whose outcome is unknown."""
    if episodes:
        for evaluation, first in {each.evaluation: each.number for each in reversed(episodes)}.items():
            session.execute(delete(EpisodeRow).where(_of(run_id, evaluation), EpisodeRow.number >= first))
        _insert_episodes(session, run_id, episodes)
    if metrics:
        session.execute(delete(MetricRow).filter_by(run_id=run_id, version=counts.version))
        taken = {"run_id": run_id, "steps": counts.steps, "version": counts.version}
        session.execute(
            insert(MetricRow), [{"name": name, "value": value, **taken} for name, value in metrics.items()]
        )


def rewind(session: Session, run_id: str, counts: Counts) -> None:
    """Removes the episodes and metrics that came after those counts."""
    for evaluation, last in ((False, counts.episodes), (True, counts.evaluations)):
        session.execute(delete(EpisodeRow).where(_of(run_id, evaluation), EpisodeRow.number > last))
    session.execute(delete(MetricRow).filter_by(run_id=run_id).where(MetricRow.version > counts.version))


def compact(session: Session, run_id: str) -> None:
    """Merges old episodes' rows, and drops the metrics of every second old version, once there are many."""
    for evaluation in (False, True):
        _merge_old(session, run_id, evaluation)
    versions = select(MetricRow.version).filter_by(run_id=run_id).distinct().order_by(MetricRow.version)
    older_versions = list(session.scalars(versions))[:-RECENT_METRICS]
    if len(older_versions) > RECENT_METRICS:
        thinned = MetricRow.version.in_(older_versions[1::2][:10_000])
        session.execute(delete(MetricRow).filter_by(run_id=run_id).where(thinned))


def episodes(session: Session, run_id: str, limit: int, evaluation: bool) -> list[Episode]:
    query = select(*(getattr(EpisodeRow, name) for name in Episode._fields)).where(_of(run_id, evaluation))
    return [Episode(*row) for row in session.execute(query.order_by(EpisodeRow.number.desc()).limit(limit))][
        ::-1
    ]


def metrics(session: Session, run_id: str, limit: int) -> list[Metric]:
    query = select(*(getattr(MetricRow, name) for name in Metric._fields)).filter_by(run_id=run_id)
    latest_first = query.order_by(MetricRow.version.desc(), MetricRow.name.desc()).limit(limit)
    return [Metric(*row) for row in session.execute(latest_first)][::-1]


def _insert_episodes(session: Session, run_id: str, episodes: list[Episode]) -> None:
    session.connection().execute(
        insert(EpisodeRow), [episode._asdict() | {"run_id": run_id} for episode in episodes]
    )


def _merge_old(session: Session, run_id: str, evaluation: bool) -> None:
    numbers = select(EpisodeRow.number).where(_of(run_id, evaluation)).order_by(EpisodeRow.number.desc())
    if not session.scalar(numbers.offset(RECENT_EPISODES + 2 * OLDER_EPISODES).limit(1)):
        return
    last = session.scalars(numbers.offset(RECENT_EPISODES).limit(1)).one()
    older = _of(run_id, evaluation) & (EpisodeRow.number <= last)
    # Each new record covers `width` episode numbers. That is a power of two, so that a record which was
    # merged earlier falls wholly within one new record.
    width = 1 << (last // OLDER_EPISODES).bit_length()
    count = func.sum(EpisodeRow.merged)
    means = (
        func.sum(column * EpisodeRow.merged) / count
        for column in (EpisodeRow.total_reward, EpisodeRow.length)
    )
    query: Any = select(func.max(EpisodeRow.number), count, *means, func.max(EpisodeRow.steps)).where(older)
    merged = session.execute(query.group_by((EpisodeRow.number - 1) // width)).all()
    session.execute(delete(EpisodeRow).where(older))
    _insert_episodes(
        session, run_id, [Episode._make([row[0], int(row[1]), *row[2:], evaluation]) for row in merged]
    )


def _of(run_id: str, evaluation: bool) -> ColumnElement[bool]:
    return (EpisodeRow.run_id == run_id) & (EpisodeRow.evaluation == evaluation)
