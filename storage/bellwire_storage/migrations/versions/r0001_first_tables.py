"""Runs, settings, checkpoints, episodes and metrics."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _child(table: str, key: list[str], *columns: sa.Column[Any]) -> None:
    op.create_table(
        table,
        *_required(sa.String(32), "run_id"),
        *columns,
        sa.PrimaryKeyConstraint("run_id", *key, name=f"pk_{table}"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name=f"fk_{table}_run_id", ondelete="CASCADE"),
    )


def upgrade() -> None:
    counts = "steps", "episodes", "updates", "version", "evaluations"
    op.create_table(
        "runs",
        *_required(sa.String(32), "id"),
        *_required(sa.String(128), "name"),
        *_required(sa.JSON, "observation_space", "action_space"),
        *_required(sa.DateTime(timezone=True), "created_at"),
        *_required(sa.BigInteger, *counts, "version_ceiling", "writer"),
        *_required(sa.Boolean, "paused"),
        sa.PrimaryKeyConstraint("id", name="pk_runs"),
        sa.UniqueConstraint("name", name="uq_runs_name"),
    )
    _child("settings", ["name"], *_required(sa.String(64), "name"), *_required(sa.String, "value"))
    _child(
        "checkpoints",
        ["number"],
        *_required(sa.BigInteger, "number", *counts, "first_row", "end_row", "uploads"),
        *_required(sa.Boolean, "requested"),
        *_required(sa.DateTime(timezone=True), "created_at"),
    )
    _child(
        "checkpoint_names", ["name"], *_required(sa.String(128), "name"), *_required(sa.BigInteger, "version")
    )
    _child(
        "episodes",
        ["evaluation", "number"],
        *_required(sa.Boolean, "evaluation"),
        *_required(sa.BigInteger, "number", "merged"),
        *_required(sa.Double, "total_reward", "length"),
        *_required(sa.BigInteger, "steps"),
    )
    _child(
        "metrics",
        ["version", "name"],
        *_required(sa.BigInteger, "version"),
        *_required(sa.String(64), "name"),
        *_required(sa.Double, "value"),
        *_required(sa.BigInteger, "steps"),
    )
