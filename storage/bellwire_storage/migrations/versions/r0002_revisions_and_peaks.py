"""A run's revision, and the checkpoints that the server keeps as its peak or in its series."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("checkpoints", sa.Column("resumable", sa.Boolean, nullable=False, server_default=sa.true()))
    op.add_column("checkpoints", sa.Column("serial", sa.BigInteger))
    op.add_column("checkpoints", sa.Column("score", sa.JSON))
